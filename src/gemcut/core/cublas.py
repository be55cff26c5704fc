"""The few calls of the CUDA runtime and of cuBLAS that `gemcut.blas` needs, as ctypes sees them."""

from ctypes import CDLL, POINTER, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p

from gemcut.core.nvidia import open_library
from gemcut.errors import CoreError

PER_THREAD_STREAM = 2  # cudaStreamPerThread
TO_DEVICE, TO_HOST = 1, 2  # cudaMemcpyKind

_RUNTIME_OUT_OF_MEMORY, _CUBLAS_OUT_OF_MEMORY = 2, 3
_DEFAULT_MATH, _TF32_MATH = 0, 3

_MATRIX = (c_void_p, c_int64)  # and its leading dimension
_SCALAR = POINTER(c_float)
_RUNTIME = {
    "cudaFree": (c_void_p,),
    "cudaGetDevice": (POINTER(c_int),),
    "cudaGetDeviceCount": (POINTER(c_int),),
    "cudaMalloc": (POINTER(c_void_p), c_size_t),
    "cudaMemcpyAsync": (c_void_p, c_void_p, c_size_t, c_int, c_void_p),
    "cudaSetDevice": (c_int,),
    "cudaStreamSynchronize": (c_void_p,),
}
_CUBLAS = {
    "cublasCreate_v2": (POINTER(c_void_p),),
    "cublasSetMathMode": (c_void_p, c_int),
    "cublasSetStream_v2": (c_void_p, c_void_p),
    "cublasSgemm_v2_64": (c_void_p, c_int, c_int, *[c_int64] * 3, _SCALAR, *_MATRIX * 2, _SCALAR, *_MATRIX),
}

Matrix = tuple[int, int]  # address, leading dimension


class DeviceMemoryError(CoreError):
    """The device has too little memory left."""


class Cublas:
    """Both libraries, opened. Addresses, streams and handles are integers. Failures raise `CoreError`."""

    def __init__(self) -> None:
        self._runtime = _declare(open_library("cudart"), _RUNTIME, "cudaGetErrorString")
        # Before cuBLAS, whose half a gigabyte is of no use without a device.
        count = c_int()
        self._call_runtime("cudaGetDeviceCount", count)
        if count.value == 0:
            raise CoreError("no CUDA device is visible")
        self._cublas = _declare(open_library("cublas"), _CUBLAS, "cublasGetStatusString")

    def get_device(self) -> int:
        device = c_int()
        self._call_runtime("cudaGetDevice", device)
        return device.value

    def set_device(self, device: int) -> None:
        self._call_runtime("cudaSetDevice", device)

    def allocate(self, size_bytes: int) -> int:
        address = c_void_p()
        self._call_runtime("cudaMalloc", address, size_bytes)
        return address.value or 0

    def free(self, address: int) -> None:
        self._call_runtime("cudaFree", address)

    def copy(self, target: int, source: int, size_bytes: int, direction: int, stream: int) -> None:
        self._call_runtime("cudaMemcpyAsync", target, source, size_bytes, direction, stream)

    def synchronize(self, stream: int) -> None:
        self._call_runtime("cudaStreamSynchronize", stream)

    def create_handle(self) -> int:
        handle = c_void_p()
        self._call_cublas("cublasCreate_v2", handle)
        return handle.value or 0

    def prepare(self, handle: int, stream: int, tf32: bool) -> None:
        self._call_cublas("cublasSetStream_v2", handle, stream)
        self._call_cublas("cublasSetMathMode", handle, _TF32_MATH if tf32 else _DEFAULT_MATH)

    def sgemm(
        self,
        handle: int,
        transposes: tuple[int, int],
        sizes: tuple[int, int, int],
        alpha: float,
        a: Matrix,
        b: Matrix,
        beta: float,
        c: Matrix,
    ) -> None:
        """Calls cuBLAS's SGEMM directly, so the matrices are column-major."""
        self._call_cublas(
            "cublasSgemm_v2_64", handle, *transposes, *sizes, c_float(alpha), *a, *b, c_float(beta), *c
        )

    def _call_runtime(self, name: str, *arguments: object) -> None:
        if status := getattr(self._runtime, name)(*arguments):
            self._fail(name, self._runtime.cudaGetErrorString(status), status == _RUNTIME_OUT_OF_MEMORY)

    def _call_cublas(self, name: str, *arguments: object) -> None:
        if status := getattr(self._cublas, name)(*arguments):
            self._fail(name, self._cublas.cublasGetStatusString(status), status == _CUBLAS_OUT_OF_MEMORY)

    def _fail(self, name: str, text: bytes, out_of_memory: bool) -> None:
        # torch shares this runtime, and would blame the error on its own next kernel.
        self._runtime.cudaGetLastError()
        raise (DeviceMemoryError if out_of_memory else CoreError)(f"{name} failed: {text.decode()}")


def _declare(library: CDLL, functions: dict, status_text: str) -> CDLL:
    try:
        getattr(library, status_text).restype = c_char_p
        for name, arguments in functions.items():
            getattr(library, name).argtypes = arguments
    except AttributeError as error:
        raise CoreError(f"{error}; reinstall that library") from error
    return library
