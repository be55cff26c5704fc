"""cuBLAS on float32 NumPy arrays. It opens CUDA on first use, and does not import torch.

Matrices are dense and row-major. op(A) is m x k, op(B) is k x n and C is m x n; `ta` or `tb` is 1 if
that matrix is stored transposed. Inputs are never changed. `host` has the same routines for the CPU.
"""

from contextlib import ExitStack

from numpy.typing import ArrayLike

from gemcut.blas import host
from gemcut.blas.arguments import Floats, Gemm, expect_length, leading, size
from gemcut.blas.device import BUFFERS, Call, libraries
from gemcut.blas.failures import BlasError, result_form

__all__ = [
    "BlasError",
    "available",
    "available_result",
    "download",
    "download_result",
    "free",
    "free_result",
    "host",
    "sgemm",
    "sgemm_result",
    "sgemm_w",
    "sgemm_w_result",
    "upload",
    "upload_result",
]


def available() -> bool:
    """Whether cuBLAS opens and the selected device works. If not, any other routine's error says why."""
    try:
        with libraries() as cuda, Call(cuda):
            return True
    except Exception:  # torch has errors of several kinds for a GPU that will not start
        return False


def upload(n: int, a: ArrayLike) -> int:
    """Copies the first `n` floats of `a` to the selected device, and returns the new buffer's id."""
    with libraries() as cuda, ExitStack() as on_failure:
        values = leading("a", a, size("n", n))
        with Call(cuda) as call:
            buffer = call.allocate(values.size)
            on_failure.callback(buffer.release)
            call.send(values, buffer.address)
        id = BUFFERS.add(buffer, values.nbytes)
        on_failure.pop_all()
        return id


def download(id: int) -> Floats:
    """A new flat array of the buffer's floats."""
    with libraries() as cuda, BUFFERS.borrow(id) as buffer, Call(cuda, buffer.device) as call:
        return call.receive(buffer.address, (buffer.count,))


def free(id: int) -> None:
    """Releases the buffer. Its id is never valid again."""
    with libraries():
        BUFFERS.free(id)


def sgemm(
    ta: int,
    tb: int,
    m: int,
    n: int,
    k: int,
    alpha: float,
    a: ArrayLike,
    b: ArrayLike,
    beta: float,
    c: ArrayLike,
) -> Floats:
    """`alpha * op(A) @ op(B) + beta * C`, as a new array: flat if `c` is flat, and m x n otherwise."""
    with libraries() as cuda:
        gemm = Gemm.check(ta, tb, m, n, k, alpha, a, beta, c)
        values = leading("b", b, gemm.k * gemm.n)
        if not gemm.has_product:
            return gemm.without_product()
        with Call(cuda) as call:
            return call.multiply(gemm, values)


def sgemm_w(
    ta: int, tb: int, m: int, n: int, k: int, alpha: float, a: ArrayLike, b: int, beta: float, c: ArrayLike
) -> Floats:
    """`sgemm` with B in the buffer whose id is `b`, so that weights travel once for any number of calls."""
    with libraries() as cuda:
        gemm = Gemm.check(ta, tb, m, n, k, alpha, a, beta, c)
        with BUFFERS.borrow(b) as buffer:
            expect_length(f"buffer {b}", buffer.count, gemm.k * gemm.n)
            if not gemm.has_product:
                return gemm.without_product()
            with Call(cuda, buffer.device) as call:
                return call.multiply(gemm, buffer)


available_result = result_form(available)
upload_result = result_form(upload)
download_result = result_form(download)
free_result = result_form(free)
sgemm_result = result_form(sgemm)
sgemm_w_result = result_form(sgemm_w)
