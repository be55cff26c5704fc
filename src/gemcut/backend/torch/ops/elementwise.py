"""The residual add, RMS norm, gate (SwiGLU or GeGLU) and squared ReLU as kernels of their own."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from gemcut.backend.torch.ops.native import TYPE_CODES, Fp8Rows, address, launch
from gemcut.core import abi

WIDTH_MULTIPLE = 8  # a thread loads 16 bytes

Activation = Literal["silu", "gelu_tanh"]


@dataclass(frozen=True)
class Norm:
    """An RMS norm whose gain is `gain * factor`. No gain exceeds 1, so a product with it cannot overflow."""

    gain: Tensor  # float32 [width]
    factor: Tensor  # float32 [1]
    epsilon: float

    def struct(self) -> abi.Norm:
        return abi.Norm(address(self.gain), address(self.factor), self.epsilon)


def add_and_normalize(
    x: Tensor | None, residual: Tensor, norm: Norm, out: Tensor, through: Norm | None = None
) -> None:
    """residual += through(x), and out = norm(residual). `out` may be `residual` itself."""
    if not residual.is_cuda:
        return add_and_normalize_reference(x, residual, norm, out, through)
    arguments = x, through.struct() if through else abi.Norm(), residual, norm.struct(), out, None
    launch("add_and_normalize", out, *arguments, TYPE_CODES[out.dtype], *out.shape)


def add_and_normalize_to_fp8(x: Tensor | None, residual: Tensor, norm: Norm) -> Fp8Rows:
    """The same on a GPU, with the result as `NativeWeight.quantize_rows` would round it."""
    out = Fp8Rows.empty(residual, residual.shape[1])
    arguments = x, abi.Norm(), residual, norm.struct(), out.codes, out.scales
    launch("add_and_normalize", residual, *arguments, TYPE_CODES[out.dtype], *residual.shape)
    return out


def add_and_normalize_reference(
    x: Tensor | None, residual: Tensor, norm: Norm, out: Tensor, through: Norm | None = None
) -> None:
    if x is not None:
        residual += _normalized(x, through) if through else x
    out.copy_(_normalized(residual, norm))


def _normalized(x: Tensor, norm: Norm) -> Tensor:
    inverse = torch.rsqrt(x.float().square().mean(1, keepdim=True) + norm.epsilon)
    return (x * inverse * norm.gain * norm.factor).to(x.dtype)


def gate(x: Tensor, activation: Activation) -> Tensor:
    """The activation of the first half of the columns, times the second half."""
    if not x.is_cuda:
        return gate_reference(x, activation)
    out = x.new_empty(len(x), x.shape[1] // 2)
    launch("gate", x, x, out, None, abi.ACTIVATION_CODES[activation], TYPE_CODES[x.dtype], *out.shape)
    return out


def gate_to_fp8(x: Tensor, activation: Activation) -> Fp8Rows:
    """The same on a GPU, with the result as `NativeWeight.quantize_rows` would round it."""
    out = Fp8Rows.empty(x, x.shape[1] // 2)
    arguments = x, out.codes, out.scales, abi.ACTIVATION_CODES[activation]
    launch("gate", x, *arguments, TYPE_CODES[x.dtype], *out.codes.shape)
    return out


def gate_reference(x: Tensor, activation: Activation) -> Tensor:
    gates, ups = x.float().chunk(2, 1)
    return ((silu(gates) if activation == "silu" else gelu(gates, approximate="tanh")) * ups).to(x.dtype)


def squared_relu(x: Tensor) -> Tensor:
    """In place."""
    if not x.is_cuda:
        return x.relu_().square_()
    launch("squared_relu", x, x, TYPE_CODES[x.dtype], x.numel())
    return x
