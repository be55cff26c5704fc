"""A thread-safe registry of buffers by integer id."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from gemcut.blas.arguments import whole
from gemcut.blas.failures import FAILED, UNKNOWN_ID, BlasError

T = TypeVar("T")

# No id is given twice, and the two kinds share none, so a stale or misplaced one cannot find a buffer.
DEVICE_IDS, HOST_IDS = range(1, 1 << 31), range(1 << 31, 1 << 32)


@dataclass
class _Entry(Generic[T]):
    buffer: T
    size_bytes: int
    holders: int = 1  # the id, and each call that is reading the buffer


class Buffers(Generic[T]):
    """Safe between threads: a buffer that is freed while a call reads it lasts until that call ends."""

    def __init__(self, kind: str, ids: range, release: Callable[[T], None] = lambda buffer: None) -> None:
        self._kind, self._ids, self._release = kind, iter(ids), release
        self._entries: dict[int | None, _Entry[T]] = {}
        self._lock = threading.Lock()
        self._live_bytes = self._peak_bytes = 0

    def add(self, buffer: T, size_bytes: int) -> int:
        with self._lock:
            if (id := next(self._ids, None)) is None:
                raise BlasError(FAILED, f"this process has used every {self._kind} buffer id; restart it")
            self._entries[id] = _Entry(buffer, size_bytes)
            self._live_bytes += size_bytes
            self._peak_bytes = max(self._peak_bytes, self._live_bytes)
            return id

    @contextmanager
    def borrow(self, id: int) -> Iterator[T]:
        with self._lock:
            entry = self._find(id)
            entry.holders += 1
        try:
            yield entry.buffer
        finally:
            self._let_go(entry)

    def free(self, id: int) -> None:
        with self._lock:
            entry = self._find(id)
            del self._entries[whole(id)]
            self._live_bytes -= entry.size_bytes
        self._let_go(entry)

    def counters(self) -> tuple[int, int, int]:
        """Live buffers, their bytes, and the most bytes that were ever live at once."""
        with self._lock:
            return len(self._entries), self._live_bytes, self._peak_bytes

    def _find(self, id: Any) -> _Entry[T]:
        if (number := whole(id)) in self._entries:
            return self._entries[number]
        if number is None:
            raise BlasError(UNKNOWN_ID, f"expected a buffer id from `upload`, not {type(id).__name__}")
        raise BlasError(UNKNOWN_ID, f"no {self._kind} buffer has id {number}: it was freed or never uploaded")

    def _let_go(self, entry: _Entry[T]) -> None:
        with self._lock:
            entry.holders -= 1
            last = entry.holders == 0
        if last:
            self._release(entry.buffer)
