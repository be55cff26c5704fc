"""The core's kernels for experts and routers, called on tensors. Callers have checked their arguments."""

import ctypes
import math

import torch
from torch import Tensor

from gemcut.backend.torch.binding import bound_core
from gemcut.backend.torch.ops import native
from gemcut.backend.torch.ops.experts.router import Router
from gemcut.backend.torch.ops.experts.stack import Activation, Biases, Weights
from gemcut.backend.torch.ops.native import TYPE_CODES, address, weight_struct
from gemcut.core import experts as abi
from gemcut.core.abi import Queue
from gemcut.formats.tiles import STRIP, ceil_div
from gemcut.routing.experts import group_rows

# The terms of x, x^3 and x^5 under the sigmoid. Exact GELU's are a fit, which errs by at most 2.5e-5.
_TANH = math.sqrt(8 / math.pi)
_POLYNOMIALS = {"gelu": (1.5950151, 0.0740120493, -7.03194562e-4), "gelu_tanh": (_TANH, 0.044715 * _TANH, 0)}


class NativeExperts:
    """It holds the buffers' addresses, and must not outlive its `Weights`."""

    def __init__(self, weights: Weights) -> None:
        self._template = abi.Experts(activation=_activation(weights.activation), experts=len(weights.down))
        for role in Biases._fields:
            if stack := getattr(weights, role):
                getattr(self._template, role).weight = weight_struct(stack.packed)
        self._inner, self._outer = weights.up.strips * STRIP, weights.down.strips * STRIP

    def by_token(self, biases: Biases, x: Tensor, ids: Tensor, routing: Tensor) -> Tensor:
        y, inner = torch.empty_like(x), x.new_empty(ids.numel(), self._inner)
        _launch("experts_by_token", self._call(biases, x, ids, routing, inner, y), x)
        return y

    def grouped(self, biases: Biases, x: Tensor, ids: Tensor, routing: Tensor) -> Tensor:
        """In as few equal runs of tokens as the scratch memory allows."""
        (tokens, top_k), y = ids.shape, torch.empty_like(x)
        most = max(1, native.SCRATCH_BYTES // (top_k * (self._inner + self._outer) * x.itemsize))
        if tokens <= most:
            self._grouped_into(biases, x, ids, routing, y)
            return y
        for run in zip(
            *(tensor.chunk(ceil_div(tokens, most)) for tensor in (x, ids, routing, y)), strict=True
        ):
            self._grouped_into(biases, *run)
        return y

    def _grouped_into(self, biases: Biases, x: Tensor, ids: Tensor, routing: Tensor, y: Tensor) -> None:
        pairs, experts = ids.numel(), self._template.experts
        rows = group_rows(pairs, experts)
        count = min(pairs, (pairs + experts * (rows - 1)) // rows)
        inner, parts = x.new_empty(pairs, self._inner), x.new_empty(pairs, self._outer)
        order = x.new_empty(pairs, dtype=torch.int32)
        groups = x.new_empty(count * ctypes.sizeof(abi.Group), dtype=torch.uint8)
        call = self._call(biases, x, ids, routing, inner, y)
        call.parts, call.sorted, call.groups = address(parts), address(order), address(groups)
        call.group_rows, call.group_count = rows, count
        for step in ("experts_sort", "experts_grouped", "experts_combine"):
            _launch(step, call, x)

    def _call(
        self, biases: Biases, x: Tensor, ids: Tensor, routing: Tensor, inner: Tensor, y: Tensor
    ) -> abi.Experts:
        call = abi.Experts.from_buffer_copy(self._template)
        for stack, bias in zip((call.gate, call.up, call.down), biases, strict=True):
            stack.bias, stack.bias_type = _typed(bias)
        (call.x, call.type), (call.routing, call.routing_type) = _typed(x), _typed(routing)
        call.ids, call.id_bytes, (call.tokens, call.top_k) = address(ids), ids.itemsize, ids.shape
        call.inner, call.y = address(inner), address(y)
        return call


def route(router: Router, x: Tensor) -> tuple[Tensor, Tensor]:
    selection, (tokens, hidden), experts = router.selection, x.shape, len(router.weight)
    logits = x.new_empty(tokens, experts, dtype=torch.float32)
    ids, routing = (x.new_empty(tokens, selection.top_k, dtype=kind) for kind in (torch.int64, torch.float32))
    call = abi.Router(
        weight=address(router.weight),
        logits=address(logits),
        ids=address(ids),
        routing=address(routing),
        scale=selection.scale,
        experts=experts,
        tokens=tokens,
        hidden=hidden,
        top_k=selection.top_k,
        groups=selection.groups,
        top_groups=selection.top_groups,
        sigmoid=selection.scores == "sigmoid",
        renormalize=selection.renormalize,
    )
    call.x, call.type = _typed(x)
    call.bias, call.bias_type = _typed(router.bias)
    call.correction, call.correction_type = _typed(router.correction)
    _launch("route", call, x)
    return ids, routing


def _activation(activation: Activation) -> abi.Activation:
    terms = _POLYNOMIALS.get(activation.function, (activation.alpha, 0, 0))
    return abi.Activation(*terms, activation.limit, activation.offset, activation.function == "relu2")


def _typed(tensor: Tensor | None) -> tuple[int | None, int]:
    return (None, 0) if tensor is None else (tensor.data_ptr(), TYPE_CODES[tensor.dtype])


def _launch(name: str, call: abi.Experts | abi.Router, beside: Tensor) -> None:
    """These kernels read no weight before the one before them has ended, so even a first call may overlap."""
    index = beside.get_device()
    abi.launch(bound_core(), name, Queue(native.current_stream(index), index, native.OVERLAP), call)
