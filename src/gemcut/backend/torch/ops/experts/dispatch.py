"""Experts and routers, by whichever route the rules give."""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from gemcut.backend.routes import problem_for, warn_once
from gemcut.backend.torch.dispatch import device_for
from gemcut.backend.torch.ops.experts import native, selfcheck
from gemcut.backend.torch.ops.experts.native import NativeExperts
from gemcut.backend.torch.ops.experts.router import Router, route_reference
from gemcut.backend.torch.ops.experts.stack import Biases, Weights, multiply_in_turn
from gemcut.formats.base import FLOATS, dtype_name
from gemcut.routing.devices import Device
from gemcut.routing.experts import Mixture, route_experts, router_has_kernel, why_in_turn
from gemcut.routing.policy import Policy
from gemcut.routing.rules import Route

_natives: "WeakKeyDictionary[Weights, NativeExperts]" = WeakKeyDictionary()


def multiply(weights: Weights, biases: Biases, x: Tensor, ids: Tensor, routing: Tensor) -> Tensor:
    """[tokens, hidden], [tokens, top_k], [tokens, top_k], all contiguous -> [tokens, hidden]."""
    if not x.is_cuda or not len(x):
        return multiply_in_turn(weights, biases, x, ids, routing)
    policy = weights.up.policy
    device = device_for(x.device, policy)
    chosen = route_of(weights, len(x), ids.shape[1], x.dtype, device)
    if chosen.method is None:
        if policy.impl != "eager":
            warn_once(f"gemcut runs experts slowly on {device.name}: {chosen.reason}")
        return multiply_in_turn(weights, biases, x, ids, routing)
    if _needs_check(device):
        selfcheck.check_experts(weights.up.packed.layout.format, x.dtype, x.device)
    if (kernels := _natives.get(weights)) is None:
        kernels = _natives[weights] = NativeExperts(weights)
    return getattr(kernels, chosen.method.call)(biases, _aligned(x), ids, routing)


def route_of(weights: Weights, tokens: int, top_k: int, dtype: torch.dtype, device: Device) -> Route:
    return route_experts(_mixture(weights, dtype), tokens, top_k, device, weights.up.policy)


def why_no_kernel(weights: Weights, dtype: torch.dtype, device: Device) -> str | None:
    """Without one `multiply` reads the routing back, so no CUDA graph can hold it."""
    return why_in_turn(_mixture(weights, dtype), device, weights.up.policy)


def route(router: Router, x: Tensor, policy: Policy) -> tuple[Tensor, Tensor]:
    """int64 ids and float32 weights, each [tokens, top_k], for a contiguous x. It reads nothing back."""
    if not len(x) or not takes_kernel(router, x.dtype, policy):
        return route_reference(router, x)
    if _needs_check(device_for(x.device, policy)):
        selfcheck.check_router(x.dtype, x.device)
    return native.route(router, _aligned(x))


def takes_kernel(router: Router, dtype: torch.dtype, policy: Policy) -> bool:
    weight, (experts, hidden), groups = router.weight, router.weight.shape, router.selection.groups
    small = (tensor for tensor in (router.bias, router.correction) if tensor is not None)
    return (
        weight.is_cuda
        and weight.dtype == dtype != torch.float32
        and weight.data_ptr() % 16 == 0
        and all(tensor.dtype in FLOATS for tensor in small)
        and router_has_kernel(experts, hidden, groups, device_for(weight.device, policy), policy)
    )


def _mixture(weights: Weights, dtype: torch.dtype) -> Mixture:
    layouts = (stack.packed.layout for stack in (weights.gate, weights.up, weights.down) if stack)
    return Mixture(tuple(problem_for(layout, 1, dtype_name(dtype)) for layout in layouts), len(weights.down))


def _needs_check(device: Device) -> bool:
    """The check reads results back, so during a capture it waits for a later call."""
    return not device.tested and not torch.cuda.is_current_stream_capturing()


def _aligned(x: Tensor) -> Tensor:
    return x.clone() if x.data_ptr() % 16 else x
