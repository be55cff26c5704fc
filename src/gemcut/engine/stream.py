"""The residual stream, and so the one place that decides what is fused.

A part returns its last matmul without launching it. The stream holds that back until it knows the next norm
and the matmul after it. If both matmuls can take the decode kernel's epilogue, the residual add and the norm
happen inside them. Otherwise one small kernel does the two.
"""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from gemcut.backend.torch.ops import elementwise, fused

if TYPE_CHECKING:
    from gemcut.engine.parts import Projection, RmsNorm


class Product(NamedTuple):
    """A matmul that has not been launched."""

    projection: "Projection"
    x: Tensor


class Stream:
    def __init__(self, residual: Tensor) -> None:
        self._residual = residual
        self._held: Product | None = None

    def add(self, product: Product) -> None:
        assert self._held is None, "a norm comes between two additions"
        self._held = product

    def norm(self, norm: "RmsNorm") -> "Normed":
        """The result must be used before the next `norm`."""
        held, self._held = self._held, None
        return Normed(self._residual, held, norm.op)


class Normed:
    """The stream after a norm, which is computed in whichever form its user can take."""

    def __init__(self, residual: Tensor, held: Product | None, norm: elementwise.Norm) -> None:
        self._residual, self._held, self._norm = residual, held, norm

    def feed(self, projection: "Projection", gated: bool = False) -> Tensor:
        """The projection of it. If `gated`, then SiLU of the first half of that times the second half."""
        (rows, width), held = self._residual.shape, self._held
        if held and width % fused.WIDTH_MULTIPLE == 0:
            before, after = held.projection.fusable(rows), projection.fusable(rows, gated)
            if before and after:
                self._held = None
                return fused.multiply(
                    after, fused.multiply_and_add(before, held.x, self._residual, self._norm), gated
                )
        return projection(self.values(), gated)

    def values(self, out: Tensor | None = None) -> Tensor:
        added = self._held.projection(self._held.x) if self._held else None
        self._held, out = None, torch.empty_like(self._residual) if out is None else out
        elementwise.add_and_normalize(added, self._residual, self._norm, out)
        return out
