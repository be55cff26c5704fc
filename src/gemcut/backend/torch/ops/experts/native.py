"""The core's kernels for experts and routers, called on tensors. Callers have checked their arguments."""

import ctypes
import math
from collections.abc import Callable

import torch
from torch import Tensor

from gemcut.backend.torch.ops import native
from gemcut.backend.torch.ops.experts.ending import Ending
from gemcut.backend.torch.ops.experts.router import Router, Scored
from gemcut.backend.torch.ops.experts.stack import Activation, Biases, Weights
from gemcut.backend.torch.ops.fused import HalfNormed, new_squares
from gemcut.backend.torch.ops.native import TYPE_CODES, Fp8Rows, address, launch, weight_struct
from gemcut.core import experts as abi
from gemcut.formats.tiles import STRIP, ceil_div
from gemcut.routing.experts import hopper_group_rows, portable_group_rows

# The terms of x, x^3 and x^5 under the sigmoid. Exact GELU's are a fit, which errs by at most 2.5e-5.
_TANH = math.sqrt(8 / math.pi)
_POLYNOMIALS = {"gelu": (1.5950151, 0.0740120493, -7.03194562e-4), "gelu_tanh": (_TANH, 0.044715 * _TANH, 0)}

_NO_ENDING = Ending()

Result = Tensor | HalfNormed  # the second, if the ending has a norm
MakeParts = Callable[[abi.Experts, Tensor, Tensor], None]  # from a sorted call, its x and its `inner`


class _Rows:
    """The tensors of a call that have a row for each token."""

    def __init__(
        self, x: Tensor, ending: Ending, ids: Tensor | None = None, routing: Tensor | None = None
    ) -> None:
        self._norm, self.x, self._y = ending.norm, x, torch.empty_like(x)
        self._squares = new_squares(x) if ending.norm else None
        self._own = {"x": x, "y": self._y, "ids": ids, "routing": routing}
        self._ending = {
            "shared": ending.shared if isinstance(ending.shared, Tensor) else None,
            "shared_routing": ending.shared_routing,
            "residual": ending.residual,
            "y_squares": self._squares,
        }

    def point(self, call: abi.Experts, first: int, end: int) -> None:
        """At a run of tokens."""
        for struct, tensors in ((call, self._own), (call.ending, self._ending)):
            for name, tensor in tensors.items():
                if tensor is not None:
                    setattr(struct, name, tensor.data_ptr() + first * tensor.stride(0) * tensor.itemsize)
        call.tokens, call.type = end - first, TYPE_CODES[self.x.dtype]
        call.ending.gain = address(self._norm.gain) if self._norm else None

    def result(self) -> Result:
        return (
            self._y
            if self._squares is None or self._norm is None
            else HalfNormed(self._y, self._squares, self._norm)
        )


