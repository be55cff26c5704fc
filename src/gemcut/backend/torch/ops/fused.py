"""The decode kernel with its fused epilogue: LoRA, the residual add, RMS norm and the gate.

An RMS norm is split between the matmuls on either side of it. The first applies the gain and sums the
squares. The second divides by their root, which is one number a row and so can wait until its own epilogue.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from gemcut.backend.torch.matmul import Matmul
from gemcut.backend.torch.ops import lora
from gemcut.backend.torch.ops.elementwise import Activation, Norm, gate_reference
from gemcut.backend.torch.ops.native import address
from gemcut.backend.torch.ops.plain import PlainWeights
from gemcut.core import abi
from gemcut.formats.tiles import STRIP

WIDTH_MULTIPLE = 4 * STRIP  # of a residual stream whose norms are fused


@dataclass(frozen=True)
class Weights:
    """Packed layers that take the same input."""

    matmul: Matmul  # of them all, joined, which only a kernel can read
    layers: tuple[Matmul, ...]
    bias: Tensor | None
    adapters: lora.Adapters | None

    @property
    def outputs(self) -> int:
        return self.matmul.packed.layout.n

    def decode_into(self, y: Tensor, x: Tensor, fusion: abi.Fusion) -> None:
        if halfway := self.adapters and lora.down(x, self.adapters):
            fusion.lora = halfway.struct()
        self.matmul.native.decode_into(y, x, self.bias, fusion)

    def product(self, x: Tensor) -> Tensor:
        """In float32, without the bias."""
        y = torch.cat([layer.eager.multiply(x.float(), None) for layer in self.layers], 1)
        return y + lora.up_reference(lora.down_reference(x, self.adapters)) if self.adapters else y


Decodable = Weights | PlainWeights


@dataclass(frozen=True)
class HalfNormed:
    gained: Tensor  # residual * gain
    squares: Tensor  # float32 [m, width / 16]: the residual's sum of squares in each strip
    norm: Norm

    def row_factors(self) -> Tensor:
        """The norm's second half, by torch."""
        mean = self.squares.sum(1, keepdim=True) / self.gained.shape[1]
        return self.norm.factor * torch.rsqrt(mean + self.norm.epsilon)


def multiply_by_route(weights: Weights, x: Tensor) -> Tensor:
    """W x + bias with no epilogue, for any number of rows, by the layers' usual route."""
    if not x.is_cuda:
        return multiply_reference(weights, x)
    halfway = weights.adapters and lora.down(x, weights.adapters)
    y = weights.matmul(x, weights.bias, repeats=False)
    if halfway:
        lora.add_up(y, halfway)
    return y


def multiply(weights: Decodable, x: Tensor | HalfNormed, gate: Activation | None = None) -> Tensor:
    """W x + bias. With `gate`, that activation of its first half times its second half."""
    values = x if isinstance(x, Tensor) else x.gained
    if not values.is_cuda:
        return multiply_reference(weights, x, gate)
    fusion = abi.Fusion(gated=True, activation=abi.ACTIVATION_CODES[gate]) if gate else abi.Fusion()
    if isinstance(x, HalfNormed):
        fusion.x_squares, fusion.x_factor = address(x.squares), address(x.norm.factor)
        fusion.x_width, fusion.epsilon = values.shape[1], x.norm.epsilon
    return _launch(weights, values, fusion)


def multiply_reference(weights: Decodable, x: Tensor | HalfNormed, gate: Activation | None = None) -> Tensor:
    if isinstance(x, Tensor):
        y, dtype = _product(weights, x), x.dtype
    else:
        y, dtype = _product(weights, x.gained, x.row_factors()), x.gained.dtype
    return (gate_reference(y, gate) if gate else y).to(dtype)


def multiply_and_add(weights: Decodable, x: Tensor, residual: Tensor, norm: Norm) -> HalfNormed:
    """residual += W x + bias, and the first half of the norm that follows."""
    if not x.is_cuda:
        return add_reference(_product(weights, x), residual, norm)
    squares = new_squares(residual)
    fusion = abi.Fusion(residual=address(residual), gain=address(norm.gain), y_squares=address(squares))
    return HalfNormed(_launch(weights, x, fusion), squares, norm)


def add_reference(added: Tensor, residual: Tensor, norm: Norm) -> HalfNormed:
    values = residual.copy_(residual + added).float()
    squares = values.square().unflatten(1, (-1, STRIP)).sum(2)
    return HalfNormed((values * norm.gain).to(residual.dtype), squares, norm)


def new_squares(residual: Tensor) -> Tensor:
    return residual.new_empty(len(residual), residual.shape[1] // STRIP, dtype=torch.float32)


def _launch(weights: Decodable, x: Tensor, fusion: abi.Fusion) -> Tensor:
    y = x.new_empty(len(x), weights.outputs >> fusion.gated)
    weights.decode_into(y, x, fusion)
    return y


def _product(weights: Decodable, x: Tensor, row_factors: Tensor | float = 1.0) -> Tensor:
    return weights.product(x) * row_factors + (0 if weights.bias is None else weights.bias)
