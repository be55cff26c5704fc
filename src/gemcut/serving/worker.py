"""The thread that runs the engine's steps, and wakes the handlers whose answers have grown."""

import asyncio
import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from gemcut.engine.request import Completion
from gemcut.models.batching.engine import Engine

# The event loop shares the GIL with the thread that feeds the GPU, and takes about 0.1 ms to send a chunk. So
# with many streams each is sent less often, several tokens at a time. First and last tokens never wait.
SECONDS_PER_STREAM = 0.00075
LONGEST_WAIT = 0.1
log = logging.getLogger("uvicorn.error")


class Worker:
    def __init__(self, engine: Engine) -> None:
        self.engine, self.is_healthy = engine, True
        self._watched: dict[int, tuple[Completion, asyncio.Event]] = {}  # by the answer's id
        self._has_work, self._is_stopping = threading.Event(), False

    @contextmanager
    def running(self) -> Iterator[None]:
        """Runs the engine's thread during the block. Enter it from within the event loop."""
        self._loop = asyncio.get_running_loop()
        thread = threading.Thread(target=self._run, name="gemcut-engine", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._is_stopping = True
            self._has_work.set()
            thread.join()

    @contextmanager
    def watching(self, answers: list[Completion], changed: asyncio.Event) -> Iterator[None]:
        """Runs the answers, and sets the event when they grow. Those unfinished at the end are cancelled."""
        self._watched.update({id(answer): (answer, changed) for answer in answers})
        self._has_work.set()
        try:
            yield
        finally:
            for answer in answers:
                del self._watched[id(answer)]
            self.cancel(answers)

    def cancel(self, answers: list[Completion]) -> None:
        for answer in answers:
            self.engine.cancel(answer)
        self._has_work.set()

    def _run(self) -> None:
        while self._has_work.wait() and not self._is_stopping:
            self._has_work.clear()
            try:
                self._run_until_idle()
            except Exception:
                log.exception("a step failed, and the requests under way fail with it")
                self._recover()

    def _run_until_idle(self) -> None:
        grown: set[int] = set()
        sent = 0.0
        while not self._is_stopping:
            urgent: set[int] = set()
            for answer in self.engine.step():
                (urgent if answer.finish_reason or len(answer.tokens) == 1 else grown).add(id(answer))
                self.is_healthy |= answer.finish_reason in ("stop", "length")
            if (now := time.monotonic()) - sent >= min(len(grown) * SECONDS_PER_STREAM, LONGEST_WAIT):
                urgent, grown, sent = urgent | grown, set(), now
            if urgent:
                self._loop.call_soon_threadsafe(self._wake, urgent)
            if not ((stats := self.engine.stats()).running or stats.waiting):
                return

    def _recover(self) -> None:
        """Cancels all requests after a failed step, since any may be the cause, and tests the device."""
        watched = self._watched.copy()
        try:
            self.cancel([answer for answer, _ in watched.values()])
            self.engine.generate([[0]], max_new_tokens=1, progress=False)
        except Exception:
            log.exception("the engine fails even on one token")
            self.is_healthy = False
        # The trial's steps may also have finished answers that came meanwhile.
        self._loop.call_soon_threadsafe(self._wake, set(self._watched.copy()))

    def _wake(self, ids: set[int]) -> None:
        for _, changed in filter(None, map(self._watched.get, ids)):
            changed.set()
