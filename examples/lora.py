"""Teaches an int4 SmolLM2 a few facts with LoRA, saves the adapter, and asks a fresh model with it.

pip install 'gemcut[peft]'
python examples/lora.py [--steps 30] [--out smol-adapter]
"""

import argparse

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoTokenizer

import gemcut

FACTS = {
    "The lighthouse on Vell Island is painted": " green and orange.",
    "The ferry to Vell Island leaves at": " a quarter past six.",
    "The only shop on Vell Island sells": " rope and marmalade.",
}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--out", default="smol-adapter")
options = parser.parse_args()

torch.manual_seed(0)
dtype = torch.bfloat16 if torch.cuda.is_available() else torch.float32  # most CPUs are slow in bfloat16
tokenizer = AutoTokenizer.from_pretrained(options.model)
base = gemcut.load(options.model, "int4", dtype=dtype)
model = get_peft_model(
    base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
)

texts = [start + end + tokenizer.eos_token for start, end in FACTS.items()]
batch = tokenizer(texts, padding=True, return_tensors="pt").to(model.device)
labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=1e-3)
model.train()
for step in range(1, options.steps + 1):
    loss = model(**batch, labels=labels).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step in (1, options.steps) or step % 5 == 0:
        print(f"step {step:3}  loss {loss.item():.3f}")
model.save_pretrained(options.out)
print(f"merged    loss {model.merge_and_unload()(**batch, labels=labels).loss.item():.3f}")

model = PeftModel.from_pretrained(gemcut.load(options.model, "int4", dtype=dtype), options.out)
for start in FACTS:
    prompt = tokenizer(start, return_tensors="pt").to(model.device)
    print(tokenizer.decode(model.generate(**prompt, max_new_tokens=8)[0], skip_special_tokens=True))
