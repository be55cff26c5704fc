"""A block's experts as the kernels read them, and the same arithmetic in plain torch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple, Self, get_args

import torch
from torch import Tensor
from torch.nn.functional import gelu, relu

from gemcut.backend.torch.matmul import Matmul
from gemcut.errors import ArgumentError
from gemcut.formats.tiles import STRIP, Packed, ceil_div
from gemcut.routing.policy import Policy

Function = Literal["silu", "gelu", "gelu_tanh", "relu2"]
FUNCTIONS: tuple[Function, ...] = get_args(Function)


@dataclass(frozen=True)
class Activation:
    """function(min(gate, limit)) * (clamp(up, -limit, limit) + offset); with no gate, function(up)."""

    function: Function = "silu"
    limit: float = math.inf
    offset: float = 0.0
    alpha: float = 1.0  # "silu" is x * sigmoid(alpha * x)

    def __call__(self, gate: Tensor | None, up: Tensor) -> Tensor:
        if gate is None:
            return self._function(up.clamp(max=self.limit))
        return self._function(gate.clamp(max=self.limit)) * (up.clamp(-self.limit, self.limit) + self.offset)

    def checked(self) -> Self:
        """For a user's arguments."""
        if not isinstance(self.function, str) or self.function not in FUNCTIONS:
            raise ArgumentError(
                f"`activation` must be one of {', '.join(FUNCTIONS)}, not {self.function!r:.80}"
            )
        if not isinstance(self.limit, int | float) or not self.limit > 0:
            raise ArgumentError(f"`limit` must be a positive number, not {self.limit!r:.80}")
        for name, value in (("offset", self.offset), ("alpha", self.alpha)):
            if not isinstance(value, int | float) or not math.isfinite(value):
                raise ArgumentError(f"`{name}` must be a finite number, not {value!r:.80}")
        if self.alpha != 1 and self.function != "silu":
            raise ArgumentError(f'only "silu" has an `alpha`; leave it out for {self.function!r}')
        return self

    def _function(self, x: Tensor) -> Tensor:
        if self.function == "silu":
            return x * torch.sigmoid(self.alpha * x)
        if self.function == "relu2":
            return relu(x).square()
        return gelu(x, approximate="tanh" if self.function == "gelu_tanh" else "none")


@dataclass(frozen=True, eq=False)
class Stack:
    """One projection of every expert.

    `packed.layout` is a single expert's, and the buffers hold each expert's strips after the last one's. So
    every expert has its own scales, and none has reordered inputs.
    """

    packed: Packed
    policy: Policy = field(default_factory=Policy)

    @property
    def strips(self) -> int:
        """Of one expert."""
        return ceil_div(self.packed.layout.n, STRIP)

    def __len__(self) -> int:
        return len(self.packed.codes) // self.strips

    def expert(self, index: int) -> Packed:
        return self.packed.map(lambda buffer: buffer[index * self.strips : (index + 1) * self.strips])

    def matmul(self, index: int) -> Matmul:
        """That expert as a dense layer, made at its first use."""
        if index not in self._matmuls:
            self._matmuls[index] = Matmul(self.expert(index), self.policy)
        return self._matmuls[index]

    def project(self, index: int, x: Tensor, bias: Tensor | None) -> Tensor:
        """By that expert and its row of `bias`."""
        return self.matmul(index)(x, None if bias is None else bias[index])

    @cached_property
    def _matmuls(self) -> dict[int, Matmul]:
        return {}


class Biases(NamedTuple):
    """Each is [experts, outputs], contiguous, in any float type."""

    gate: Tensor | None = None
    up: Tensor | None = None
    down: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Weights:
    """down(activation(gate(x), up(x))) for each expert. The gate's layout is the same as up's."""

    gate: Stack | None
    up: Stack
    down: Stack
    activation: Activation


def by_expert(ids: Tensor, count: int) -> Iterator[tuple[int, Tensor]]:
    """Each chosen expert with its places in the flattened `ids`, which it reads back from the GPU."""
    chosen, places = ids.flatten().sort(stable=True)
    experts, sizes = chosen.unique_consecutive(return_counts=True)
    pairs = zip(experts.tolist(), places.split(sizes.tolist()), strict=True)
    return ((expert, own) for expert, own in pairs if 0 <= expert < count)  # any other index means none


def multiply_in_turn(weights: Weights, biases: Biases, x: Tensor, ids: Tensor, routing: Tensor) -> Tensor:
    """One expert after another, as dense layers. It is the CPU's path and the kernels' reference."""
    tokens, top_k = ids.shape
    parts = x.new_zeros(tokens * top_k, weights.down.packed.layout.n, dtype=torch.float32)
    chosen = dict(by_expert(ids, len(weights.down)))
    sizes = [len(own) for own in chosen.values()]

    def project(stack: Stack, bias: Tensor | None, rows: Tensor) -> Tensor:
        """`rows` are sorted by expert, so that all but the matmuls is done once for them all."""
        pairs = zip(chosen, rows.split(sizes), strict=True)
        return torch.cat([stack.project(expert, own, bias) for expert, own in pairs]).float()

    if chosen:
        places = torch.cat(list(chosen.values()))
        rows = x[places // top_k]
        gate = None if weights.gate is None else project(weights.gate, biases.gate, rows)
        inner = weights.activation(gate, project(weights.up, biases.up, rows)).to(x.dtype)
        parts[places] = project(weights.down, biases.down, inner) * routing.flatten()[places, None]
    return parts.unflatten(0, (tokens, top_k)).sum(1).to(x.dtype)
