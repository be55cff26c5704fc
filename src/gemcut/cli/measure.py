"""Timing `generate` as a caller meets it."""

import statistics
import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from gemcut.backend.torch.linear import Linear
from gemcut.cli.floor import bytes_per_step, read_bytes_per_ms
from gemcut.errors import ArgumentError
from gemcut.models.experts import PackedExperts


@dataclass(frozen=True)
class Workload:
    batch: int
    prompt_tokens: int
    new_tokens: int


@dataclass(frozen=True)
class Timing:
    first_token_ms: float
    step_ms: float  # for each later token of the batch
    call_ms: float
    warm_up_ms: float  # how much longer the first call took
    floor_ms: float  # the memory floor: the time to read the weights and the cache that a step uses
    peak_bytes: int | None  # of torch's allocator on the GPU


class Clock:
    """A streamer, which is how a caller learns of the first token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def check_workload(model: Any, work: Workload) -> None:
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise ArgumentError(f"{type(model).__name__} is not a decoder-only language model; choose one")
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if context and 0 < context < work.prompt_tokens + work.new_tokens:
        raise ArgumentError(f"the model takes {context} tokens in all; ask for fewer prompt or new tokens")


def measure(model: Any, work: Workload, repeats: int = 3, **options: Any) -> Timing:
    """Greedy decoding of random prompts; the median of `repeats` calls after a first one."""
    device, on_gpu = model.device, model.device.type == "cuda"
    vocabulary = model.get_input_embeddings().weight.shape[0]
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(vocabulary, (work.batch, work.prompt_tokens), generator=generator).to(device)

    def call() -> tuple[float, float, float]:
        clock, start = Clock(), time.perf_counter()
        model.generate(ids, attention_mask=torch.ones_like(ids), streamer=clock, **options)
        end, (_, first, *rest) = time.perf_counter(), clock.times
        return (first - start) * 1e3, (rest[-1] - first) * 1e3 / len(rest), (end - start) * 1e3

    if on_gpu:
        torch.cuda.synchronize(device)
        torch.cuda.reset_peak_memory_stats(device)
    # The end-of-text check runs as it does for users, on a token that never comes.
    settings = GenerationConfig(max_new_tokens=work.new_tokens, eos_token_id=vocabulary, pad_token_id=0)
    settings, model.generation_config = model.generation_config, settings
    try:
        cold, *warm = (call() for _ in range(repeats + 1))
    finally:
        model.generation_config = settings
    first_token, step, whole = map(statistics.median, zip(*warm, strict=True))
    peak = torch.cuda.max_memory_allocated(device) if on_gpu else None
    halfway = work.prompt_tokens + work.new_tokens / 2
    floor = bytes_per_step(model, work.batch, halfway) / read_bytes_per_ms(device)
    return Timing(first_token, step, whole, cold[2] - whole, floor, peak)


def expand(model: nn.Module) -> None:
    """Turns the quantised layers and experts into the modules that stock transformers would run."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, Linear):
            plain = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
            plain.weight = nn.Parameter(layer.quantized().dequantize(layer.dtype))
            plain.register_parameter("bias", layer.bias)
            model.set_submodule(name, plain.train(layer.training))
            layer.to("meta")
        elif isinstance(layer, PackedExperts):
            model.set_submodule(name, layer.expanded())
            layer.to("meta")
