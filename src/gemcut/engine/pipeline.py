"""Runs the scheduler's steps, with the host a step ahead of the GPU.

    GPU     forward 1 | sample 1 | forward 2                      | sample 2 | forward 3
    host      queue forward 2    | read 1, queue sample 2, plan 3, queue forward 3      | read 2

A forward reads the last step's tokens straight from the GPU, so it is queued before the host has them. Its
sampler is queued once the host does, so penalties and constraints see every token. The price is one wasted
row for a request that turns out to have stopped.
"""

from array import array
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from gemcut.engine.continuous import Scheduler, Work
from gemcut.engine.drafts import Speculation
from gemcut.engine.draws import Drawer, Row, indices, score
from gemcut.engine.request import Request, Score
from gemcut.interrupts import uninterrupted

SCORED_ROWS = 256  # a prompt's logits are made this many rows at a time
NO_DISTRIBUTION = (
    "the model's scores hold NaN or +inf, or are all -inf, so no token can be drawn; look for an overflow "
    "(bfloat16 has more range than float16)"
)


class Executor(Protocol):
    device: torch.device

    def run(self, step: list[Work], tokens: Tensor, positions: np.ndarray) -> Tensor:
        """Queues a forward, and advances each sequence. Returns each row's state, valid until the next."""

    def logits(self, states: Tensor) -> Tensor: ...


class _Flight(NamedTuple):
    """A step's outcome, on its way to the host."""

    choosing: list[Work]
    tokens: Tensor | None  # on the GPU, for the next forward
    scoring: list[tuple[Request, int]]  # how many tokens of each prompt
    copies: dict[str, Tensor]
    arrived: torch.cuda.Event | None


