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


class _Addition(NamedTuple):
    product: Product | Tensor
    through: elementwise.Norm | None
    scale: float

    def compute(self) -> Tensor:
        product = self.product
        values = product if isinstance(product, Tensor) else product.projection(product.x)
        return values if self.scale == 1 else values * self.scale


class Stream:
    def __init__(self, residual: Tensor) -> None:
        self._residual = residual
        self._held: _Addition | None = None

    def add(self, product: Product | Tensor, through: "RmsNorm | None" = None, scale: float = 1) -> None:
        """`through` is a norm of the product times `scale`, before it is added. torch applies the scale."""
        assert self._held is None, "a norm comes between two additions"
        self._held = _Addition(product, through.op if through else None, scale)

    def norm(self, norm: "RmsNorm") -> "Normed":
        """The result must be used before the next `norm`."""
        held, self._held = self._held, None
        return Normed(self._residual, held, norm.op)


class Normed:
    """The stream after a norm, which is computed in whichever form its user can take."""

    def __init__(self, residual: Tensor, held: _Addition | None, norm: elementwise.Norm) -> None:
        self._residual, self._held, self._norm = residual, held, norm

    def feed(self, projection: "Projection", gate: elementwise.Activation | None = None) -> Tensor:
        """The projection of it. With `gate`, that activation of its first half times its second half."""
        (rows, width), held = self._residual.shape, self._held
        # A norm of the product needs its whole row, which no block of a matmul has.
        product = held.product if held and not held.through and held.scale == 1 else None
        if isinstance(product, Product) and width % fused.WIDTH_MULTIPLE == 0:
            before, after = product.projection.fusable(rows), projection.fusable(rows, bool(gate))
            if before and after:
                self._held = None
                half = fused.multiply_and_add(before, product.x, self._residual, self._norm)
                return fused.multiply(after, half, gate)
        return projection(self.values(), gate)

    def values(self, out: Tensor | None = None) -> Tensor:
        held, self._held = self._held, None
        added, through = (held.compute(), held.through) if held else (None, None)
        out = torch.empty_like(self._residual) if out is None else out
        elementwise.add_and_normalize(added, self._residual, self._norm, out, through)
        return out
