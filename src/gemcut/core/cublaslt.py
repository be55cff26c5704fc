"""cuBLASLt, opened at run time: y[m, n] = x[m, k] W[n, k]^T + bias, on row-major device memory.

cuBLASLt is column-major, so it is asked for y^T = W x^T: its A is the weight, transposed, and its B is x.
"""

import threading
import weakref
from contextlib import ExitStack
from ctypes import (
    CDLL,
    Structure,
    _SimpleCData,
    byref,
    c_char_p,
    c_float,
    c_int,
    c_int32,
    c_int64,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
    sizeof,
)
from enum import IntEnum
from functools import cache, lru_cache
from typing import NamedTuple

from gemcut.core.nvidia import open_library
from gemcut.errors import CoreError

VECTOR_SCALES_VERSION = 120900  # the first with any `Scaling` but NONE, and then only on Hopper
ALIGNMENT = 16  # bytes, of every address that a plan is given
WORKSPACE_BYTES = 32 << 20  # the most that a plan may ask for; NVIDIA's advice for Hopper
MOST_PLANS = 512  # kept for each thread

# From library_types.h, cublas_api.h and cublasLt.h.
_TYPES = {"float32": 0, "float16": 2, "bfloat16": 14, "float8_e4m3fn": 28}
_COMPUTE_32F = 68
_OP_T = 1
_EPILOGUE_BIAS = 4
_REDUCE_IN_COMPUTE_TYPE = 2
_NOT_SUPPORTED = 15


class _Attribute(IntEnum):
    TRANSA = 3
    EPILOGUE = 7
    BIAS_POINTER = 8
    A_SCALE_POINTER = 17
    B_SCALE_POINTER = 18
    A_SCALE_MODE = 31
    B_SCALE_MODE = 32


class _Preference(IntEnum):
    MAX_WORKSPACE_BYTES = 1
    REDUCTION_SCHEME_MASK = 3
    MIN_ALIGNMENT_A_BYTES = 5
    MIN_ALIGNMENT_B_BYTES = 6
    MIN_ALIGNMENT_C_BYTES = 7
    MIN_ALIGNMENT_D_BYTES = 8


class Scaling(IntEnum):
    """Which of an FP8 operand's values share a float32 scale."""

    NONE = 0
    ROW = 3  # [rows]; both operands or neither
    ROW_BY_128 = 4  # [k / 128, rows]
    BLOCK_128 = 5  # [rows / 128, k / 128 rounded up to 4]; not both operands


class Problem(NamedTuple):
    """All but the addresses. x and the weight are contiguous, and the bias has y's type."""

    device: int
    m: int
    n: int
    k: int
    y_stride: int
    operand_type: str
    y_type: str
    biased: bool
    x_scaling: Scaling = Scaling.NONE
    weight_scaling: Scaling = Scaling.NONE


class _Choice(Structure):
    """cublasLtMatmulHeuristicResult_t. It starts with the algorithm, so it can stand for one."""

    _fields_ = (
        ("algorithm", c_uint64 * 8),
        ("workspace_bytes", c_size_t),
        ("state", c_int),
        ("waves", c_float),
        ("reserved", c_int * 4),
    )


_SETTER = (c_void_p, c_int, c_void_p, c_size_t)
_ARGUMENTS = {
    "Matmul": (*(c_void_p,) * 14, c_size_t, c_void_p),
    "MatmulAlgoGetHeuristic": (*(c_void_p,) * 7, c_int, c_void_p, c_void_p),
    "MatmulDescSetAttribute": _SETTER,
    "MatmulPreferenceSetAttribute": _SETTER,
    "MatrixLayoutCreate": (c_void_p, c_int, c_uint64, c_uint64, c_int64),
}
_ONE, _ZERO = byref(c_float(1)), byref(c_float(0))


@cache
def _library() -> CDLL:
    library = open_library("cublasLt")
    for name, arguments in _ARGUMENTS.items():
        getattr(library, f"cublasLt{name}").argtypes = arguments
    library.cublasLtGetVersion.restype = c_size_t
    library.cublasLtGetStatusString.restype = c_char_p
    return library


def version() -> int:
    """Such as 120900 for 12.9. Needs no GPU; raises `CoreError` if the library does not open."""
    return _library().cublasLtGetVersion()


def _check(status: int, doing: object) -> None:
    if status:
        raise CoreError(
            f"cuBLASLt {version()} failed on {doing}: {_library().cublasLtGetStatusString(status).decode()}. "
            "Without GEMCUT_CUBLAS_GEMM and GEMCUT_CUBLAS_FP8 no layer uses it"
        )


