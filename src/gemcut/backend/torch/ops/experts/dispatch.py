"""Experts and routers, by whichever route the rules give."""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from gemcut.backend.routes import announce, problem_for, warn_once
from gemcut.backend.torch.dispatch import device_for
from gemcut.backend.torch.ops.experts import native, selfcheck
from gemcut.backend.torch.ops.experts.ending import Ending
from gemcut.backend.torch.ops.experts.native import NativeExperts
from gemcut.backend.torch.ops.experts.router import Router, Scored, choose_reference, score_reference
from gemcut.backend.torch.ops.experts.stack import Biases, Weights, multiply_in_turn
from gemcut.backend.torch.ops.fused import HalfNormed
from gemcut.core.experts import MOST_LOGITS_BY_TOKEN
from gemcut.formats.base import FLOATS, dtype_name
from gemcut.routing.devices import Device
from gemcut.routing.experts import Mixture, route_experts, router_has_kernel, why_in_turn
from gemcut.routing.methods import BY_TOKEN
from gemcut.routing.policy import Policy
from gemcut.routing.rules import Route

_natives: "WeakKeyDictionary[Weights, NativeExperts]" = WeakKeyDictionary()


def multiply(weights: Weights, biases: Biases, x: Tensor, ids: Tensor, routing: Tensor) -> Tensor:
    """[tokens, hidden], [tokens, top_k], [tokens, top_k], all contiguous -> [tokens, hidden]."""
    y = _multiply(weights, biases, x, ids, routing, Ending())
    assert isinstance(y, Tensor)
    return y


def mix(weights: Weights, biases: Biases, scored: Scored, ending: Ending) -> native.Result:
    """The router's choice, `multiply` and the ending, in as few launches as the route allows."""
    router, x, policy = scored.router, scored.x, weights.up.policy
    has_logits = takes_kernel(router, x.dtype, policy) and len(router.weight) <= MOST_LOGITS_BY_TOKEN
    if has_logits and is_by_token(weights, x, router.selection.top_k):
        return _kernels(weights, x).by_logits(biases, scored, ending)
    return _multiply(weights, biases, x, *choose(scored, policy), ending)


def is_by_token(weights: Weights, x: Tensor, top_k: int) -> bool:
    if not x.is_cuda or not len(x):
        return False
    return (
        route_of(weights, len(x), top_k, x.dtype, device_for(x.device, weights.up.policy)).method is BY_TOKEN
    )


def takes_shared(weights: Weights, shared: Weights, dtype: torch.dtype) -> bool:
    """Whether the by-token kernel can run that expert as one more of these."""

    def traits(mlp: Weights) -> list[object]:
        packs = (stack and stack.packed for stack in (mlp.gate, mlp.up, mlp.down))
        return [
            one and (one.layout.format, one.layout.group, one.layout.n, one.layout.k, one.order is None)
            for one in packs
        ]

    problems = _mixture(shared, dtype).projections
    return (traits(shared), shared.activation) == (traits(weights), weights.activation) and not any(
        one.needs_float16_range and one.dtype == "float16" and not one.fits_float16 for one in problems
    )


def _multiply(
    weights: Weights, biases: Biases, x: Tensor, ids: Tensor, routing: Tensor, ending: Ending
) -> native.Result:
    if x.is_cuda and len(x):
        policy = weights.up.policy
        device = device_for(x.device, policy)
        chosen = route_of(weights, len(x), ids.shape[1], x.dtype, device)
        if chosen.method:
            announce(chosen, device, policy)
            kernel = getattr(_kernels(weights, x), chosen.method.call)
            return kernel(biases, _aligned(x), ids, routing, ending, **dict(chosen.options))
        if policy.impl != "eager":
            warn_once(f"gemcut runs experts slowly on {device.name}: {chosen.reason}")
    return ending.apply(multiply_in_turn(weights, biases, x, ids, routing))


def _kernels(weights: Weights, x: Tensor) -> NativeExperts:
    if _needs_check(device_for(x.device, weights.up.policy)):
        selfcheck.check_experts(weights.up.packed.layout.format, x.dtype, x.device)
    if (kernels := _natives.get(weights)) is None:
        kernels = _natives[weights] = NativeExperts(weights)
    return kernels


def route_of(weights: Weights, tokens: int, top_k: int, dtype: torch.dtype, device: Device) -> Route:
    return route_experts(_mixture(weights, dtype), tokens, top_k, device, weights.up.policy)


def why_no_kernel(weights: Weights, dtype: torch.dtype, device: Device) -> str | None:
    """Without one `multiply` reads the routing back, so no CUDA graph can hold it."""
    return why_in_turn(_mixture(weights, dtype), device, weights.up.policy)


def score(router: Router, x: Tensor | HalfNormed, policy: Policy) -> Scored:
    """For a contiguous x."""
    values = x if isinstance(x, Tensor) else x.gained
    if not len(values) or not takes_kernel(router, values.dtype, policy):
        return score_reference(router, x)
    if _needs_check(device_for(values.device, policy)):
        selfcheck.check_router(values.dtype, values.device)
    return native.score(router, _aligned(x) if isinstance(x, Tensor) else x)


def choose(scored: Scored, policy: Policy) -> tuple[Tensor, Tensor]:
    """int64 ids and float32 weights, each [tokens, top_k]. It reads nothing back."""
    has_kernel = len(scored.x) and takes_kernel(scored.router, scored.x.dtype, policy)
    return native.choose(scored) if has_kernel else choose_reference(scored)


def takes_kernel(router: Router, dtype: torch.dtype, policy: Policy) -> bool:
    weight, (experts, hidden), selection = router.weight, router.weight.shape, router.selection
    matrices = (one for one in (weight, router.shared_gate) if one is not None)
    return (
        weight.is_cuda
        and all(one.dtype == dtype != torch.float32 and one.data_ptr() % 16 == 0 for one in matrices)
        and (router.bias is None or router.bias.dtype in FLOATS)
        and router_has_kernel(
            experts, hidden, selection.top_k, selection.groups, device_for(weight.device, policy), policy
        )
    )


def _mixture(weights: Weights, dtype: torch.dtype) -> Mixture:
    layouts = (stack.packed.layout for stack in (weights.gate, weights.up, weights.down) if stack)
    return Mixture(tuple(problem_for(layout, 1, dtype_name(dtype)) for layout in layouts), len(weights.down))


def _needs_check(device: Device) -> bool:
    """The check reads results back, so during a capture it waits for a later call."""
    return not device.tested and not torch.cuda.is_current_stream_capturing()


def _aligned(x: Tensor) -> Tensor:
    return x.clone() if x.data_ptr() % 16 else x