class NativeExperts:
    """It holds the buffers' addresses, and must not outlive its `Weights`.

    No expert is read before the previous kernel has ended, so even a first call may overlap it.
    """

    def __init__(self, weights: Weights) -> None:
        self._template = abi.Experts(
            routed=_mlp(weights), activation=_activation(weights.activation), experts=len(weights.down)
        )
        self._inner, self._outer = weights.up.strips * STRIP, weights.down.strips * STRIP

    def by_token(
        self, biases: Biases, x: Tensor, ids: Tensor, routing: Tensor, ending: Ending = _NO_ENDING
    ) -> Result:
        return self._by_token(self._call(biases, ids, routing), _Rows(x, ending, ids, routing), ending)

    def by_logits(self, biases: Biases, scored: Scored, ending: Ending = _NO_ENDING) -> Result:
        """`by_token`, which makes the router's choice too."""
        call = self._call(biases)
        call.selection, call.top_k = _selection(scored), scored.router.selection.top_k
        return self._by_token(call, _Rows(scored.x, ending), ending)

    def grouped(
        self, biases: Biases, x: Tensor, ids: Tensor, routing: Tensor, ending: Ending = _NO_ENDING
    ) -> Result:
        def multiply(call: abi.Experts, x: Tensor, inner: Tensor) -> None:
            launch("experts_grouped", x, call)

        group_rows = portable_group_rows(ids.numel(), self._template.experts)
        return self._in_groups(
            self._call(biases, ids, routing), _Rows(x, ending, ids, routing), group_rows, multiply
        )

    def grouped_wgmma(
        self,
        biases: Biases,
        x: Tensor,
        ids: Tensor,
        routing: Tensor,
        ending: Ending = _NO_ENDING,
        exact: bool = False,
    ) -> Result:
        """With `exact`, no scale is rounded into its weights."""

        def multiply(call: abi.Experts, x: Tensor, inner: Tensor) -> None:
            launch("experts_wgmma", x, call)

        group_rows = hopper_group_rows(len(x), exact=exact)
        return self._in_groups(
            self._call(biases, ids, routing), _Rows(x, ending, ids, routing), group_rows, multiply
        )

    def grouped_w8a8(
        self, biases: Biases, x: Tensor, ids: Tensor, routing: Tensor, ending: Ending = _NO_ENDING
    ) -> Result:
        rows = _Rows(x, ending, ids, routing)
        return self._in_fp8("experts_w8a8", self._call(biases, ids, routing), rows, row_scale=False)

    def grouped_w4a8(
        self, biases: Biases, x: Tensor, ids: Tensor, routing: Tensor, ending: Ending = _NO_ENDING
    ) -> Result:
        rows = _Rows(x, ending, ids, routing)
        return self._in_fp8("experts_w4a8", self._call(biases, ids, routing), rows, row_scale=True)

    def _in_fp8(self, kernel: str, call: abi.Experts, rows: _Rows, row_scale: bool) -> Result:
        """Each projection's input is quantised to FP8 first."""

        def multiply(call: abi.Experts, x: Tensor, inner: Tensor) -> None:
            for values in (x, inner):
                count, columns = values.shape
                out = Fp8Rows.empty(values, columns)
                source = values, call.type, count, columns, columns
                launch("quantize_rows", x, *source, row_scale, out.codes, out.scales)
                quantized = abi.Quantized(address(out.codes), address(out.scales), values is inner)
                launch(kernel, x, call, quantized)

        return self._in_groups(call, rows, hopper_group_rows(len(rows.x), fp8=True), multiply)

    def _by_token(self, call: abi.Experts, rows: _Rows, ending: Ending) -> Result:
        choices = call.top_k
        if isinstance(ending.shared, Weights):
            call.shared, choices = _mlp(ending.shared), choices + 1
        inner = rows.x.new_empty(len(rows.x) * choices, self._inner)
        call.inner = address(inner)
        rows.point(call, 0, len(rows.x))
        launch("experts_by_token", inner, call)
        return rows.result()

    def _in_groups(self, call: abi.Experts, rows: _Rows, group_rows: int, multiply: MakeParts) -> Result:
        """In as few equal runs of tokens as the scratch memory allows."""
        x = rows.x
        most = max(1, native.SCRATCH_BYTES // (call.top_k * (self._inner + self._outer) * x.itemsize))
        step = ceil_div(len(x), ceil_div(len(x), most))
        for first in range(0, len(x), step):
            rows.point(call, first, min(first + step, len(x)))
            self._run_groups(call, x[first : first + step], group_rows, multiply)
        return rows.result()

    def _run_groups(self, call: abi.Experts, x: Tensor, group_rows: int, multiply: MakeParts) -> None:
        pairs = call.tokens * call.top_k
        count = min(pairs, (pairs + call.experts * (group_rows - 1)) // group_rows)
        inner, parts = x.new_empty(pairs, self._inner), x.new_empty(pairs, self._outer)
        call.inner, call.parts, call.group_rows, call.group_count = (
            address(inner),
            address(parts),
            group_rows,
            count,
        )
        sizes = {
            "groups": count * ctypes.sizeof(abi.Group) // 4,
            "counters": abi.COUNTERS + count,
            "sorted": pairs,
            "places": pairs,
        }
        words = x.new_empty(sum(sizes.values()), dtype=torch.int32)
        at = words.data_ptr()
        for name, size in sizes.items():
            setattr(call, name, at)
            at += size * words.itemsize
        launch("experts_sort", x, call)
        multiply(call, x, inner)
        launch("experts_combine", x, call)

    def _call(self, biases: Biases, ids: Tensor | None = None, routing: Tensor | None = None) -> abi.Experts:
        call = abi.Experts.from_buffer_copy(self._template)
        for stack, bias in zip((call.routed.gate, call.routed.up, call.routed.down), biases, strict=True):
            stack.bias, stack.bias_type = _typed(bias)
        if ids is not None and routing is not None:
            call.id_bytes, call.top_k, call.routing_type = (
                ids.itemsize,
                ids.shape[1],
                TYPE_CODES[routing.dtype],
            )
        return call


def score(router: Router, x: Tensor | HalfNormed) -> Scored:
    values = normed = x if isinstance(x, Tensor) else x.gained
    (tokens, hidden), experts = values.shape, len(router.weight)
    logits = values.new_empty(tokens, experts, dtype=torch.float32)
    shared_routing = None if router.shared_gate is None else logits.new_empty(tokens)
    call = abi.Router(
        weight=address(router.weight),
        logits=address(logits),
        shared_gate=address(router.shared_gate),
        shared_routing=address(shared_routing),
        experts=experts,
        tokens=tokens,
        hidden=hidden,
    )
    (call.x, call.type), (call.bias, call.bias_type) = _typed(values), _typed(router.bias)
    if isinstance(x, HalfNormed):
        normed = torch.empty_like(values)
        call.x_squares, call.x_factor, call.normed = (
            address(x.squares),
            address(x.norm.factor),
            address(normed),
        )
        call.epsilon = x.norm.epsilon
    launch("router_logits", values, call)
    return Scored(router, normed, logits, shared_routing)


def choose(scored: Scored) -> tuple[Tensor, Tensor]:
    (tokens, experts), top_k = scored.logits.shape, scored.router.selection.top_k
    ids, routing = (scored.x.new_empty(tokens, top_k, dtype=kind) for kind in (torch.int64, torch.float32))
    launch(
        "router_choose",
        ids,
        abi.Choice(_selection(scored), address(ids), address(routing), experts, tokens, top_k),
    )
    return ids, routing


def _selection(scored: Scored) -> abi.Selection:
    router, selection = scored.router, scored.router.selection
    return abi.Selection(
        logits=address(scored.logits),
        correction=address(router.correction),
        scales=address(router.scales),
        scale=selection.scale,
        groups=selection.groups,
        top_groups=selection.top_groups,
        sigmoid=selection.scores == "sigmoid",
        renormalize=selection.renormalize,
    )


def _mlp(weights: Weights) -> abi.Mlp:
    stacks = (getattr(weights, role) for role in Biases._fields)
    return abi.Mlp(*(abi.Stack(weight_struct(stack.packed)) if stack else abi.Stack() for stack in stacks))


def _activation(activation: Activation) -> abi.Activation:
    terms = _POLYNOMIALS.get(activation.function, (activation.alpha, 0, 0))
    return abi.Activation(*terms, activation.limit, activation.offset, activation.function == "relu2")


def _typed(tensor: Tensor | None) -> tuple[int | None, int]:
    return (None, 0) if tensor is None else (tensor.data_ptr(), TYPE_CODES[tensor.dtype])
