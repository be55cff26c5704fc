"""Generates with a model whose layers are shared among several processes.

    torchrun --nproc-per-node 3 examples/sharded.py [MODEL]

The number of processes should divide the model's key-value heads, of which SmolLM2-135M has three.
"""

import sys

import torch.distributed as dist
from transformers import AutoTokenizer

import gemcut

source = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
model = gemcut.load(source, "int4", tp_plan="auto")
tokenizer = AutoTokenizer.from_pretrained(source)

# Every rank makes the same calls, and gets the same answer.
prompt = tokenizer("The sky is blue because", return_tensors="pt").to(model.device)
answer = model.generate(**prompt, max_new_tokens=24)
if dist.get_rank() == 0:
    print(tokenizer.decode(answer[0], skip_special_tokens=True))
    print(gemcut.explain(model))
