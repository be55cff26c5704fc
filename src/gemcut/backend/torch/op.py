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

# The operator gets bare tensors. This finds their layer's Matmul, with its cached routes.
_live: "WeakValueDictionary[tuple, Matmul]" = WeakValueDictionary()


@lru_cache(1024)
def as_text(layout: Layout, policy: Policy) -> str:
    """The operator's non-tensor argument. Equal layers get equal text, so blocks share compiled code."""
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
    grad_x = None
    if ctx.needs_input_grad[0]:
        grad_x = torch.ops.gemcut.linear(grad, None, *ctx.saved_tensors, ctx.layout, not ctx.transposed)
    return grad_x, _bias_gradient(ctx, grad), *[None] * (len(BUFFERS) + 2)


def _bias_gradient(ctx: Any, grad: Tensor) -> Tensor | None:
    if ctx.bias_dtype is None or not ctx.needs_input_grad[1]:
        return None
    return grad.reshape(-1, grad.shape[-1]).sum(0, dtype=torch.float32).to(ctx.bias_dtype)


_library.impl("linear", _run, "CompositeExplicitAutograd")
torch.library.register_fake("gemcut::linear", _fake, lib=_library)
torch.library.register_autograd("gemcut::linear", _backward, setup_context=_remember, lib=_library)


def is_traced(x: Tensor) -> bool:
    """Whether something other than autograd needs to see the matmul as an operator."""
    return (
        torch.compiler.is_compiling()
        or type(x) is not Tensor
        or torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or x.is_meta
    )


class Untraced(torch.autograd.Function):
    """The same for autograd alone. Through the operator a training step would wait for the host."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, matmul: Matmul) -> Tensor:
        ctx.matmul, ctx.bias_dtype = matmul, None if bias is None else bias.dtype
        ctx.save_for_backward(matmul.packed.codes)
        with torch._C._DisableAutocast():
            y = matmul.repeat(x, bias)
            y = matmul(x, bias) if y is None else y
        return y.detach() if y._is_view() else y  # autograd forbids changing a view in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        (codes,), matmul, grad_x = ctx.saved_tensors, ctx.matmul, None  # raises if the weight has changed
        if ctx.needs_input_grad[0] and (torch.is_grad_enabled() or is_traced(grad)):
            rest = [getattr(matmul.packed, name) for name in BUFFERS[1:]]
            text = as_text(matmul.packed.layout, matmul.policy)
            grad_x = torch.ops.gemcut.linear(grad, None, codes, *rest, text, True)
        elif ctx.needs_input_grad[0]:
            with torch._C._DisableAutocast():
                grad_x = matmul.transposed(grad)
        return grad_x, _bias_gradient(ctx, grad), None
