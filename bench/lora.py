"""Time and GPU memory of a LoRA step on a model shaped like Llama 3 8B, over bf16 and over packed layers.

    python bench/lora.py [--formats int4 fp8 nvfp4] [--tokens 2048] [--blocks 32] [--checkpointing]

A step is the forward pass with the loss, the backward pass and AdamW, for one sequence. Every linear layer
of the blocks has an adapter of rank 16 with PEFT's defaults. The weights are random. The formats take
turns under the same adapters, so that the host's drift hits all alike. A time is the median wall time of
a format's steps after its first two. Memory leaves out the layers that wait for their turn.
"""

import argparse
import copy
import statistics
import time
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from torch.nn import Module
from transformers import AutoConfig, AutoModelForCausalLM

import gemcut

WARM_UP = 2


def build(options: argparse.Namespace) -> Module:
    config = AutoConfig.from_pretrained(options.config, num_hidden_layers=options.blocks, use_cache=False)
    with torch.device(options.device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))
    if options.checkpointing:
        model.gradient_checkpointing_enable()
    return model.train()


def pack(layers: list[Module], blocks: int, format: str) -> list[Module]:
    """Every block gets packed copies of the first one's weights, which is quick."""
    first = [
        gemcut.Linear.from_float(layer.weight, format, symmetric=format != "int4")
        for layer in layers[: len(layers) // blocks]
    ]
    return [copy.deepcopy(layer) for _ in range(blocks) for layer in first]


def held_bytes(*modules: Module) -> int:
    return sum(tensor.nbytes for module in modules for tensor in (*module.parameters(), *module.buffers()))


def step(model: Module, optimizer: torch.optim.Optimizer, ids: torch.Tensor) -> tuple[float, int]:
    """Its seconds, and the most bytes allocated on the GPU."""
    if ids.is_cuda:
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    assert loss.isfinite()  # which also waits for the GPU
    return time.perf_counter() - start, torch.cuda.max_memory_allocated() if ids.is_cuda else 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--formats", nargs="+", default=["int4", "fp8", "nvfp4"])
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--blocks", type=int, default=32)
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--checkpointing", action="store_true")
    parser.add_argument("--config", default=Path(__file__).with_name("llama-3-8b"))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU")

    torch.manual_seed(0)
    card = torch.cuda.get_device_name() if options.device == "cuda" else "CPU"
    print(f"{card}, torch {torch.__version__}, {options.blocks} blocks, {options.tokens} tokens", flush=True)
    model = build(options)
    ids = torch.randint(model.config.vocab_size, (1, options.tokens), device=model.device)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=1e-4)
    adapters = [module for module in model.modules() if hasattr(module, "base_layer")]
    bases = {"bf16": [adapter.base_layer for adapter in adapters]}
    bases |= {format: pack(bases["bf16"], options.blocks, format) for format in options.formats}
    sizes = {format: held_bytes(*layers) for format, layers in bases.items()}
    shared = held_bytes(model) - sizes["bf16"]

    steps: dict[str, list[tuple[float, int]]] = {format: [] for format in bases}
    for _ in range(WARM_UP + options.steps):
        for format, layers in bases.items():
            for adapter, layer in zip(adapters, layers, strict=True):
                adapter.base_layer = layer
            steps[format].append(step(model, optimizer, ids))

    print("format  step ms  over bf16  weights GB  peak GB")
    times = {format: statistics.median(one[0] for one in steps[format][WARM_UP:]) for format in bases}
    for format, seconds in times.items():
        waiting = sum(sizes.values()) - sizes[format]
        peak = max(0, max(one[1] for one in steps[format]) - waiting)
        memory = f"{(shared + sizes[format]) / 1e9:11.2f} {peak / 1e9:8.2f}"
        print(f"{format:6} {seconds * 1e3:8.1f} {seconds / times['bf16']:10.2f} {memory}")


if __name__ == "__main__":
    main()
