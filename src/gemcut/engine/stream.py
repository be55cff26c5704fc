"""The residual stream. Kernel fusion across parts is decided here, and nowhere else.

A part returns its last matmul, or its experts, without launching them. The stream holds that back until it
knows the next norm and the matmul or router after it. If both have the decode kernel's epilogue, the residual
add and the norm happen inside them. Otherwise one small kernel does the two.

A fused RMS norm has two halves (`HalfNormed`). The matmul before it applies the gain and sums the squares,
and the one after it divides by the root mean square.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

import torch
from torch import Tensor

from gemcut.backend.torch.ops import elementwise, fused, junction
from gemcut.backend.torch.ops.native import Fp8Rows

if TYPE_CHECKING:
    from gemcut.engine.parts import Projection, RmsNorm


class Deferred(Protocol):
    """A part's last step, which has not been launched."""

    def compute(self) -> Tensor: ...

    def can_add(self) -> bool:
        """Whether it has the epilogue that `add_to` needs."""

    def add_to(self, residual: Tensor, norm: elementwise.Norm) -> fused.HalfNormed:
        """residual += its result, and the first half of the norm that follows."""


class Product(NamedTuple):
    """A deferred matmul."""

    projection: "Projection"
    x: Tensor | Fp8Rows

    def compute(self) -> Tensor:
        return self.projection(self.x)

    def can_add(self) -> bool:
        return self.projection.fusable(len(self.x)) is not None

    def add_to(self, residual: Tensor, norm: elementwise.Norm) -> fused.HalfNormed:
        weights = self.projection.fusable(len(self.x))
        assert weights is not None and isinstance(self.x, Tensor)
        return fused.multiply_and_add(weights, self.x, residual, norm)


class Sum(NamedTuple):
    """Two deferred matmuls whose results are added. Fused, each adds its own to the residual."""

    first: Product
    second: Product

    def compute(self) -> Tensor:
        total = self.first.compute()
        junction.join(total, junction.Addition([(self.second.compute(), None)]), [])
        return total

    def can_add(self) -> bool:
        return self.first.can_add() and self.second.can_add()

    def add_to(self, residual: Tensor, norm: elementwise.Norm) -> fused.HalfNormed:
        self.first.add_to(residual, norm)
        return self.second.add_to(residual, norm)


class _Addition(NamedTuple):
    product: Deferred | Tensor
    scale: float

    def compute(self) -> Tensor:
        values = self.product if isinstance(self.product, Tensor) else self.product.compute()
        return values if self.scale == 1 else values * self.scale


class Stream:
    def __init__(self, residual: Tensor) -> None:
        self._residual = residual
        self._held: _Addition | None = None

    def add(self, product: Deferred | Tensor, scale: float = 1) -> None:
        """residual += scale * product. A `scale` other than 1 runs in torch, so the addition is not fused."""
        assert self._held is None, "a norm comes between two additions"
        self._held = _Addition(product, scale)

    def norm(self, norm: "RmsNorm") -> "Normed":
        """Launches nothing yet. The result must be used before the next `add` or `norm`."""
        held, self._held = self._held, None
        return Normed(self._residual, held, norm.op)


class Normed:
    """The stream after a norm, not yet computed: fused into the next matmul if it can be, or else alone."""

    def __init__(self, residual: Tensor, held: _Addition | None, norm: elementwise.Norm) -> None:
        self._residual, self._held, self._norm = residual, held, norm
        self.rows = len(residual)

    def feed(self, projection: "Projection", gate: elementwise.Activation | None = None) -> Tensor:
        """Applies the projection. With `gate`, returns gate(first half) * second half, as in SwiGLU."""
        if (weights := projection.fusable(self.rows, bool(gate))) and (half := self.half()):
            return fused.multiply(weights, half, gate)
        if projection.takes_fp8(self.rows):
            rounded = elementwise.add_and_normalize_to_fp8(self._added(), self._residual, self._norm)
            return projection(rounded, gate)
        return projection(self.values(), gate)

    def feed_each(self, projections: Sequence["Projection"]) -> list[Tensor]:
        """For projections that cannot be one matmul."""
        decodable = [one for projection in projections if (one := projection.fusable(self.rows))]
        if len(decodable) == len(projections) and (half := self.half()):
            return [fused.multiply(weights, half) for weights in decodable]
        values = self.values()
        return [projection(values) for projection in projections]

    def half(self) -> fused.HalfNormed | None:
        """Runs the deferred matmul with the add and the norm's first half fused in. None if it cannot."""
        held = self._held
        if not held or held.scale != 1 or self._residual.shape[1] % fused.WIDTH_MULTIPLE:
            return None
        if isinstance(held.product, Tensor) or not held.product.can_add():
            return None
        self._held = None
        return held.product.add_to(self._residual, self._norm)

    def values(self, out: Tensor | None = None) -> Tensor:
        added = self._added()
        out = torch.empty_like(self._residual) if out is None else out
        elementwise.add_and_normalize(added, self._residual, self._norm, out)
        return out

    def _added(self) -> Tensor | None:
        held, self._held = self._held, None
        return held.compute() if held else None
