"""x W^T + bias for one packed weight, by whichever route the rules give."""

import warnings
from collections.abc import Callable
from functools import cached_property
from types import MethodType

import torch
from torch import Tensor

from gemcut import formats
from gemcut.backend.torch.native import NativeWeight, Shortcut, describe
from gemcut.backend.torch.selfcheck import check_matmul
from gemcut.errors import SlowPathWarning
from gemcut.formats.tiles import Layout, Packed
from gemcut.routing.devices import Device
from gemcut.routing.rules import MANY_ROWS, Problem, Route, route

Kernel = Callable[[Tensor, Tensor | None], Tensor]  # x, bias -> y

MOST_SHORTCUTS = 64

_NATIVE = {"decode": NativeWeight.decode, "dequantize+cublas": NativeWeight.dequantize_and_multiply}
_warned: set[str] = set()


def warn_once(message: str) -> None:
    if message not in _warned:
        warnings.warn(message, SlowPathWarning, stacklevel=3)
        _warned.add(message)


def route_for(layout: Layout, rows: int, dtype: torch.dtype, device: Device) -> Route:
    name = str(dtype).removeprefix("torch.")
    return route(Problem(layout.format, layout.n, layout.k, rows, name, layout.fits_float16), device)


def expanded_dtype(layout: Layout, dtype: torch.dtype) -> torch.dtype:
    """The type of the CPU path's copy, for activations of this type."""
    return torch.float32 if dtype == torch.float16 and not layout.fits_float16 else dtype


def _signature(x: Tensor, bias: Tensor | None) -> tuple:
    if bias is None:
        return x.shape, x.dtype, x.device
    return x.shape, x.dtype, x.device, bias.data_ptr(), bias.shape, bias.dtype, bias.is_contiguous()


class EagerWeight:
    """The routes in plain PyTorch. Only the CPU keeps the expanded weight."""

    def __init__(self, packed: Packed) -> None:
        self.packed = packed
        self._kept: Tensor | None = None

    def expanded(self, dtype: torch.dtype) -> Tensor:
        if not self.packed.codes.is_cpu:
            return formats.unpack(self.packed).dequantize()
        dtype, kept = expanded_dtype(self.packed.layout, dtype), self._kept
        if kept is None or kept.dtype != dtype:
            kept = self._kept = formats.unpack(self.packed).dequantize(dtype)
        return kept

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        weight = self.expanded(x.dtype)
        bias = None if bias is None else bias.to(weight.dtype)
        return torch.nn.functional.linear(x.to(weight.dtype), weight, bias).to(x.dtype)


class Matmul:
    """Holds what is worked out once for a weight. Callers have checked their arguments."""

    def __init__(self, packed: Packed) -> None:
        self.packed = packed
        self.eager = EagerWeight(packed)
        self._kernels: dict[tuple[int, torch.dtype], Kernel] = {}
        self._shortcuts: dict[tuple, Shortcut | None] = {}

    @cached_property
    def native(self) -> NativeWeight:
        return NativeWeight(self.packed)

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        layout = self.packed.layout
        rows = x.numel() // layout.k
        if rows == 0:
            return x.new_empty((*x.shape[:-1], layout.n))
        key = min(rows, MANY_ROWS), x.dtype
        kernel = self._kernels.get(key) or self._resolve(*key)
        y = kernel(x, bias)
        if getattr(self._kernels.get(key), "__func__", None) is NativeWeight.decode:
            signature = _signature(x, bias)
            if signature not in self._shortcuts:
                if len(self._shortcuts) > MOST_SHORTCUTS:
                    self._shortcuts.clear()
                self._shortcuts[signature] = self.native.shortcut(x, bias)
        return y

    def repeat(self, x: Tensor, bias: Tensor | None) -> Tensor | None:
        """The result, if a call just like this one has been checked and routed before."""
        shortcut = self._shortcuts.get(_signature(x, bias))
        return None if shortcut is None else shortcut(x)

    def transposed(self, y: Tensor) -> Tensor:
        """y W, which is how a gradient goes back."""
        weight = self.eager.expanded(y.dtype)
        return (y.to(weight.dtype) @ weight).to(y.dtype)

    def _resolve(self, rows: int, dtype: torch.dtype) -> Kernel:
        layout, place = self.packed.layout, self.packed.codes.device
        device = describe(place)
        chosen = route_for(layout, rows, dtype, device)
        if chosen.slow:
            warn_once(f"gemcut takes a slow path on {device.name}: `{chosen.kernel}` {chosen.reason}")
        kernel: Kernel = self.eager.multiply
        if chosen.kernel in _NATIVE:
            kernel = MethodType(_NATIVE[chosen.kernel], self.native)
            if not device.tested:
                if torch.cuda.is_current_stream_capturing():
                    return kernel  # the check reads results back, so it waits for a call outside a capture
                check_matmul(_NATIVE[chosen.kernel], layout.format, dtype, place)
        self._kernels[rows, dtype] = kernel
        return kernel
