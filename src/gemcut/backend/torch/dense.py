"""A plain 16-bit layer whose GEMM follows the levers."""

import json
from collections.abc import Callable
from functools import lru_cache
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from gemcut.backend.routes import announce
from gemcut.backend.torch.dispatch import device_for, function
from gemcut.backend.torch.selfcheck import check_dense
from gemcut.errors import ArgumentError
from gemcut.formats.base import FLOATS, dtype_name, expect
from gemcut.routing.devices import Device
from gemcut.routing.methods import DENSE, Problem
from gemcut.routing.policy import Policy
from gemcut.routing.rules import Route, is_levered, route


class Routed(nn.Module):
    """Mixed into a plain layer. Its parameters stay ordinary ones: they train, tie and save as before."""

    format = DENSE
    weight: Any
    bias: Any
    _policy_text: str  # as the operator and pickles hold it
    _levered: bool

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.matrix(), self.bias
        if not self._levered:
            return linear(x, weight, bias)
        if not x.is_meta and torch.is_autocast_enabled(x.device.type):
            dtype = torch.get_autocast_dtype(x.device.type)
            x, weight, bias = x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
        for name, tensor in (("input", x), ("bias", bias)):
            size = weight.shape[name == "input"]
            wanted = (size,), weight.dtype, weight.device
            if tensor is not None and (tensor.shape[-1:], tensor.dtype, tensor.device) != wanted:
                raise ArgumentError(
                    f"the layer needs its {name} as {weight.dtype} of width {size} on {weight.device}, "
                    f"not {tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"
                )
        return torch.ops.gemcut.dense(x, weight, bias, self._policy_text)

    def matrix(self) -> Tensor:
        """The weight as outputs x inputs."""
        return self.weight

    def dequantize(self) -> Tensor:
        return self.matrix().detach().to(torch.float32, copy=True)

    @property
    def policy(self) -> Policy:
        return _parse(self._policy_text)

    def set_policy(self, policy: Policy) -> None:
        self._policy_text, self._levered = json.dumps(policy.as_dict()), is_levered(DENSE, policy)

    def route(self, rows: int, dtype: torch.dtype, device: Device) -> Route:
        n, k = self.matrix().shape
        return route(Problem(DENSE, n, k, rows, dtype_name(dtype)), device, self.policy)


class DenseLinear(Routed, nn.Linear):
    @classmethod
    def from_float(cls, weight: Tensor, bias: Tensor | None, policy: Policy) -> Self:
        if not isinstance(weight, Tensor) or weight.dim() != 2 or weight.numel() == 0:
            raise ArgumentError("the weight must be a torch.Tensor of outputs x inputs")
        expect("weight", weight, tuple(weight.shape), *FLOATS)
        layer = cls(weight.shape[1], weight.shape[0], bias=False, device="meta")
        values = weight.detach().clone(memory_format=torch.contiguous_format)
        layer.weight = nn.Parameter(values, weight.requires_grad)
        if bias is not None:
            expect("bias", bias, (len(weight),), *FLOATS)
            layer.bias = nn.Parameter(bias.detach().to(weight, copy=True), bias.requires_grad)
        layer.set_policy(policy)
        return layer


def refuse_settings(group_size: int | None, symmetric: bool | None) -> None:
    if group_size is not None or symmetric is not None:
        raise ArgumentError("a dense layer has no scales; leave `group_size` and `symmetric` out")


@lru_cache(256)
def _parse(text: str) -> Policy:
    return Policy.from_dict(json.loads(text))


@lru_cache(1024)
def _resolve(text: str, n: int, k: int, dtype: torch.dtype, place: torch.device) -> tuple[Callable, bool]:
    """The kernel, and whether it needs no self-check. No rule for dense weights looks at the rows."""
    policy = _parse(text)
    device = device_for(place, policy)
    chosen = route(Problem(DENSE, n, k, 1, dtype_name(dtype)), device, policy)
    announce(chosen, device, policy)
    return (function(chosen.method.call), device.tested) if chosen.method else (linear, True)


def _run(x: Tensor, weight: Tensor, bias: Tensor | None, text: str) -> Tensor:
    n, k = weight.shape
    if x.numel() == 0:
        return x.new_empty((*x.shape[:-1], n))
    kernel, trusted = _resolve(text, n, k, x.dtype, x.device)
    if not trusted and not torch.cuda.is_current_stream_capturing():
        check_dense(kernel, x.dtype, x.device)
    return kernel(x, weight.contiguous(), None if bias is None else bias.contiguous()).contiguous()


def _fake(x: Tensor, weight: Tensor, bias: Tensor | None, text: str) -> Tensor:
    return x.new_empty((*x.shape[:-1], len(weight)))


def _remember(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])


def _backward(ctx: Any, grad: Tensor) -> tuple:
    (x, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
    rows = grad.reshape(-1, len(weight))
    return (
        grad @ weight if wanted[0] else None,
        rows.T @ x.reshape(-1, weight.shape[1]) if wanted[1] else None,
        rows.sum(0) if wanted[2] else None,
        None,
    )


_library = torch.library.Library("gemcut", "FRAGMENT")
_library.define("dense(Tensor x, Tensor weight, Tensor? bias, str policy) -> Tensor")
_library.impl("dense", _run, "CompositeExplicitAutograd")
torch.library.register_fake("gemcut::dense", _fake, lib=_library)
torch.library.register_autograd("gemcut::dense", _backward, setup_context=_remember, lib=_library)
