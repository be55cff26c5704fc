"""The selected GPU and its memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from gemcut.blas.device import BUFFERS
from gemcut.controls.pytorch import asking_torch, find_torch
from gemcut.errors import ControlError

_FRACTION_ROUNDING = 1e-6  # torch keeps the cap in whole bytes


@dataclass(frozen=True)
class Memory:
    """`gemcut.blas`'s buffers, beside PyTorch's allocator and the driver on the selected device."""

    live_buffers: int
    live_bytes: int
    peak_bytes: int
    allocated_bytes: int = 0
    reserved_bytes: int = 0
    device_free_bytes: int = 0
    device_total_bytes: int = 0


def device_count() -> int:
    torch = find_torch()
    return torch.cuda.device_count() if torch and torch.cuda.is_available() else 0


def get_device() -> int:
    """The selected index. It is 0 with no GPU too."""
    if not device_count():
        return 0
    with _asking_cuda("read the selected device") as cuda:
        return cuda.current_device()


def set_device(i: int) -> None:
    """Selects a GPU for this thread. It moves no data, so it refuses a change while a buffer lives."""
    with _asking_cuda(f"select device {i!r}") as cuda:
        if isinstance(i, bool) or not isinstance(i, Integral) or not 0 <= i < device_count():
            raise ControlError(f"there is no device {i!r}; choose from 0 to {device_count() - 1}")
        if i != get_device() and (live := BUFFERS.counters()[0]):
            raise ControlError(
                f"cannot leave device {get_device()}: free gemcut.blas's {live} buffer(s) first"
            )
        cuda.set_device(int(i))
    if get_device() != i:
        raise ControlError(f"device {i} was selected, but PyTorch reads {get_device()}")


def get_memory_fraction() -> float:
    """The cap on PyTorch's allocator, as a share of the selected device's memory."""
    if not device_count():
        return 0.0
    with _asking_cuda("read the memory fraction") as cuda:
        return cuda.get_per_process_memory_fraction()


def set_memory_fraction(f: float) -> None:
    """Caps later allocations. It frees nothing, and holds nothing back from other processes."""
    if isinstance(f, bool) or not isinstance(f, Real) or not 0 < f <= 1:
        raise ControlError(f"the memory fraction must be above 0 and at most 1, not {f!r}")
    with _asking_cuda("set the memory fraction") as cuda:
        cuda.set_per_process_memory_fraction(float(f))
    if abs((found := get_memory_fraction()) - f) > _FRACTION_ROUNDING:
        raise ControlError(f"the memory fraction was set to {f}, but PyTorch reads {found}")


def synchronize() -> None:
    """Waits until the selected device is idle, and raises any error that it has pending."""
    with _asking_cuda("synchronize") as cuda:
        cuda.synchronize()


def empty_cache() -> None:
    """Gives unused cached blocks back to the driver. Live buffers and workspaces stay."""
    with _asking_cuda("empty the cache") as cuda:
        cuda.empty_cache()


def memory() -> Memory:
    if not device_count():
        return Memory(*BUFFERS.counters())
    with _asking_cuda("read the memory counters") as cuda:
        free, total = cuda.mem_get_info()
        return Memory(*BUFFERS.counters(), cuda.memory_allocated(), cuda.memory_reserved(), free, total)


@contextmanager
def _asking_cuda(request: str) -> Iterator[Any]:
    with asking_torch(request) as torch:
        if not device_count():
            raise ControlError(f"cannot {request}: PyTorch {torch.__version__} sees no CUDA device")
        yield torch.cuda
