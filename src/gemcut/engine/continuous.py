"""Continuous batching: which tokens of which requests make up the next step. It touches no tensor.

Running requests go first, in the order in which they started, and waiting ones fill what is left of the step.
When pages run out the last to start is pre-empted: it loses its pages, and waits at the head of the queue to
be computed again. So the first always advances, and nothing starves.
"""

from collections import deque
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from gemcut.engine.prefixes import PrefixCache
from gemcut.engine.request import Request


class Work(NamedTuple):
    """One request's rows in a step."""

    request: Request
    start: int  # the first row's position
    rows: int
    is_last: bool  # it reaches the end of the request's tokens, so the next is to be chosen
    draft: list[int]  # the tokens of its last rows, if those are guesses


@dataclass
class Counts:
    """Since the engine was made."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    new_tokens: int = 0
    preemptions: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class Scheduler:
    def __init__(self, cache: PrefixCache, step_tokens: int, max_sequences: int, counts: Counts) -> None:
        """Each request must fit the cache alone."""
        self.cache, self.step_tokens, self.counts = cache, step_tokens, counts
        self._max_sequences = min(max_sequences, step_tokens)
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def remove(self, request: Request) -> None:
        """Frees a finished request. A queued step may still use its pages, but ends before any reuse."""
        if request.sequence:
            self.running.remove(request)
            self._release(request)
        else:
            self.waiting.remove(request)

    def restart(self, requests: list[Request]) -> None:
        """Empties the cache, whatever state it is in. These requests wait, with the tokens that they have."""
        self.cache.clear()
        self.running, self.waiting = [], deque(requests)
        for request in requests:
            request.sequence = request.state = request.pending = None

    def plan(self) -> list[Work]:
        """Plans the next step and allocates its pages. The last step's tokens may still be on the GPU."""
        step: list[Work] = []
        room, preemptions, index = self.step_tokens, self.counts.preemptions, 0
        while index < len(self.running):
            request, index = self.running[index], index + 1
            # One row is kept for each of the others, so that a long prompt never stalls their decoding.
            if work := self._continue(request, room - (len(self.running) - index)):
                step.append(work)
                room -= work.rows
        if self.waiting and self.counts.preemptions == preemptions:
            self._admit(step, room)
        return step

    def _continue(self, request: Request, room: int) -> Work | None:
        sequence, draft, request.draft = request.sequence, request.draft, []
        assert sequence is not None
        known = len(request.tokens) + (request.pending is not None)
        if request.pending is not None and known >= request.limit:  # its last token is on its way
            return None
        left = known - sequence.length
        if draft and left == 1:
            draft = draft[: min(room, request.limit - known) - 1]
            if draft and self.cache.extend(sequence, 1 + len(draft), is_draft=True):
                return Work(request, sequence.length, 1 + len(draft), True, draft)
        rows = min(left, room)
        while not self.cache.extend(sequence, rows):
            self._release(last := self.running.pop())
            self.waiting.appendleft(last)
            self.counts.preemptions += 1
            if last is request:
                return None
        return Work(request, sequence.length, rows, rows == left, [])

    def _admit(self, step: list[Work], room: int) -> None:
        cache = self.cache
        later: list[Request] = []
        # If this step computes a request's prefix for another prompt, the request waits a step and reuses it.
        coming = {key for work in step if work.rows > 1 for key in cache.coming(work.request, work.start)}
        while self.waiting and room and max(len(self.running), len(later)) < self._max_sequences:
            request = self.waiting[0]
            sequence = cache.resume(request)
            left = len(request.tokens) - sequence.length
            if not coming.isdisjoint(cache.awaited(request, sequence.length)):
                cache.close(sequence)
                later.append(self.waiting.popleft())
                continue
            cache.foresee(request, sequence, islice(self.waiting, 1, None))
            # Without a spare page for each running request, it would soon be pre-empted.
            rows = min(left, room)
            if not (
                cache.can_hold(sequence, left, self.step_tokens, spare=len(self.running))
                and cache.extend(sequence, rows)
            ):
                cache.close(sequence)
                break
            self.running.append(self.waiting.popleft())
            request.sequence = sequence
            if not request.has_run:
                request.has_run, request.answer.cached_tokens = True, sequence.length
                self.counts.prompt_tokens += len(request.tokens)
                self.counts.cached_tokens += sequence.length
            step.append(Work(request, sequence.length, rows, rows == left, []))
            coming.update(cache.coming(request, sequence.length))
            room -= rows
        self.waiting.extendleft(reversed(later))

    def _release(self, request: Request) -> None:
        assert request.sequence is not None
        self.cache.publish(request)
        self.cache.close(request.sequence)
        request.sequence = request.state = None
