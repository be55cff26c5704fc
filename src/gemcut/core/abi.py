"""kernels/gemcut.h, as ctypes sees it."""

import ctypes
from collections.abc import Callable
from ctypes import POINTER, Structure, c_char_p, c_float, c_int, c_int32, c_int64, c_void_p
from pathlib import Path
from typing import NoReturn

from gemcut.errors import CoreError

ABI = 8
PAGE_TOKENS = 16
SPAN_TOKENS = 128
PART_TAIL = 4
KERNEL_CODES = {"wgmma": 0, "w8a8": 1, "w4a8": 2}  # for hopper_tiling
FORMAT_CODES = {"int4": 0, "fp8": 1, "nvfp4": 2, "mxfp4": 3, "nf4": 4, "int8": 5}
ACTIVATION_CODES = {"silu": 0, "gelu_tanh": 1}
TYPE_CODES = {"float16": 0, "bfloat16": 1, "float32": 2}


def fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Queue(Structure):
    _fields_ = fields(c_void_p, "stream") + fields(c_int32, "device overlap")


class Weight(Structure):
    _fields_ = (
        fields(c_void_p, "codes scales row_scales")
        + fields(c_int32, "format n k strip_scale_bytes record_bytes group block_rows")
        + fields(c_int32, "scale_type zeros_offset divides fits_float16")
    )


class Schedule(Structure):
    _fields_ = fields(c_int32, "clusters split slots stages in_flight lead reserved")


class Tiling(Structure):
    _fields_ = fields(c_int32, "tokens outputs groups teams split pair stages clusters band lead")


class Lora(Structure):
    _fields_ = fields(c_void_p, "up inner") + fields(c_int32, "rank layers second third")


class Fusion(Structure):
    _fields_ = [
        *fields(c_void_p, "residual gain y_squares x_squares x_factor"),
        ("lora", Lora),
        ("epsilon", c_float),
        *fields(c_int32, "x_width gated activation"),
    ]


class Norm(Structure):
    _fields_ = fields(c_void_p, "gain factor") + fields(c_float, "epsilon")


class Matmul(Structure):
    _fields_ = [
        ("weight", Weight),
        ("fusion", Fusion),
        ("schedule", Schedule),
        ("tiling", Tiling),
        ("bias", c_void_p),
        *fields(c_int64, "m x_stride"),
        *fields(c_int32, "x_columns type bias_type device overlap invariant"),
    ]

    @property
    def address(self) -> int:
        return ctypes.addressof(self)


class Span(Structure):
    _fields_ = fields(c_int32, "first tokens cached table")


class Attention(Structure):
    _fields_ = (
        fields(c_void_p, "qkv out pages spans tables positions slots")
        + fields(c_void_p, "frequencies query_gain key_gain sinks parts counters")
        + fields(c_float, "scale soft_cap epsilon gain_offset rotary_scale key_scale value_scale sharpening")
        + fields(c_int32, "type fp8 rows span_count heads key_heads head_size")
        + fields(c_int32, "rotary_size interleaved window chunked sharpening_period sharpening_lead")
        + fields(c_int32, "gated keys_are_values normed_values borrows shares least_pages")
    )


class Sampling(Structure):
    _fields_ = [
        *fields(c_float, "penalty temperature"),
        ("top_k", c_int32),
        *fields(c_float, "top_p min_p"),
    ]


_ARGUMENTS = {
    "add_and_normalize": (Queue, c_void_p, Norm, c_void_p, Norm, c_void_p, c_void_p, *(c_int,) * 3),
    "append": (Queue, POINTER(Attention)),
    "attend": (Queue, POINTER(Attention)),
    "code_architecture": (c_int, POINTER(c_int)),
    "decode": (c_void_p,) * 4,  # plain integers are the quickest to pass
    "decode_schedule": (POINTER(Matmul), c_int, c_int, c_int, POINTER(Schedule)),
    "dequantize": (Queue, POINTER(Weight), c_int, c_int, c_int, c_void_p),
    "gate": (Queue, *(c_void_p,) * 3, *(c_int,) * 4),
    "hopper_tiling": (POINTER(Matmul), c_int, c_int, c_int, POINTER(Tiling)),
    "lora_down": (Queue, *(c_void_p,) * 4, *(c_int,) * 4),
    "lora_up": (Queue, POINTER(Lora), c_void_p, c_int, c_int, c_int),
    "prefill": (Queue, POINTER(Attention)),
    "prefill_wgmma": (Queue, POINTER(Attention)),
    "record": (c_void_p,),
    "sample": (Queue, c_void_p, c_int, *(c_void_p,) * 5, c_int, c_int),
    "quantize_rows": (Queue, c_void_p, c_int, c_int64, c_int64, c_int, c_int, c_void_p, c_void_p),
    "w4a8": (c_void_p,) * 5,
    "w8a8": (c_void_p,) * 5,
    "wgmma": (c_void_p,) * 4,
    "gather": (Queue, c_void_p, c_int64, c_int64, c_int, c_void_p, c_void_p, c_int64, c_int),
    "tiled": (c_void_p,) * 4,
    "tiled_split": (c_void_p,) * 5,
    "tiled_tiling": (POINTER(Matmul), POINTER(Tiling)),
}


class Core:
    """A loaded core. `core.decode` is `gemcut_decode`, and so on; each returns a status."""

    def __init__(self, path: Path) -> None:
        try:
            self.library = ctypes.CDLL(str(path))
            abi = self.library.gemcut_abi()
            if abi != ABI:
                raise CoreError(f"{path} has ABI {abi}, and this gemcut needs ABI {ABI}; rebuild it")
            self.library.gemcut_status_text.restype = c_char_p
            for name, arguments in _ARGUMENTS.items():
                function = getattr(self.library, f"gemcut_{name}")
                function.argtypes = arguments
                setattr(self, name, function)
        except (OSError, AttributeError) as error:
            raise CoreError(f"{path} does not load as a gemcut core ({error}); rebuild it") from error
        self.path = path
        # Of the functions that are called like `decode`, for the compiled shim.
        self.matmul_addresses = {
            name: ctypes.cast(getattr(self, name), c_void_p).value or 0
            for name, arguments in _ARGUMENTS.items()
            if arguments == _ARGUMENTS["decode"]
        }

    def __getattr__(self, name: str) -> "ctypes._NamedFuncPointer":
        raise AttributeError(f"the core has no function gemcut_{name}")

    def declared(self, name: str, arguments: tuple) -> Callable[..., int]:
        """A function of another header than gemcut.h. ctypes keeps it, so its types are set only once."""
        function = getattr(self.library, f"gemcut_{name}")
        if function.argtypes is None:
            function.argtypes = arguments
        return function

    def fail(self, status: int, doing: str) -> NoReturn:
        raise CoreError(f"{doing} failed: {self.library.gemcut_status_text(status).decode()}")

    def complete_tiling(self, call: Matmul) -> Tiling:
        """Gives a call to the tiled kernel its tiling, unless it has one."""
        if not call.tiling.tokens and (status := self.tiled_tiling(call, call.tiling)):
            self.fail(status, "the tiled kernel")
        return call.tiling

    def architecture(self, device: int) -> int:
        """What the code that this device runs was compiled for, such as 90. Launches nothing."""
        found = c_int()
        if status := self.code_architecture(device, found):
            self.fail(status, f"finding code for GPU {device} in {self.path}")
        return found.value


def driver_version() -> tuple[int, int] | None:
    """The newest CUDA that the installed driver supports."""
    version = c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return None if failed else (version.value // 1000, version.value % 1000 // 10)
