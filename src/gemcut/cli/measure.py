"""Timing `generate` as a caller meets it."""

import statistics
import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from gemcut.backend.torch.linear import Linear
from gemcut.engine import architectures
from gemcut.engine.cache import Cached, KeysAndValues, paged
from gemcut.engine.executor import slot_bytes
from gemcut.engine.parts import Mixer, Unsupported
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
    floor_ms: float  # for reading, once a step, the weights and the cache that a step uses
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
    floor = bytes_per_step(model, work) / _read_bytes_per_ms(device)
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


def bytes_per_step(model: Any, work: Workload) -> float:
    """The least that a step must move, halfway through the answer."""
    tokens = work.prompt_tokens + work.new_tokens / 2
    return _weight_bytes(model, work.batch) + work.batch * _cache_bytes(model, tokens)


def _weight_bytes(model: Any, batch: int) -> float:
    """Without towers, the embeddings' other rows, or the experts that no token chooses."""
    config, head = model.config.get_text_config(decoder=True), model.get_output_embeddings()
    trunk = getattr(getattr(model, "model", None), "language_model", model)
    modules = [*trunk.modules(), *head.modules()]
    read = {
        tensor: None
        for module in modules
        if not isinstance(module, nn.Embedding)
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False))
    }
    total: float = sum(tensor.nbytes for tensor in read)
    chosen = getattr(config, "num_experts_per_tok", 0) or getattr(config, "top_k_experts", 0)
    for experts in (module for module in modules if chosen and isinstance(module, PackedExperts)):
        idle = (1 - chosen / len(experts)) ** batch  # the share that no token chooses, at random
        total -= idle * sum(stack.packed.nbytes for stack in experts.stacks)
    return total


def _cache_bytes(model: Any, tokens: float) -> float:
    """Of one sequence. A recurrent state is read and written."""
    try:
        layers = [mixer.cached for mixer in architectures.read(model).find(Mixer)]
    except Unsupported:
        layers = _attention_of_config(model.config.get_text_config(decoder=True))
    values = sum(
        min(tokens, layer.window or tokens) * layer.key_heads * sum(layer.head_sizes)
        for layer in paged(layers).values()
    )
    return values * model.dtype.itemsize + 2 * slot_bytes(layers)


def _attention_of_config(config: Any) -> list[Cached]:
    """For an architecture that the engine lacks."""
    if not (heads := getattr(config, "num_attention_heads", None)):
        return []
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    key_heads, window = (
        getattr(config, "num_key_value_heads", None) or heads,
        getattr(config, "sliding_window", None),
    )
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return [
        KeysAndValues(key_heads, size, window if kind == "sliding_attention" else None)
        for kind in kinds
        if kind != "linear_attention"
    ]


def _read_bytes_per_ms(device: torch.device) -> float:
    """Measured, as the bytes read and written by a large copy."""
    source, target = torch.ones(2, 1 << 28, dtype=torch.uint8, device=device)
    copies, best = 16 if device.type == "cuda" else 1, float("inf")
    for _ in range(3):
        start = time.perf_counter()
        for _ in range(copies):
            target.copy_(source)
        target[0].item()
        best = min(best, time.perf_counter() - start)
    return 2 * copies * source.nbytes / (best * 1e3)
