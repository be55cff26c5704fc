"""Norms of a part's results, the residual add and the next parts' norms, as one kernel."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gemcut.backend.torch.ops.elementwise import Norm
from gemcut.backend.torch.ops.native import TYPE_CODES, address, launch
from gemcut.core import abi, elementwise


class Addition(NamedTuple):
    """residual = (residual + through(the sum of the addends, each after its norm)) * factor."""

    addends: Sequence[tuple[Tensor, Norm | None]]
    through: Norm | None = None
    factor: Tensor | None = None  # float32 [1]


class Branch(NamedTuple):
    """out = norm(residual) * scale. `out` has the residual's strides, and may be the residual itself."""

    out: Tensor
    norm: Norm
    scale: float = 1.0


def join(residual: Tensor, addition: Addition | None, branches: Sequence[Branch]) -> None:
    """`residual` may be some columns of a wider matrix."""
    if not residual.is_cuda:
        return join_reference(residual, addition, branches)
    call = elementwise.Junction(residual=address(residual), stride=residual.stride(0))
    call.type, (call.rows, call.width) = TYPE_CODES[residual.dtype], residual.shape
    if addition:
        call.through, call.factor = _struct(addition.through), address(addition.factor)
        for index, (values, norm) in enumerate(addition.addends):
            call.addends[index] = address(values), _struct(norm)
    for index, (out, norm, scale) in enumerate(branches):
        call.branches[index] = address(out), _struct(norm), scale
    launch("join", residual, call)


def _struct(norm: Norm | None) -> abi.Norm:
    return norm.struct() if norm else abi.Norm()


def join_reference(residual: Tensor, addition: Addition | None, branches: Sequence[Branch]) -> None:
    row = residual.to(torch.float32, copy=True)
    if addition:
        total = torch.stack([_normalized(values.float(), norm) for values, norm in addition.addends]).sum(0)
        row = (row + _normalized(total, addition.through)) * (
            1 if addition.factor is None else addition.factor
        )
        residual.copy_(row)
    for out, norm, scale in branches:
        out.copy_(_normalized(row, norm) * scale)


def _normalized(x: Tensor, norm: Norm | None) -> Tensor:
    return x if norm is None else torch.rms_norm(x, x.shape[1:], norm.gain * norm.factor, norm.epsilon)
