"""What a captured decoding step reads and writes, at addresses that stay put."""

import gc
from collections.abc import Callable
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import DynamicCache

from gemcut.formats.tiles import ceil_div
from gemcut.models.recovery import uninterrupted

CAPACITY_STEP = 256  # tokens
HEADROOM = 512  # tokens; a request's limit is often far beyond what it goes on to generate


class Unsupported(Exception):
    """A kind of step cannot serve this model. The message says why; users meet it in `explain`."""


class State:
    """A batch in mid-generation. Caches are [rows, heads, capacity, head size], padded on the left."""

    def __init__(self, layers: list[Any], capacity: int) -> None:
        self.rows, self.capacity = len(layers[0].keys), capacity
        self.tokens = layers[0].keys.new_zeros(self.rows, dtype=torch.long)  # those to feed next
        self.starts = torch.zeros_like(self.tokens)  # how much padding each row has
        self.length = self.tokens.new_zeros(())  # of the cache
        self.keys: list[Tensor] = []
        self.values: list[Tensor] = []

    def take(self, layers: list[Any], length: int, starts: Tensor) -> None:
        """Moves a stock cache in a layer at a time, so that the two are never both whole."""
        self.length.fill_(length)
        self.starts.copy_(starts)
        for index, layer in enumerate(layers):
            for ours, theirs in ((self.keys, layer.keys), (self.values, layer.values)):
                if index == len(ours):
                    ours.append(theirs.new_empty(*theirs.shape[:2], self.capacity, theirs.shape[3]))
                # Masked places must still be finite. A sliding layer has only its last tokens.
                ours[index].zero_()[:, :, length - theirs.shape[2] : length] = theirs
            layer.keys = layer.values = None

    def grow(self, capacity: int) -> None:
        for tensors in (self.keys, self.values):
            for index, old in enumerate(tensors):
                tensors[index] = torch.nn.functional.pad(old, (0, 0, 0, capacity - self.capacity))
        self.capacity = capacity

    def stock_cache(self, config: Any, length: int) -> DynamicCache:
        result = DynamicCache(config=config)
        for index, (keys, values) in enumerate(zip(self.keys, self.values, strict=True)):
            result.update(keys[:, :, :length], values[:, :, :length], index)
        return result

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.keys + self.values)


class Step(Protocol):
    """Feeds `state.tokens` at `state.length`, adds them to the cache, and returns [rows, vocabulary]."""

    def prepare(self, model: Any, limit: int) -> None:
        """Brings up to date what it derives from the model, for a request of at most `limit` tokens."""

    def __call__(self, model: Any) -> Tensor: ...


MakeStep = Callable[[State], Step]


def capacity_for(length: int, limit: int) -> int:
    return ceil_div(min(limit, length + max(HEADROOM, length // 4)), CAPACITY_STEP) * CAPACITY_STEP


class Session:
    """Keeps one batch's cache and graph, for as long as requests fit them. Holds no model."""

    def __init__(self) -> None:
        self.state: State | None = None
        self._make: MakeStep | None = None
        self._step: Step | None = None
        self._graph: torch.cuda.CUDAGraph | None = None
        self._logits: Tensor | None = None  # the graph's output; None until there is a current graph
        self._length = self._limit = 0

    def drop_unless_it_fits(self, make: MakeStep, rows: int, length: int, limit: int) -> None:
        """Comes before the prompt is run, so that an unwanted cache is out of its way."""
        wanted, state = capacity_for(length, limit), self.state
        # A large cache goes too: the prompt's would stand beside it, and takes longer than a capture.
        if state and not (
            (make, rows) == (self._make, state.rows)
            and wanted <= state.capacity <= 4 * wanted
            and state.nbytes <= 1 << 28
        ):
            self.state = self._step = self._logits = None
        self._make = make

    @torch.inference_mode(False)  # what is made here may be written to by a later call outside that mode
    @torch.no_grad()
    def begin(self, model: Any, layers: list[Any], starts: Tensor, length: int, limit: int) -> None:
        self._length, self._limit = length, limit
        self.state = self.state or State(layers, capacity_for(length, limit))
        self.state.take(layers, length, starts)
        if self._step is not None:
            self._step.prepare(model, limit)

    def advance(self, model: Any, tokens: Tensor) -> Tensor:
        """Queues one step. The next one overwrites the logits."""
        assert self.state is not None
        self.state.tokens.copy_(tokens)
        if self._length + 1 >= self._limit:  # a caller's criterion has gone past the length that it named
            self._limit, self._logits = 2 * self._limit, None
        if self._logits is None or self._length == self.state.capacity:
            self._capture(model, self.state)
        assert self._graph is not None and self._logits is not None
        self._graph.replay()
        self._length += 1
        return self._logits

    @torch.inference_mode(False)
    @torch.no_grad()
    def _capture(self, model: Any, state: State) -> None:
        assert self._make is not None
        self._step = self._logits = None
        if self._length == state.capacity:
            state.grow(capacity_for(self._length, self._limit))
        step = self._make(state)
        step.prepare(model, self._limit)

        def run() -> Tensor:
            logits = step(model)
            state.length.add_(1)
            return logits

        # The old graph lives until here for its memory pool, which the new one takes over.
        self._graph, self._logits = capture(run, lambda: step(model), state.tokens.device, self._graph)
        self._step = step


def capture(
    run: Callable[[], Tensor],
    warm_up: Callable[[], Any],
    device: torch.device,
    old: torch.cuda.CUDAGraph | None,
) -> tuple[torch.cuda.CUDAGraph, Tensor]:
    """`torch.cuda.graph`, but without emptying the allocator's cache, and safe beside other threads."""
    graph, stream, caller = torch.cuda.CUDAGraph(), _capture_stream(device), torch.cuda.current_stream(device)
    stream.wait_stream(caller)
    collecting = gc.isenabled()
    try:
        with torch.cuda.stream(stream):
            warm_up()  # libraries set themselves up on first use, which a capture forbids
            gc.disable()  # so does it forbid freeing some other graph
            with uninterrupted():  # a capture that is left open blocks all later work
                graph.capture_begin(old.pool() if old else None, capture_error_mode="thread_local")
                try:
                    output = run()
                finally:
                    graph.capture_end()
    finally:
        caller.wait_stream(stream)
        if collecting:
            gc.enable()
    return graph, output


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # always the same one, since cuBLAS keeps a workspace for each
