"""How the routines fail: by raising `BlasError`, or in their `_result` forms by returning it."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from gemcut.errors import GemcutError

UNAVAILABLE, BAD_ARGUMENT, UNKNOWN_ID, OUT_OF_MEMORY, FAILED = range(1, 6)

P = ParamSpec("P")
T = TypeVar("T")


class BlasError(GemcutError):
    """`code` is 1 (no CUDA or cuBLAS), 2 (bad argument), 3 (unknown id), 4 (out of memory) or 5 (other)."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(code, message)
        self.code, self.message = code, message

    def __str__(self) -> str:
        return f"{self.message} (code {self.code})"


def result_form(routine: Callable[P, T]) -> Callable[P, tuple[T, None] | tuple[None, BlasError]]:
    def form(*args: P.args, **kwargs: P.kwargs) -> tuple[T, None] | tuple[None, BlasError]:
        try:
            return routine(*args, **kwargs), None
        except BlasError as error:
            return None, error

    form.__name__ = form.__qualname__ = f"{routine.__name__}_result"
    form.__module__ = routine.__module__
    form.__doc__ = f"`{routine.__name__}`, giving `(value, None)` or `(None, error)`."
    vars(form)["__wrapped__"] = routine  # for its signature
    return form
