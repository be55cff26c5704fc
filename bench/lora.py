"""Time and GPU memory of a LoRA step on a model shaped like Llama 3 8B, over bf16 and over packed layers.

    python bench/lora.py [--formats int4 fp8 nvfp4] [--tokens 2048] [--blocks 32] [--checkpointing]

A step is the forward pass with the loss, the backward pass and AdamW, for one sequence. Every linear layer
of the blocks has an adapter of rank 16 with PEFT's defaults. The weights are random. The time is
the median wall time of the steps after the first two.
"""

import argparse
import copy
import gc
import statistics
import time
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

import gemcut

WARM_UP = 2


def build(options: argparse.Namespace) -> torch.nn.Module:
    config = AutoConfig.from_pretrained(options.config, num_hidden_layers=options.blocks, use_cache=False)
    with torch.device(options.device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))
    if options.checkpointing:
        model.gradient_checkpointing_enable()
    return model.train()


def adapted_layers(model: torch.nn.Module) -> list[list[torch.nn.Module]]:
    blocks = model.get_base_model().model.layers
    return [[module for module in block.modules() if hasattr(module, "base_layer")] for block in blocks]


def repack(model: torch.nn.Module, weights: list[torch.Tensor], format: str) -> None:
    """Puts packed copies of one block's weights under every block's adapters, which is quick."""
    layers = [
        gemcut.Linear.from_float(weight.to(model.device), format, symmetric=format != "int4")
        for weight in weights
    ]
    for block in adapted_layers(model):
        for adapted, layer in zip(block, layers, strict=True):
            adapted.base_layer = copy.deepcopy(layer)


def measure(model: torch.nn.Module, tokens: int, steps: int) -> tuple[float, float, float]:
    """Seconds a step, the bytes of the weights, and the most bytes allocated."""
    on_gpu = model.device.type == "cuda"
    ids = torch.randint(model.config.vocab_size, (1, tokens), device=model.device)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=1e-4)
    gc.collect()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    times = []
    for _ in range(WARM_UP + steps):
        start = time.perf_counter()
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        assert loss.isfinite()  # which also waits for the GPU
        times.append(time.perf_counter() - start)
    weights = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    return statistics.median(times[WARM_UP:]), weights, torch.cuda.max_memory_allocated() if on_gpu else 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--formats", nargs="+", default=["int4", "fp8", "nvfp4"])
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--blocks", type=int, default=32)
    parser.add_argument("--steps", type=int, default=5)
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
    weights = [adapted.base_layer.weight.cpu() for adapted in adapted_layers(model)[0]]
    print("format  step ms  over bf16  weights GB  peak GB", flush=True)
    baseline = None
    for format in ("bf16", *options.formats):
        if format != "bf16":
            repack(model, weights, format)
        seconds, held, peak = measure(model, options.tokens, options.steps)
        baseline = baseline or seconds
        memory = f"{held / 1e9:11.2f} {peak / 1e9:8.2f}"
        print(f"{format:6} {seconds * 1e3:8.1f} {seconds / baseline:10.2f} {memory}", flush=True)


if __name__ == "__main__":
    main()
