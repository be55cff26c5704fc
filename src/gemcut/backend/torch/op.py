"""The matmul as a registered operator, which is how autograd and `torch.compile` see it."""

import json
from dataclasses import asdict
from functools import lru_cache
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from gemcut.backend.torch.matmul import Matmul
from gemcut.formats.tiles import Layout, Packed

BUFFERS = ("codes", "scales", "row_scales", "order", "groups")

# The operator gets bare tensors. This finds their layer's Matmul, with what it has worked out.
_live: "WeakValueDictionary[tuple, Matmul]" = WeakValueDictionary()


def layout_text(layout: Layout) -> str:
    return json.dumps(asdict(layout), default=str)


@lru_cache(1024)
def _parse_layout(text: str) -> Layout:
    fields = json.loads(text)
    dtype = getattr(torch, fields["scale_dtype"].removeprefix("torch."))
    return Layout(**fields | {"block": tuple(fields["block"]), "scale_dtype": dtype})


def _key(packed: Packed) -> tuple:
    return packed.layout, packed.codes.device, *(tensor.data_ptr() for tensor in packed.tensors().values())


def bind(packed: Packed) -> Matmul:
    matmul = _live[_key(packed)] = Matmul(packed)
    return matmul


_library = torch.library.Library("gemcut", "DEF")
_library.define(
    "linear(Tensor x, Tensor? bias, Tensor codes, Tensor scales, Tensor? row_scales, Tensor? order, "
    "Tensor? groups, str layout, bool transposed) -> Tensor"
)


def _run(x: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    *buffers, layout, transposed = rest
    packed = Packed(_parse_layout(layout), *buffers)
    matmul = _live.get(_key(packed)) or Matmul(packed)
    with torch.autocast(x.device.type, enabled=False):  # the layer has already chosen the type
        return (matmul.transposed(x) if transposed else matmul(x, bias)).contiguous()


def _fake(x: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    layout, transposed = _parse_layout(rest[-2]), rest[-1]
    return x.new_empty((*x.shape[:-1], layout.k if transposed else layout.n))


def _remember(ctx: Any, inputs: tuple, output: Tensor) -> None:
    _, bias, *buffers, ctx.layout, ctx.transposed = inputs
    ctx.bias_dtype = None if bias is None else bias.dtype
    ctx.save_for_backward(*buffers)


def _backward(ctx: Any, grad: Tensor) -> tuple:
    grad_x = grad_bias = None
    if ctx.needs_input_grad[0]:
        grad_x = torch.ops.gemcut.linear(grad, None, *ctx.saved_tensors, ctx.layout, not ctx.transposed)
    if ctx.bias_dtype is not None and ctx.needs_input_grad[1]:
        grad_bias = grad.reshape(-1, grad.shape[-1]).sum(0, dtype=torch.float32).to(ctx.bias_dtype)
    return grad_x, grad_bias, *[None] * (len(BUFFERS) + 2)


_library.impl("linear", _run, "CompositeExplicitAutograd")
torch.library.register_fake("gemcut::linear", _fake, lib=_library)
torch.library.register_autograd("gemcut::linear", _backward, setup_context=_remember, lib=_library)
