"""The work on the GPU.

PyTorch holds the runtime settings, and none can have been changed before it is imported. So once the
program has imported it, its device, stream, TF32 setting and allocator are used; it is never imported here.
"""

import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate
from typing import Any

import numpy as np

from gemcut.blas.arguments import Floats, Gemm
from gemcut.blas.buffers import DEVICE_IDS, Buffers
from gemcut.blas.failures import FAILED, OUT_OF_MEMORY, UNAVAILABLE, BlasError
from gemcut.core.cublas import PER_THREAD_STREAM, TO_DEVICE, TO_HOST, Cublas, DeviceMemoryError
from gemcut.errors import CoreError

ALIGNMENT = 256  # bytes; cuBLAS picks its kernel, and so its order of summation, by alignment
STAGING_BYTES = 8 << 20  # larger operands take much longer to copy than to allocate


@dataclass(frozen=True)
class Buffer:
    device: int
    address: int
    count: int  # floats
    release: Callable[[], None]


@dataclass
class Workspace:
    """A cuBLAS handle and a staging buffer, used by one call at a time and then pooled."""

    handle: int
    staging: int = 0  # address of STAGING_BYTES, for operands


BUFFERS: Buffers[Buffer] = Buffers("device", DEVICE_IDS, lambda buffer: buffer.release())
_idle: defaultdict[int, list[Workspace]] = defaultdict(list)  # by device


@dataclass(frozen=True)
class _Unavailable:
    reason: str


@cache
def _open() -> Cublas | _Unavailable:
    """Returns a failure and does not raise it, so that it is cached too."""
    try:
        return Cublas()
    except CoreError as error:
        return _Unavailable(
            f"cuBLAS cannot run here: {error}. gemcut.blas.host has the same routines for the CPU"
        )


@contextmanager
def libraries() -> Iterator[Cublas]:
    """Yields cuBLAS and the CUDA runtime, and turns failures within the block into `BlasError`."""
    if isinstance(cuda := _open(), _Unavailable):
        raise BlasError(UNAVAILABLE, cuda.reason)
    try:
        yield cuda
    except RuntimeError as error:  # a CoreError, or one of torch's
        exhausted = DeviceMemoryError, getattr(_cuda_torch(), "OutOfMemoryError", DeviceMemoryError)
        raise BlasError(OUT_OF_MEMORY if isinstance(error, exhausted) else FAILED, str(error)) from error


def _cuda_torch() -> Any:
    torch = sys.modules.get("torch")
    return torch if torch and torch.version.cuda else None


def _tf32_allowed() -> bool:
    if torch := sys.modules.get("torch"):
        return torch.backends.cuda.matmul.fp32_precision == "tf32"
    return os.environ.get("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE") == "1"  # what torch would start with


class Call:
    """One routine's work, on `device` or the selected one. It is all done when the `with` block ends."""

    def __init__(self, cuda: Cublas, device: int | None = None) -> None:
        self.cuda, self.torch = cuda, _cuda_torch()
        self.selected = self.torch.cuda.current_device() if self.torch else cuda.get_device()
        self.device = self.selected if device is None else device
        self.stream = (
            self.torch.cuda.current_stream(self.device).cuda_stream if self.torch else PER_THREAD_STREAM
        )
        self._afterwards = ExitStack()

    def __enter__(self) -> "Call":
        self.cuda.set_device(self.device)  # which also gives a new thread its context
        if self.device != self.selected:
            self._afterwards.callback(self.cuda.set_device, self.selected)
        return self

    def __exit__(self, *failure: object) -> None:
        with self._afterwards:
            self.cuda.synchronize(self.stream)

    def allocate(self, count: int) -> Buffer:
        if count == 0:
            return Buffer(self.device, 0, 0, lambda: None)
        if self.torch:
            address = self.torch.cuda.caching_allocator_alloc(4 * count, self.device, self.stream)
            return Buffer(
                self.device, address, count, partial(self.torch.cuda.caching_allocator_delete, address)
            )
        address = self.cuda.allocate(4 * count)
        return Buffer(self.device, address, count, partial(self.cuda.free, address))

    def send(self, values: Floats, address: int) -> None:
        if values.size:
            self.cuda.copy(address, _address(values), values.nbytes, TO_DEVICE, self.stream)

    def receive(self, address: int, shape: tuple[int, ...]) -> Floats:
        values = np.empty(shape, np.float32)
        if values.size:
            self.cuda.copy(_address(values), address, values.nbytes, TO_HOST, self.stream)
        return values

    def multiply(self, gemm: Gemm, b: Floats | Buffer) -> Floats:
        workspace = self._take_workspace()
        b_bytes = 0 if isinstance(b, Buffer) else b.nbytes
        a_at, c_at, b_at = self._scratch(workspace, gemm.a.nbytes, gemm.c.nbytes, b_bytes)
        self.send(gemm.a, a_at)
        if isinstance(b, Buffer):
            b_at = b.address
        else:
            self.send(b, b_at)
        if gemm.beta != 0:  # otherwise cuBLAS does not read C
            self.send(gemm.c, c_at)

        # cuBLAS is column-major, so it sees each matrix transposed: ask it for C' = op(B)' op(A)'.
        m, n, k = gemm.m, gemm.n, gemm.k
        first, second = (b_at, k if gemm.tb else n), (a_at, m if gemm.ta else k)
        self.cuda.prepare(workspace.handle, self.stream, _tf32_allowed())
        self.cuda.sgemm(
            workspace.handle, (gemm.tb, gemm.ta), (n, m, k), gemm.alpha, first, second, gemm.beta, (c_at, n)
        )
        return self.receive(c_at, gemm.shape)

    def _take_workspace(self) -> Workspace:
        idle = _idle[self.device]
        try:
            workspace = idle.pop()
        except IndexError:
            workspace = Workspace(self.cuda.create_handle())
        self._afterwards.callback(idle.append, workspace)
        return workspace

    def _scratch(self, workspace: Workspace, *sizes_bytes: int) -> list[int]:
        """An aligned address for each size, good until the call ends."""
        *offsets, total = accumulate((size + -size % ALIGNMENT for size in sizes_bytes), initial=0)
        if total <= STAGING_BYTES:
            start = workspace.staging = workspace.staging or self.cuda.allocate(STAGING_BYTES)
        else:
            temporary = self.allocate(total // 4)
            self._afterwards.callback(temporary.release)
            start = temporary.address
        return [start + offset for offset in offsets]


def _address(values: Floats) -> int:
    return values.__array_interface__["data"][0]
