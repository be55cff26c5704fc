"""x W^T + bias for one packed weight, by whichever route the rules give."""

from collections.abc import Callable
from functools import cached_property
from types import MethodType

import torch
from torch import Tensor

from gemcut import formats
from gemcut.backend.routes import announce, problem_for
from gemcut.backend.torch import backward
from gemcut.backend.torch.dispatch import device_for, function
from gemcut.backend.torch.ops.native import NativeWeight, Shortcut
from gemcut.backend.torch.selfcheck import check_matmul, group_size_like
from gemcut.errors import SlowPathError
from gemcut.formats.base import dtype_name
from gemcut.formats.tiles import Layout, Packed
from gemcut.routing import methods
from gemcut.routing.devices import Device
from gemcut.routing.policy import Policy
from gemcut.routing.rules import Route, route, row_class

Kernel = Callable[[Tensor, Tensor | None], Tensor]  # x, bias -> y

MOST_SHORTCUTS = 64


def expanded_dtype(layout: Layout, dtype: torch.dtype) -> torch.dtype:
    """The type of the CPU path's copy, for activations of this type."""
    return torch.float32 if dtype == torch.float16 and not layout.fits_float16 else dtype


def _signature(x: Tensor, bias: Tensor | None) -> tuple:
    if bias is None:
        return x.shape, x.dtype, x.device
    return x.shape, x.dtype, x.device, bias.data_ptr(), bias.shape, bias.dtype, bias.is_contiguous()


def _remember(shortcuts: dict, signature: tuple, shortcut: Callable | None) -> None:
    if len(shortcuts) > MOST_SHORTCUTS:
        shortcuts.clear()
    shortcuts[signature] = shortcut


class EagerWeight:
    """The routes in plain PyTorch. Only the CPU keeps the expanded weight."""

    def __init__(self, packed: Packed) -> None:
        self.packed = packed
        self._kept: Tensor | None = None

    def expanded(self, dtype: torch.dtype) -> Tensor:
        if not self.packed.codes.is_cpu:
            self._refuse_capture()
            return formats.unpack(self.packed).dequantize()
        dtype, kept = expanded_dtype(self.packed.layout, dtype), self._kept
        if kept is None or kept.dtype != dtype:
            kept = self._kept = formats.unpack(self.packed).dequantize(dtype)
        return kept

    def _refuse_capture(self) -> None:
        kind = formats.kind_of(self.packed.layout.format)
        needs_host = not kind.unpacks_on_device or self.packed.order is not None
        if needs_host and self.packed.codes.is_cuda and torch.cuda.is_current_stream_capturing():
            raise SlowPathError(
                f"a CUDA graph cannot capture the eager path of this weight ({kind.describe(self.packed)}); "
                "use bfloat16 or float16 and the compiled kernels, or see `gemcut.explain` for why they are "
                "passed over"
            )

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        weight = self.expanded(x.dtype)
        bias = None if bias is None else bias.to(weight.dtype)
        return torch.nn.functional.linear(x.to(weight.dtype), weight, bias).to(x.dtype)


class Matmul:
    """A packed weight with its routes and launch shortcuts cached. Callers have checked their arguments."""

    def __init__(self, packed: Packed, policy: Policy) -> None:
        self.packed, self.policy = packed, policy
        self.eager = EagerWeight(packed)
        self._kernels: dict[tuple[int, torch.dtype], tuple[Kernel, Route | None]] = {}
        self._shortcuts: dict[tuple, Shortcut | None] = {}
        self._backward_shortcuts: dict[tuple, Callable[[Tensor], Tensor] | None] = {}

    @cached_property
    def native(self) -> NativeWeight:
        return NativeWeight(self.packed)

    def __call__(self, x: Tensor, bias: Tensor | None, repeats: bool = True) -> Tensor:
        """With `repeats`, it also prepares the shortcut that `repeat` takes."""
        layout = self.packed.layout
        rows = x.numel() // layout.k
        if rows == 0:
            return x.new_empty((*x.shape[:-1], layout.n))
        key = row_class(rows), x.dtype
        kernel, repeatable = self._kernels.get(key) or self._resolve(*key)
        y = kernel(x, bias)
        if repeats and repeatable and (signature := _signature(x, bias)) not in self._shortcuts:
            shortcut = self.native.shortcut(x, bias, repeatable.kernel, **dict(repeatable.options))
            _remember(self._shortcuts, signature, shortcut)
        return y

    def route(self, rows: int, dtype: torch.dtype, device: Device) -> Route:
        return route(problem_for(self.packed.layout, rows, dtype_name(dtype)), device, self.policy)

    def repeat(self, x: Tensor, bias: Tensor | None) -> Tensor | None:
        """The result, if a call just like this one has been checked and routed before."""
        shortcut = self._shortcuts.get(_signature(x, bias))
        return None if shortcut is None else shortcut(x)

    def transposed(self, y: Tensor) -> Tensor:
        """y W, which is how a gradient goes back."""
        if shortcut := self._backward_shortcuts.get(signature := (y.shape, y.dtype)):
            return shortcut(y)
        packed, shape = self.packed, (*y.shape[:-1], self.packed.layout.k)
        if y.numel() == 0:
            return y.new_empty(shape)
        if y.is_cpu:
            weight = self.eager.expanded(y.dtype)
            return (y.to(weight.dtype) @ weight).to(y.dtype)
        y = y.reshape(-1, packed.layout.n)
        if not backward.takes_kernel(packed, y, self.policy):
            return backward.in_float32(packed, y).view(shape)
        if signature not in self._backward_shortcuts:
            _remember(self._backward_shortcuts, signature, backward.shortcut(self.native, y))
        return backward.by_kernel(self.native, y).view(shape)

    def _resolve(self, rows: int, dtype: torch.dtype) -> tuple[Kernel, Route | None]:
        """The kernel, and its route if later calls may take a shortcut to it."""
        layout, place = self.packed.layout, self.packed.codes.device
        device = device_for(place, self.policy)
        chosen = self.route(rows, dtype, device)
        announce(chosen, device, self.policy)
        kernel: Kernel = self.eager.multiply
        if method := chosen.method:
            call = function(method.call, chosen.options)
            kernel = MethodType(call, self.native)
            if not device.tested and method not in methods.CUTLASS_NVFP4:  # which check themselves
                if torch.cuda.is_current_stream_capturing():
                    return kernel, None  # the check reads results back, so it waits for a later call
                check_matmul(call, layout.format, dtype, place, group_size_like(layout))
        resolved = self._kernels[rows, dtype] = kernel, chosen if method in methods.CORE_MATMULS else None
        return resolved
