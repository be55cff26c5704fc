"""kernels/vendor/vendor.h, as ctypes sees it."""

from collections.abc import Callable
from ctypes import POINTER, Structure, c_int, c_int32, c_int64, c_void_p
from functools import cache

from gemcut.core.abi import Core, Queue, Weight
from gemcut.errors import CoreError


class Nvfp4Matrix(Structure):
    _fields_ = tuple((name, c_void_p) for name in ("codes", "scales", "factors"))


class Product(Structure):
    _fields_ = (
        ("bias", c_void_p),
        ("y", c_void_p),
        ("y_stride", c_int64),
        *((name, c_int32) for name in ("m", "n", "k", "type")),
    )


_STRIPS = (POINTER(Weight), c_int, c_int)
_DENSE = (POINTER(Product), c_void_p, c_int64, c_void_p)
_NVFP4 = (POINTER(Product), POINTER(Nvfp4Matrix), POINTER(Nvfp4Matrix))

# What each function takes after its queue.
ARGUMENTS = {
    "fp8_rows": (*_STRIPS, c_int, c_void_p),
    "nvfp4_rows": (*_STRIPS, POINTER(Nvfp4Matrix)),
    "nvfp4_quantize": (c_void_p, c_int, c_int64, c_int, c_int, c_int, POINTER(Nvfp4Matrix)),
    "cutlass_dense_sm80": _DENSE,
    "cutlass_dense_sm90": _DENSE,
    "cutlass_nvfp4_sm100": _NVFP4,
    "cutlass_nvfp4_sm120": _NVFP4,
}


def compiled(core: Core, module: str) -> bool:
    """Whether the core was built with a CUTLASS source, such as "dense_sm90"."""
    return hasattr(core.library, f"gemcut_cutlass_{module}")


@cache
def _function(core: Core, name: str) -> Callable[..., int]:
    try:
        function = getattr(core.library, f"gemcut_{name}")
    except AttributeError:
        raise CoreError(
            f"{core.path} was built without the {name} kernel; rebuild it for a GPU that can run it, "
            "with the nvidia-cutlass package installed"
        ) from None
    function.argtypes = (Queue, *ARGUMENTS[name])
    return function


def launch(core: Core, name: str, queue: Queue, *arguments: object) -> None:
    if status := _function(core, name)(queue, *arguments):
        core.fail(status, f"the {name} kernel")
