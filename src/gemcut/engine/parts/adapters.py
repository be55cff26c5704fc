"""PEFT's plain LoRA layers, as the LoRA kernels take them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gemcut.backend.torch.ops.lora import RANK_MULTIPLE, Adapters
from gemcut.engine.parts.base import Binding
from gemcut.formats.tiles import ceil_div

_LORA_LAYER = "peft.tuners.lora.layer", "Linear"


class Adapter(NamedTuple):
    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    scale: float


def unwrap(module: Any) -> tuple[nn.Module, list[Adapter]]:
    """The layer inside a plain LoRA layer, and its active adapters. Any other module comes back as it is."""
    if (type(module).__module__, type(module).__name__) != _LORA_LAYER or module.merged:
        return module, []
    names = (
        [] if module.disable_adapters else [name for name in module.active_adapters if name in module.lora_A]
    )
    if any(name in module.lora_variant or module.lora_B[name].bias is not None for name in names):
        return module, []
    return module.base_layer, [
        Adapter(module.lora_A[name].weight, module.lora_B[name].weight, module.scaling[name])
        for name in names
    ]


def stack(
    layers: Sequence[list[Adapter]], inputs: int, outputs: tuple[int, ...], binding: Binding
) -> Adapters:
    """The adapters of joined layers side by side, in 16-bit copies that the binding keeps up to date."""
    most = max(sum(len(adapter.down) for adapter in adapters) for adapters in layers)
    rank = ceil_div(most, RANK_MULTIPLE) * RANK_MULTIPLE
    down = binding.zeros(len(layers), rank, inputs, dtype=binding.dtype)
    up = binding.zeros(sum(outputs), rank, dtype=binding.dtype)
    scales = torch.zeros(len(layers), rank, dtype=torch.float32, device="cpu")
    for index, (adapters, own_up) in enumerate(zip(layers, up.split(list(outputs)), strict=True)):
        first = 0
        for adapter in adapters:
            ranks = slice(first, first := first + len(adapter.down))
            binding.mirror(adapter.down, down[index, ranks])
            binding.mirror(adapter.up, own_up[:, ranks])
            scales[index, ranks] = adapter.scale
    return Adapters(down.flatten(0, 1), up, scales.flatten().to(binding.device), outputs)
