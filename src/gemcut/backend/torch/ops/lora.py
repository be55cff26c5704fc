"""LoRA for a matmul of up to three joined layers: a down-projection before it, an up-projection after."""

from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from gemcut.backend.torch.ops.native import TYPE_CODES, address, launch
from gemcut.core import abi

RANK_MULTIPLE = 8
MOST_LAYERS = 3


@dataclass(frozen=True)
class Adapters:
    """Every layer has the same rank, and zeros where its adapters have less."""

    down: Tensor  # [layers * rank, k], in the activations' type
    up: Tensor  # [n, rank], the same
    scales: Tensor  # float32 [layers * rank]
    outputs: tuple[int, ...]  # of each layer


@dataclass(frozen=True)
class Halfway:
    """Adapters whose down-projection has been applied."""

    adapters: Adapters
    inner: Tensor  # float32 [m, layers * rank]

    def struct(self) -> abi.Lora:
        up, outputs = self.adapters.up, self.adapters.outputs
        second, third, *_ = *accumulate(outputs), len(up)
        return abi.Lora(address(up), address(self.inner), up.shape[1], len(outputs), second, third)


def can_adapt(inputs: int, outputs: tuple[int, ...]) -> bool:
    return inputs % 8 == 0 and len(outputs) <= MOST_LAYERS and all(count % 4 == 0 for count in outputs)


def down(x: Tensor, adapters: Adapters) -> Halfway:
    if not x.is_cuda:
        return down_reference(x, adapters)
    inner = x.new_empty(len(x), len(adapters.down), dtype=torch.float32)
    sizes = *x.shape, len(adapters.down)
    launch("lora_down", x, x, adapters.down, adapters.scales, inner, TYPE_CODES[x.dtype], *sizes)
    return Halfway(adapters, inner)


def down_reference(x: Tensor, adapters: Adapters) -> Halfway:
    return Halfway(adapters, x.float() @ adapters.down.float().T * adapters.scales)


def add_up(y: Tensor, halfway: Halfway) -> None:
    """Adds the up-projection to y, in place."""
    if y.is_cuda:
        launch("lora_up", y, halfway.struct(), y, TYPE_CODES[y.dtype], *y.shape)
    else:
        y.copy_(y + up_reference(halfway))


def up_reference(halfway: Halfway) -> Tensor:
    up, outputs = halfway.adapters.up.float(), halfway.adapters.outputs
    pairs = zip(halfway.inner.chunk(len(outputs), 1), up.split(list(outputs)), strict=True)
    return torch.cat([inner @ weight.T for inner, weight in pairs], 1)
