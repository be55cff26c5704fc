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
from gemcut.routing.policy import Policy

BUFFERS = ("codes", "scales", "row_scales", "order", "groups")

# The operator gets bare tensors. This finds their layer's Matmul, with what it has worked out.
_live: "WeakValueDictionary[tuple, Matmul]" = WeakValueDictionary()


@lru_cache(1024)
def as_text(layout: Layout, policy: Policy) -> str:
    """All but the tensors. Like layers of different blocks get the same text, and so share compiled code."""
    return json.dumps(asdict(layout) | {"policy": policy.as_dict()}, default=str)


@lru_cache(1024)
def _parse(text: str) -> tuple[Layout, Policy]:
    fields = json.loads(text)
    policy = Policy.from_dict(fields.pop("policy")) if "policy" in fields else Policy()  # as older exports
    dtype = getattr(torch, fields["scale_dtype"].removeprefix("torch."))
    return Layout(**fields | {"block": tuple(fields["block"]), "scale_dtype": dtype}), policy


def _key(packed: Packed, description: str) -> tuple:
    return description, packed.codes.device, *(tensor.data_ptr() for tensor in packed.tensors().values())


def bind(packed: Packed, policy: Policy) -> Matmul:
    matmul = _live[_key(packed, as_text(packed.layout, policy))] = Matmul(packed, policy)
    return matmul


_library = torch.library.Library("gemcut", "DEF")
_library.define(
    "linear(Tensor x, Tensor? bias, Tensor codes, Tensor scales, Tensor? row_scales, Tensor? order, "
    "Tensor? groups, str layout, bool transposed) -> Tensor"
)


def _run(x: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    *buffers, description, transposed = rest
    layout, policy = _parse(description)
    packed = Packed(layout, *buffers)
    matmul = _live.get(_key(packed, description)) or Matmul(packed, policy)
    with torch.autocast(x.device.type, enabled=False):  # the layer has already chosen the type
        return (matmul.transposed(x) if transposed else matmul(x, bias)).contiguous()


def _fake(x: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    layout, transposed = _parse(rest[-2])[0], rest[-1]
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
