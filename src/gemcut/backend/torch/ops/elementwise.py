"""The residual add, RMS norm and SwiGLU gate as kernels of their own."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import silu

from gemcut.backend.torch.ops.native import TYPE_CODES, launch

WIDTH_MULTIPLE = 8  # a thread loads 16 bytes


@dataclass(frozen=True)
class Norm:
    """An RMS norm whose gain is `gain * factor`. No gain exceeds 1, so a product with it cannot overflow."""

    gain: Tensor  # float32 [width]
    factor: Tensor  # float32 [1]
    epsilon: float


def add_and_normalize(x: Tensor | None, residual: Tensor, norm: Norm, out: Tensor) -> None:
    """residual += x, and out = norm(residual). `out` may be `residual` itself."""
    if not residual.is_cuda:
        return add_and_normalize_reference(x, residual, norm, out)
    arguments = x, residual, norm.gain, norm.factor, norm.epsilon, out
    launch("add_and_normalize", out, *arguments, TYPE_CODES[out.dtype], *out.shape)


def add_and_normalize_reference(x: Tensor | None, residual: Tensor, norm: Norm, out: Tensor) -> None:
    values = (residual if x is None else residual.add_(x)).float()
    inverse = torch.rsqrt(values.square().mean(1, keepdim=True) + norm.epsilon)
    out.copy_(values * inverse * norm.gain * norm.factor)


def gate(x: Tensor) -> Tensor:
    """SiLU of the first half of the columns, times the second half."""
    if not x.is_cuda:
        return gate_reference(x)
    out = x.new_empty(len(x), x.shape[1] // 2)
    launch("gate", x, x, out, TYPE_CODES[x.dtype], *out.shape)
    return out


def gate_reference(x: Tensor) -> Tensor:
    gates, ups = x.float().chunk(2, 1)
    return (silu(gates) * ups).to(x.dtype)