class Pipeline:
    def __init__(
        self, executor: Executor, scheduler: Scheduler, drawer: Drawer, speculation: Speculation | None = None
    ) -> None:
        self.scheduler, self._executor, self._drawer = scheduler, executor, drawer
        self._speculation, self._device = speculation, executor.device
        self.requests: dict[Request, None] = {}  # unfinished, in the order of their arrival
        self._flight: _Flight | None = None
        self._changed: dict[Request, None] = {}

    def add(self, request: Request, context: int) -> None:
        """`context` may have shrunk since the request was made, if the engine has taken a new cache."""
        self.requests[request] = None
        self.scheduler.add(request)
        if request.limit > context:
            request.limit = context
            if len(request.tokens) >= context:
                request.finish("length")
        if request.answer.finish_reason:
            self._retire(request)

    def cancel(self, request: Request) -> None:
        if request in self.requests:
            request.finish("cancelled")
            self._retire(request)

    def restart(self) -> None:
        """Drops the step in flight and all that is cached. Requests go on from the tokens that they have."""
        self._flight = None
        self.requests = {one: None for one in self.requests if one.answer.finish_reason is None}
        self.scheduler.restart(list(self.requests))
        if self._speculation:
            self._speculation.clear()

    def step(self) -> list[Request]:
        """Queues a step and reads the one before. Returns the requests that have grown or finished."""
        try:
            self._step()
        except BaseException:
            self.restart()
            raise
        changed, self._changed = list(self._changed), {}
        return changed

    def _step(self) -> None:
        if speculation := self._speculation:
            # A request's next position depends on how much of its draft held.
            has_drafts = self._flight and any(work.draft for work in self._flight.choosing)
            if has_drafts or speculation.needs_newest(self.scheduler.running):
                self._read()
            speculation.propose(self.scheduler.running)
        step = self.scheduler.plan()
        states = self._forward(step) if step else None
        self._read()
        if states is not None and self.requests:
            self._flight = self._sample(step, states)
        for work in step:
            self.scheduler.cache.publish(work.request)

    def _forward(self, step: list[Work]) -> Tensor:
        known, places, sources = array("i"), array("i"), array("i")
        for request, start, rows, _, draft in step:
            if request.pending is None:
                known += request.tokens[start : start + rows - len(draft)]
            else:
                places.append(len(known))
                sources.append(request.pending)
                known.append(0)
            known.extend(draft)
        sizes = [len(known), len(places), len(sources)]
        tokens, targets, origins = indices(known + places + sources, self._device).split(sizes)
        if places:
            assert self._flight is not None and self._flight.tokens is not None
            tokens.index_copy_(0, targets, self._flight.tokens.index_select(0, origins))
        starts, counts = np.array([work.start for work in step]), np.array([work.rows for work in step])
        positions = np.arange(len(known)) + np.repeat(starts - counts.cumsum() + counts, counts)
        return self._executor.run(step, tokens, positions)

    def _sample(self, step: list[Work], states: Tensor) -> _Flight:
        rows: list[Row] = []
        choosing, places, scoring, scored, targets, end = [], [], [], [], [], 0
        for work in step:
            request, first, end = work.request, end, end + work.rows
            if request.answer.finish_reason:
                continue
            if (position := request.unscored) is not None:
                following = request.answer.prompt[position + 1 : work.start + work.rows + 1]
                scoring.append((request, len(following)))
                scored += [first + position - work.start + i for i in range(len(following))]
                targets += following
            if work.is_last:
                choosing.append(work)
                request.pending = len(rows)
                for count in range(len(work.draft) + 1):
                    rows.append(Row(request, work.draft[:count]))
                    places.append(end - 1 - len(work.draft) + count)

        results, tokens = {}, None
        if rows:
            last = states if len(places) == len(states) else states[indices(places, self._device)]
            logits = self._executor.logits(last)
            tokens, is_valid = self._drawer(logits, rows)
            results["tokens"] = torch.where(is_valid, tokens, -1)
            if any(work.request.wants_scores for work in choosing):
                top = max(work.request.options.top_logprobs for work in choosing)
                results["logprobs"], results["top"] = score(logits, tokens, top)
        if scored:
            top = max(request.options.top_logprobs for request, _ in scoring)
            blocks = indices(np.array([scored, targets]), self._device).split(SCORED_ROWS, 1)
            parts = [score(self._executor.logits(states[where]), after, top) for where, after in blocks]
            results["prompt logprobs"], results["prompt top"] = map(torch.cat, zip(*parts, strict=True))

        copies = {
            name: torch.empty_like(values, device="cpu", pin_memory=values.is_cuda).copy_(values, True)
            for name, values in results.items()
        }
        arrived = torch.cuda.Event() if self._device.type == "cuda" else None
        if arrived:
            arrived.record()
        return _Flight(choosing, tokens, scoring, copies, arrived)

    def _read(self) -> None:
        flight, self._flight = self._flight, None
        if flight is None:
            return
        if flight.arrived:
            flight.arrived.synchronize()
        results = {name: values.tolist() for name, values in flight.copies.items()}
        with uninterrupted():  # an answer must not be left with a token and without its text
            row = 0
            for request, count in flight.scoring:
                rows = range(row, row := row + count)
                if not request.answer.finish_reason:
                    request.push_prompt_scores([_score(results, "prompt ", i, request) for i in rows])
            for work in flight.choosing:
                self._accept(work, results)

    def _accept(self, work: Work, results: dict[str, list]) -> None:
        """Takes a request's token, and one more for each drafted token that proves to be what was drawn."""
        request, draft, counts = work.request, work.draft, self.scheduler.counts
        first, request.pending = request.pending, None
        if request.answer.finish_reason:
            return
        assert first is not None
        tokens, accepted, before = results["tokens"], 0, len(request.tokens)
        if draft:
            assert request.sequence is not None and self._speculation is not None
            while accepted < len(draft) and tokens[first + accepted] == draft[accepted]:
                accepted += 1
            self.scheduler.cache.roll_back(request.sequence, work.start + 1 + accepted)
            self._speculation.judge(request, accepted)
            counts.drafted_tokens += len(draft)
            counts.accepted_tokens += accepted
        self._changed[request] = None
        for row in range(first, first + accepted + 1):
            if tokens[row] < 0:
                request.finish("error", NO_DISTRIBUTION)
            else:
                request.push(tokens[row], _score(results, "", row, request) if request.wants_scores else None)
            if request.answer.finish_reason:
                self._retire(request)
                break
        counts.new_tokens += len(request.tokens) - before

    def _retire(self, request: Request) -> None:
        del self.requests[request]
        self.scheduler.remove(request)
        self._changed[request] = None
        if self._speculation:
            self._speculation.forget(request)
        if not self.requests:
            self._flight = None


def _score(results: dict[str, list], kind: str, row: int, request: Request) -> Score:
    (own, *values), (_, *tokens) = results[f"{kind}logprobs"][row], results[f"{kind}top"][row]
    return Score(own, dict(zip(tokens[: request.options.top_logprobs], values, strict=False)))
