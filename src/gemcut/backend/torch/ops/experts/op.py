"""The experts as a registered operator, which is how autograd and `torch.compile` see them."""

import json
from dataclasses import asdict
from functools import lru_cache
from typing import Any, NoReturn
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from gemcut.backend.torch import op as linear_op
from gemcut.backend.torch.ops.experts import Activation, Biases, Stack, Weights, multiply
from gemcut.backend.torch.ops.experts.backward import gradients
from gemcut.errors import ArgumentError
from gemcut.formats.tiles import Packed

ROLES = Biases._fields
_PARTS = ("codes", "scales", "row_scales")
BUFFERS = tuple(f"{role}_{part}" for role in ROLES for part in _PARTS)
BIASES = tuple(f"{role}_bias" for role in ROLES)

# The operator gets bare tensors. This finds their module's Weights, with their cached kernels.
_live: "WeakValueDictionary[tuple, Weights]" = WeakValueDictionary()


def buffers_of(weights: Weights) -> list[Tensor | None]:
    """In the order of `BUFFERS`."""
    stacks = (getattr(weights, role) for role in ROLES)
    return [stack and getattr(stack.packed, part) for stack in stacks for part in _PARTS]


def bind(weights: Weights) -> str:
    """Returns the operator's non-tensor argument. Equal blocks get equal text, and share compiled code."""
    stacks = (getattr(weights, role) for role in ROLES)
    texts = [stack and linear_op.as_text(stack.packed.layout, stack.policy) for stack in stacks]
    description = json.dumps({"stacks": texts, "activation": asdict(weights.activation)})
    _live[_key(buffers_of(weights), description)] = weights
    return description


def assemble(buffers: list[Any], description: str) -> Weights:
    """The inverse of `buffers_of` and `bind`."""
    settings, activation = _parse(description)
    gate, up, down = (
        found and Stack(Packed(found[0], *buffers[index * len(_PARTS) :][: len(_PARTS)]), found[1])
        for index, found in enumerate(settings)
    )
    return Weights(gate, up, down, activation)


@lru_cache(256)
def _parse(description: str) -> tuple[list[Any], Activation]:
    fields = json.loads(description)
    return [text and linear_op._parse(text) for text in fields["stacks"]], Activation(**fields["activation"])


def _key(buffers: list[Tensor | None], description: str) -> tuple:
    return description, *((buffer.device, buffer.data_ptr()) for buffer in buffers if buffer is not None)


def _operands(rest: tuple) -> tuple[Weights, Biases]:
    *buffers, description = rest[len(BIASES) :]
    weights = _live.get(_key(buffers, description)) or assemble(buffers, description)
    return weights, Biases(*rest[: len(BIASES)])


_OPTIONAL = ", ".join(f"Tensor? {name}" for name in (*BIASES, *BUFFERS))
_ARGUMENTS = f"Tensor x, Tensor ids, Tensor routing, {_OPTIONAL}, str description"
_library = torch.library.Library("gemcut", "FRAGMENT")
_library.define(f"experts({_ARGUMENTS}) -> Tensor")
_library.define(f"experts_backward(Tensor grad, {_ARGUMENTS}) -> Tensor[]")


def _run(x: Tensor, ids: Tensor, routing: Tensor, *rest: Any) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):  # the module has already chosen the type
        return multiply(*_operands(rest), x.contiguous(), ids.contiguous(), routing.contiguous())


def _run_backward(grad: Tensor, x: Tensor, ids: Tensor, routing: Tensor, *rest: Any) -> list[Tensor]:
    with torch.autocast(x.device.type, enabled=False):
        return gradients(*_operands(rest), x, ids, routing, grad)


def _fake(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(x.shape)


def _fake_backward(grad: Tensor, x: Tensor, ids: Tensor, routing: Tensor, *rest: Any) -> list[Tensor]:
    return [one.new_empty(one.shape) for one in (x, routing, *rest[: len(BIASES)]) if one is not None]


def _remember(ctx: Any, inputs: tuple, output: Tensor) -> None:
    *tensors, ctx.description = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, grad: Tensor) -> tuple:
    saved = ctx.saved_tensors
    grad_x, grad_routing, *rest = torch.ops.gemcut.experts_backward(grad, *saved, ctx.description)
    grad_biases = [None if bias is None else rest.pop(0) for bias in saved[3 : 3 + len(BIASES)]]
    return grad_x, None, grad_routing, *grad_biases, *[None] * (len(BUFFERS) + 1)


def _refuse_second_order(ctx: Any, grads: list[Tensor]) -> NoReturn:
    raise ArgumentError('packed experts have first derivatives only; leave them plain with skip="experts"')


_library.impl("experts", _run, "CompositeExplicitAutograd")
_library.impl("experts_backward", _run_backward, "CompositeExplicitAutograd")
torch.library.register_fake("gemcut::experts", _fake, lib=_library)
torch.library.register_fake("gemcut::experts_backward", _fake_backward, lib=_library)
torch.library.register_autograd("gemcut::experts", _backward, setup_context=_remember, lib=_library)
torch.library.register_autograd("gemcut::experts_backward", _refuse_second_order, lib=_library)
