"""RMS norms of the residual stream."""

from typing import Any

from torch import Tensor

from gemcut.backend.torch.ops.elementwise import WIDTH_MULTIPLE, Norm
from gemcut.engine.parts.base import Binding, Part, Unsupported


def read_epsilon(module: Any) -> Any:
    return getattr(module, "variance_epsilon", getattr(module, "eps", None))


def read_norm(module: Any, width: int | None = None) -> tuple[Tensor, float]:
    """A norm's gain and epsilon, under the names that transformers and torch give them."""
    weight, epsilon = getattr(module, "weight", None), read_epsilon(module)
    if not isinstance(weight, Tensor) or weight.dim() != 1 or not isinstance(epsilon, float | int):
        raise Unsupported(f"its {type(module).__name__} is not an RMS norm with a gain")
    if width not in (None, len(weight)):
        raise Unsupported(f"its {type(module).__name__} is over {len(weight)} values and not {width}")
    return weight, epsilon


class RmsNorm(Part):
    op: Norm  # from `Gains`

    def __init__(self, module: Any, offset: float = 0, scale: float = 1) -> None:
        """The gain is the module's weight plus `offset`. Only a `Sandwich` applies a `scale` on top."""
        (self.weight, self.epsilon), self.offset = read_norm(module), offset
        self.width, self.scale = len(self.weight), scale
        if self.width % WIDTH_MULTIPLE:
            raise Unsupported(f"its hidden size is not a multiple of {WIDTH_MULTIPLE}")


class Gains:
    """Every norm's gain in one table, so that a few launches bring them all up to date."""

    def __init__(self, norms: list[RmsNorm], binding: Binding) -> None:
        self._table = binding.zeros(len(norms), norms[0].width)
        self._factors = binding.zeros(len(norms), 1)
        offsets = [[norm.offset] for norm in norms]
        self._offsets = self._table.new_tensor(offsets) if any(norm.offset for norm in norms) else None
        for norm, gain, factor in zip(norms, self._table, self._factors, strict=True):
            norm.op = Norm(binding.mirror(norm.weight, gain), factor, norm.epsilon)

    def rescale(self) -> None:
        """After the binding's `refresh`, splits each gain into values of at most 1 and a common factor.

        A fused norm stores gain * x in 16 bits before it divides by the RMS, and a large gain could overflow
        that. The factors are powers of two, so dividing by them rounds nothing.
        """
        if self._offsets is not None:
            self._table += self._offsets
        peaks = self._table.abs().amax(1, keepdim=True).clamp_(min=2**-20)
        self._table /= self._factors.copy_(peaks.log2_().ceil_().exp2_())
