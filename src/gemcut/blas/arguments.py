"""The checks that the device routines and their host twins share."""

from dataclasses import dataclass
from numbers import Real
from operator import index
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gemcut.blas.failures import BAD_ARGUMENT, BlasError

Floats = NDArray[np.float32]


def size(name: str, value: Any) -> int:
    if (number := whole(value)) is None or number < 0:
        raise BlasError(BAD_ARGUMENT, f"{name} must be an integer of at least 0, not {value!r}")
    return number


def whole(value: Any) -> int | None:
    try:
        return index(value)
    except TypeError:
        return None


def leading(name: str, values: ArrayLike, count: int) -> Floats:
    """The first `count` floats in row-major order, contiguous. It may be a view: never write to it."""
    array = _floats(name, values)
    expect_length(name, array.size, count)
    return np.ascontiguousarray(array.reshape(-1)[:count])


def expect_length(name: str, length: int, count: int) -> None:
    if length < count:
        raise BlasError(BAD_ARGUMENT, f"{name} holds {length} floats, and the sizes given need {count}")


@dataclass(frozen=True)
class Gemm:
    """A checked call, all but B. `a` and `c` are flat, and exactly as long as the sizes say."""

    ta: int
    tb: int
    m: int
    n: int
    k: int
    alpha: float
    beta: float
    a: Floats
    c: Floats
    shape: tuple[int, ...]  # of the result: flat if C came flat

    @classmethod
    def check(
        cls, ta: int, tb: int, m: int, n: int, k: int, alpha: float, a: ArrayLike, beta: float, c: ArrayLike
    ) -> Self:
        flags = _flag("ta", ta), _flag("tb", tb)
        m, n, k = size("m", m), size("n", n), size("k", k)
        scalars = _scalar("alpha", alpha), _scalar("beta", beta)
        c = _floats("c", c)
        shape = (m * n,) if c.ndim < 2 else (m, n)
        return cls(*flags, m, n, k, *scalars, leading("a", a, m * k), leading("c", c, m * n), shape)

    @property
    def has_product(self) -> bool:
        """As in every BLAS, an alpha of zero leaves A and B unread."""
        return 0 not in (self.m, self.n, self.k, self.alpha)

    def without_product(self) -> Floats:
        if self.beta == 0:
            return np.zeros(self.shape, np.float32)
        with np.errstate(all="ignore"):
            return (np.float32(self.beta) * self.c).reshape(self.shape)


def _flag(name: str, value: Any) -> int:
    number = int(value) if isinstance(value, np.bool_) else whole(value)
    if number not in (0, 1):
        raise BlasError(BAD_ARGUMENT, f"{name} must be 0 (as stored) or 1 (transposed), not {value!r}")
    return number


def _scalar(name: str, value: Any) -> float:
    """Rounded here, so that a value too small for float32 is zero everywhere."""
    if not isinstance(value, Real):
        raise BlasError(BAD_ARGUMENT, f"{name} must be a real number, not {value!r}")
    try:
        with np.errstate(over="raise", under="ignore"):
            return float(np.float32(float(value)))
    except ArithmeticError:
        raise BlasError(BAD_ARGUMENT, f"{name} is too large for float32") from None


def _floats(name: str, values: ArrayLike) -> Floats:
    """Python's numbers have no width and are rounded. An array has one, and is never cast unasked."""
    try:
        array = np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise BlasError(BAD_ARGUMENT, f"{name} is not an array in host memory: {error}") from None
    if array.dtype == np.float32:
        return array
    if isinstance(values, list | tuple) and array.dtype.kind in "iuf":
        return array.astype(np.float32)
    if not hasattr(values, "dtype"):
        raise BlasError(BAD_ARGUMENT, f"{name} must be an array of float32, not this {type(values).__name__}")
    raise BlasError(BAD_ARGUMENT, f"{name} is {array.dtype}; convert it with .astype(numpy.float32)")
