"""What follows the experts' sum in a transformer block, and is done by the kernel that makes it."""

from typing import NamedTuple

from torch import Tensor

from gemcut.backend.torch.ops import fused
from gemcut.backend.torch.ops.elementwise import Norm
from gemcut.backend.torch.ops.experts.stack import Weights


class Ending(NamedTuple):
    """y + shared * shared_routing. With a `norm` it goes into `residual`, as in `multiply_and_add`."""

    shared: Tensor | Weights | None = None  # a shared expert's result, or for by-token the expert itself
    shared_routing: Tensor | None = None  # float32 [tokens]
    residual: Tensor | None = None
    norm: Norm | None = None

    def apply(self, y: Tensor) -> Tensor | fused.HalfNormed:
        """By torch."""
        assert not isinstance(self.shared, Weights)
        total = y.float()
        if self.shared is not None:
            total = total + self.shared * (1 if self.shared_routing is None else self.shared_routing[:, None])
        if self.residual is None or self.norm is None:
            return total.to(y.dtype)
        return fused.add_reference(total, self.residual, self.norm)
