"""The feed-forward part of a block."""

from collections.abc import Sequence

from torch import Tensor, nn

from gemcut.backend.torch.ops.elementwise import WIDTH_MULTIPLE, Activation
from gemcut.engine.parts.base import Part, Unsupported
from gemcut.engine.parts.projection import Projection
from gemcut.engine.stream import Normed, Product

_ACTIVATIONS: dict[str, Activation] = {"SiLU": "silu", "SiLUActivation": "silu", "GELUTanh": "gelu_tanh"}


class GatedMlp(Part):
    """SwiGLU or GeGLU."""

    def __init__(self, gate_up: Sequence[nn.Module], down: nn.Module, activation: nn.Module) -> None:
        if (name := type(activation).__name__) not in _ACTIVATIONS:
            raise Unsupported(f"its activation is {name}, and the kernels take SiLU or GELUTanh")
        self.activation = _ACTIVATIONS[name]
        self.gate_up, self.down = Projection(*gate_up), Projection(down)
        if self.gate_up.outputs % (2 * WIDTH_MULTIPLE):
            raise Unsupported(f"its intermediate size is not a multiple of {WIDTH_MULTIPLE}")

    def __call__(self, x: Normed) -> Product:
        return Product(self.down, x.feed(self.gate_up, self.activation))

    def of(self, x: Tensor) -> Tensor:
        """At once, for values that another part takes too."""
        return self.down(self.gate_up(x, self.activation))
