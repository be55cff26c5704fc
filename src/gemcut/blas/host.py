"""CPU twins of the routines in `gemcut.blas`, with ids of their own. They sum in float64."""

import numpy as np
from numpy.typing import ArrayLike

from gemcut.blas.arguments import Floats, Gemm, expect_length, leading, size
from gemcut.blas.buffers import HOST_IDS, Buffers
from gemcut.blas.failures import result_form

_buffers: Buffers[Floats] = Buffers("host", HOST_IDS)


def available() -> bool:
    return True


def upload(n: int, a: ArrayLike) -> int:
    values = leading("a", a, size("n", n)).copy()
    return _buffers.add(values, values.nbytes)


def download(id: int) -> Floats:
    with _buffers.borrow(id) as values:
        return values.copy()


def free(id: int) -> None:
    _buffers.free(id)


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
    gemm = Gemm.check(ta, tb, m, n, k, alpha, a, beta, c)
    return _multiply(gemm, leading("b", b, gemm.k * gemm.n))


def sgemm_w(
    ta: int, tb: int, m: int, n: int, k: int, alpha: float, a: ArrayLike, b: int, beta: float, c: ArrayLike
) -> Floats:
    gemm = Gemm.check(ta, tb, m, n, k, alpha, a, beta, c)
    with _buffers.borrow(b) as values:
        expect_length(f"buffer {b}", values.size, gemm.k * gemm.n)
        return _multiply(gemm, values[: gemm.k * gemm.n])


def _multiply(gemm: Gemm, b: Floats) -> Floats:
    def op(values: Floats, transposed: int, rows: int, columns: int) -> np.ndarray:
        wide = values.astype(np.float64)
        return wide.reshape(columns, rows).T if transposed else wide.reshape(rows, columns)

    if not gemm.has_product:
        return gemm.without_product()
    with np.errstate(all="ignore"):  # a GPU gives its NaNs and infinities without a word too
        result = gemm.alpha * (op(gemm.a, gemm.ta, gemm.m, gemm.k) @ op(b, gemm.tb, gemm.k, gemm.n))
        if gemm.beta != 0:
            result += gemm.beta * op(gemm.c, 0, gemm.m, gemm.n)
        return result.astype(np.float32).reshape(gemm.shape)


available_result = result_form(available)
upload_result = result_form(upload)
download_result = result_form(download)
free_result = result_form(free)
sgemm_result = result_form(sgemm)
sgemm_w_result = result_form(sgemm_w)
