"""Milliseconds per token through `model.generate()`, for Llama-3-8B shapes with random weights.

The peer is the best that transformers offers without gemcut: torch's int4 kernel (tinygemm), a static
cache and `torch.compile`. It compiles for about a minute.
"""

import argparse
import gc
import random
import time
from pathlib import Path
from statistics import median

import torch
from scoreboard import tinygemm_buffers

import gemcut
from gemcut.cli.measure import Clock, Workload, measure
from gemcut.models import compat

CONFIG = Path(__file__).with_name("llama-3-8b")
USUAL = Workload(batch=1, prompt_tokens=128, new_tokens=256)


class TinygemmLinear(torch.nn.Module):
    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__()
        packed, table = tinygemm_buffers(weight)
        self.packed, self.table = torch.nn.Buffer(packed), torch.nn.Buffer(table)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = torch._weight_int4pack_mm(x.reshape(-1, x.shape[-1]), self.packed, 128, self.table)
        return y.view(*x.shape[:-1], -1)


def report(name: str, model: torch.nn.Module, work: Workload, repeats: int = 3, **options: object) -> None:
    timing = measure(model, work, repeats, **options)
    print(
        f"{name:28}{work.batch:6}{work.prompt_tokens:8}{timing.step_ms:10.3f}{timing.floor_ms:10.2f}"
        f"{timing.first_token_ms:10.1f}{timing.call_ms:10.0f}{timing.warm_up_ms:12.0f}"
        f"{timing.peak_bytes / 1e9:9.2f}",
        flush=True,
    )


def mixed_calls(model: torch.nn.Module, calls: int = 200) -> None:
    """The same sizes come round in each quarter, so a peak that rises is a leak."""
    choose = random.Random(0)
    sizes = [
        (choose.choice([1, 1, 2, 4]), choose.choice([9, 60, 128, 700]), choose.randint(2, 12))
        for _ in range(calls // 4)
    ]
    for quarter in range(1, 5):
        torch.cuda.reset_peak_memory_stats()
        for rows, length, new_tokens in sizes:
            ids = torch.randint(1, 1000, (rows, length), device="cuda")
            model.generate(ids, max_new_tokens=new_tokens, pad_token_id=0)
        peak, reserved = torch.cuda.max_memory_allocated() / 1e9, torch.cuda.max_memory_reserved() / 1e9
        print(f"mixed calls to {quarter * len(sizes):3}: peak {peak:.3f} GB, reserved {reserved:.3f} GB")


def second_turn(model: torch.nn.Module, history: int = 4000, steps: int = 23) -> None:
    """A conversation whose cache is handed back with 30 more tokens. The median of three, after a first."""
    options, firsts, laters = {"eos_token_id": None, "pad_token_id": 0}, [], []
    for _ in range(4):
        ids = torch.randint(1, 1000, (1, history + 38), device="cuda")
        first = model.generate(ids[:, :history], max_new_tokens=8, return_dict_in_generate=True, **options)
        ids[:, : history + 8], clock, name = first.sequences, Clock(), compat.cache_output()
        mask = torch.ones_like(ids)
        torch.cuda.synchronize()
        start = time.perf_counter()
        model.generate(
            ids,
            attention_mask=mask,
            max_new_tokens=steps + 1,
            streamer=clock,
            **{name: first[name]},
            **options,
        )
        firsts.append((clock.times[1] - start) * 1e3)
        laters.append((clock.times[-1] - clock.times[1]) * 1e3 / steps)
    print(f"{'a second turn':28}{1:6}{history:8}{median(laters[1:]):10.3f}{'':10}{median(firsts[1:]):10.1f}")


def other_uses(model: torch.nn.Module) -> None:
    from peft import LoraConfig, get_peft_model

    mixed_calls(model)
    for length in (2048, 8192):
        report("a long prompt", model, Workload(1, length, 64))
    qwen = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05}
    report("sampled", model, USUAL, do_sample=True, **qwen)
    report("top-p", model, Workload(64, 128, 64), 1, do_sample=True, temperature=0.6, top_p=0.9, top_k=0)
    report("long rows", model, Workload(32, 4096, 24), 1)
    second_turn(model)
    get_peft_model(model, LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False))  # in place
    for batch in (1, 64):
        report("LoRA", model.eval(), Workload(batch, 128, 64))


def run_gemcut(format: str) -> None:
    model = gemcut.load(CONFIG, format, weights="random")
    report(f"gemcut {format}", model, USUAL)
    assert gemcut.explain(model).last_loop.kind == "fused"
    for batch in (8, 16, 17, 32, 64, 128, 512) if format == "int4" else (8, 128):
        report(f"gemcut {format}", model, Workload(batch, 128, 64), 1)
    if format == "int4":
        other_uses(model)


def run_peer() -> None:
    model = gemcut.load(CONFIG, weights="random", fast_generate=False)
    for name in [name for name, layer in model.model.named_modules() if isinstance(layer, torch.nn.Linear)]:
        model.model.set_submodule(name, TinygemmLinear(model.model.get_submodule(name).weight.detach()))
    report("tinygemm, torch.compile", model, USUAL, cache_implementation="static")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="int4,nvfp4,fp8,peer")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print(f"{'':28} batch  prompt   ms/step  floor ms  first ms   call ms  warm-up ms  peak GB")
    for name in parser.parse_args().only.split(","):
        run_peer() if name == "peer" else run_gemcut(name)
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
