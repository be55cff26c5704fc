"""The feed-forward part of a block."""

from collections.abc import Sequence

from torch import Tensor, nn

from gemcut.backend.torch.ops.elementwise import WIDTH_MULTIPLE, Activation, gate_to_fp8, squared_relu
from gemcut.engine.parts.base import Input, Part, Unsupported
from gemcut.engine.parts.projection import Projection
from gemcut.engine.stream import Product

_ACTIVATIONS: dict[str, Activation | None] = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUTanh": "gelu_tanh",
    "ReLUSquaredActivation": None,
}


class GatedMlp(Part):
    """SwiGLU or GeGLU. With a squared ReLU it has no gate, and its `activation` is None."""

    def __init__(self, gate_up: Sequence[nn.Module], down: nn.Module, activation: nn.Module) -> None:
        self.gate_up, self.down, name = Projection(*gate_up), Projection(down), type(activation).__name__
        self.activation = _ACTIVATIONS.get(name)
        if name not in _ACTIVATIONS or self.gate_up.outputs != self.down.inputs << bool(self.activation):
            raise Unsupported(
                f"its activation is {name}, and the kernels take SiLU or GELUTanh with a gate, or a squared "
                "ReLU without"
            )
        if self.down.inputs % WIDTH_MULTIPLE:
            raise Unsupported(f"its intermediate size is not a multiple of {WIDTH_MULTIPLE}")

    def __call__(self, x: Input) -> Product:
        if self.activation and self.down.takes_fp8(x.rows):
            return Product(self.down, gate_to_fp8(x.feed(self.gate_up), self.activation))
        return Product(self.down, self._activated(x.feed(self.gate_up, self.activation)))

    def of(self, x: Tensor) -> Tensor:
        """Computes the result at once, without fusion. For a shared expert, whose input the others use."""
        return self.down(self._activated(self.gate_up(x, self.activation)))

    def _activated(self, inner: Tensor) -> Tensor:
        return inner if self.activation else squared_relu(inner)
