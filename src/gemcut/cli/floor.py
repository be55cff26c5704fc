"""The memory floor of a decoding step: the bytes that it must move, over the memory's bandwidth."""

import time
from typing import Any

import torch
from torch import nn

from gemcut.engine import architectures
from gemcut.engine.cache import Cached, KeysAndValues, paged
from gemcut.engine.parts import Mixer, Unsupported
from gemcut.engine.sizing import slot_bytes
from gemcut.models.experts import PackedExperts


def bytes_per_step(model: Any, batch: int, tokens: float) -> float:
    """The least that a decoding step must move, for `batch` sequences of `tokens` tokens each."""
    return _weight_bytes(model, batch) + batch * _cache_bytes(model, tokens)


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


def read_bytes_per_ms(device: torch.device) -> float:
    """The memory's bandwidth, measured as the bytes that a large copy reads and writes."""
    source, target = torch.ones(2, 1 << 28, dtype=torch.uint8, device=device)
    copies, best = 16 if device.type == "cuda" else 1, float("inf")
    for _ in range(3):
        start = time.perf_counter()
        for _ in range(copies):
            target.copy_(source)
        target[0].item()
        best = min(best, time.perf_counter() - start)
    return 2 * copies * source.nbytes / (best * 1e3)