def _create(kind: str, owner: ExitStack, *arguments: int) -> c_void_p:
    made, library = c_void_p(), _library()
    _check(getattr(library, f"cublasLt{kind}Create")(byref(made), *arguments), f"cublasLt{kind}Create")
    owner.callback(getattr(library, f"cublasLt{kind}Destroy"), made)
    return made


@cache
def _handle(device: int) -> c_void_p:
    """Threads may share it, and it holds no workspace. It lasts as long as the process."""
    handle = c_void_p()
    _check(_library().cublasLtCreate(byref(handle)), f"starting on GPU {device}")
    return handle


@cache
def _runtime() -> CDLL:
    return open_library("cudart")


def _bind_context(device: int) -> None:
    """A new thread has no context, even once torch has allocated in it, and cuBLASLt then fails to launch."""
    if status := _runtime().cudaSetDevice(device):
        raise CoreError(f"this thread cannot use GPU {device} (CUDA error {status}); restart the process")


class Plan:
    """A problem's descriptors and algorithm. Make and run it in one thread, with its device current."""

    def __init__(self, problem: Problem) -> None:
        _bind_context(problem.device)
        self.problem = problem
        self._library = _library()
        self._handle = _handle(problem.device)
        self._choice: _Choice | None = None
        owner = ExitStack()
        weakref.finalize(self, owner.close).atexit = False

        operands = _TYPES[problem.operand_type]
        self._weight = _create("MatrixLayout", owner, operands, problem.k, problem.n, problem.k)
        self._x = _create("MatrixLayout", owner, operands, problem.k, problem.m, problem.k)
        self._y = _create(
            "MatrixLayout", owner, _TYPES[problem.y_type], problem.n, problem.m, problem.y_stride
        )
        self._operation = _create("MatmulDesc", owner, _COMPUTE_32F, _TYPES["float32"])
        self._set(_Attribute.TRANSA, c_int32(_OP_T))
        if problem.biased:
            self._set(_Attribute.EPILOGUE, c_uint32(_EPILOGUE_BIAS))
        if problem.weight_scaling:
            self._set(_Attribute.A_SCALE_MODE, c_int32(problem.weight_scaling))
            self._set(_Attribute.B_SCALE_MODE, c_int32(problem.x_scaling))

    def prepare(self, bias: int | None, x_scales: int | None, weight_scales: int | None) -> int:
        """Sets the next run's bias and scale addresses, and returns the bytes of workspace that it needs."""
        if self.problem.biased:
            self._set(_Attribute.BIAS_POINTER, c_void_p(bias))
        if self.problem.weight_scaling:
            self._set(_Attribute.A_SCALE_POINTER, c_void_p(weight_scales))
            self._set(_Attribute.B_SCALE_POINTER, c_void_p(x_scales))
        if self._choice is None:
            self._choice = self._choose()
        return self._choice.workspace_bytes

    def run(self, x: int, weight: int, y: int, workspace: int | None, stream: int) -> None:
        choice = self._choice
        assert choice is not None
        operands = _ONE, weight, self._weight, x, self._x, _ZERO, y, self._y, y, self._y
        status = self._library.cublasLtMatmul(
            self._handle, self._operation, *operands, byref(choice), workspace, choice.workspace_bytes, stream
        )
        _check(status, self.problem)

    def _set(self, attribute: _Attribute, value: _SimpleCData) -> None:
        setter = self._library.cublasLtMatmulDescSetAttribute
        _check(setter(self._operation, attribute, byref(value), sizeof(value)), attribute)

    def _choose(self) -> _Choice:
        wishes: dict[_Preference, _SimpleCData] = {
            _Preference.MAX_WORKSPACE_BYTES: c_uint64(WORKSPACE_BYTES),
            # The other split-K reductions round the partial sums to 16 bits.
            _Preference.REDUCTION_SCHEME_MASK: c_uint32(_REDUCE_IN_COMPUTE_TYPE),
            **{_Preference[f"MIN_ALIGNMENT_{matrix}_BYTES"]: c_uint32(ALIGNMENT) for matrix in "ABCD"},
        }
        choice, found, library = _Choice(), c_int(), self._library
        with ExitStack() as owner:
            preference = _create("MatmulPreference", owner)
            for wish, value in wishes.items():
                status = library.cublasLtMatmulPreferenceSetAttribute(
                    preference, wish, byref(value), sizeof(value)
                )
                _check(status, wish)
            layouts = self._weight, self._x, self._y, self._y
            status = library.cublasLtMatmulAlgoGetHeuristic(
                self._handle, self._operation, *layouts, preference, 1, byref(choice), byref(found)
            )
        _check(status or (0 if found.value else _NOT_SUPPORTED), self.problem)
        return choice


class _Plans(threading.local):
    """A descriptor holds one call's addresses, so each thread has its own."""

    def __init__(self) -> None:
        self.get = lru_cache(MOST_PLANS)(Plan)


plans = _Plans()
