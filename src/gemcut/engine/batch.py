"""A step as the kernels read it: one int32 buffer at a fixed address, filled by one copy.

It holds the address of each layer's pages, each row's position, each group's spans and slots, the
runs of recurrent layers, and last the page tables. All but the tables have a size that follows from the
step's `Shape`, so one CUDA graph serves every step of that shape.

The terms, which kernels/gemcut.h uses too:

    group   the attention layers with the same sliding window, which share page tables
    span    up to SPAN_TOKENS consecutive rows of one sequence: the attention kernels' unit of work
    slot    where a row's key and value go in the pages; for a recurrent layer, where a state is kept
    run     all of one sequence's rows, for a recurrent layer: token by token, or as a chunked scan
"""

from array import array
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gemcut.backend.torch.ops.attention import COUNTERS, Paged
from gemcut.backend.torch.ops.recurrent import NOWHERE, Runs
from gemcut.core.abi import PAGE_TOKENS, SPAN_TOKENS
from gemcut.core.recurrent import CHUNK_TOKENS
from gemcut.engine.cache import PagedCache, Sequence
from gemcut.formats.tiles import ceil_div

GRAPH_ROWS = 1024  # a larger step keeps the GPU busy for longer than the host takes to launch it
SPAN_WORDS, RUN_WORDS, CHUNK_WORDS = 4, 6, 3
FIRST_CAPACITY = 1 << 16  # words
INLINE_BYTES = 1 << 16  # CUDA copies this much from pageable memory without waiting for the stream

StepTokens = list[tuple[Sequence, int]]  # how many tokens of each sequence, in the order of the rows


class Shape(NamedTuple):
    """The sizes of a step's arrays, and so the key of its CUDA graph."""

    rows: int
    decodes: int  # spans of one token
    prompts: int  # other spans
    # For recurrent layers: the runs that go a token at a time, the others, and those others' chunks.
    stepped: int = 0
    scanned: int = 0
    chunks: int = 0


def bucket(count: int) -> int:
    """Rounds up to a size that has a graph: a power of two up to 16, then at most 15 or an eighth more."""
    if count <= 16:
        return _power_of_two(count)
    multiple = 8 if count <= 64 else max(16, _power_of_two(count) // 16)
    return ceil_div(count, multiple) * multiple


def shape_of(step: StepTokens) -> Shape:
    """Rounded up to its bucket, if it is small enough for a graph."""
    counts = [tokens for _, tokens in step]
    rows, decodes = sum(counts), counts.count(1)
    prompts = sum(ceil_div(tokens, SPAN_TOKENS) for tokens in counts if tokens > 1)
    if rows > GRAPH_ROWS:
        return Shape(rows, decodes, prompts)
    return Shape(bucket(rows), bucket(decodes), _power_of_two(prompts))


def with_runs(shape: Shape, step: StepTokens) -> Shape:
    """Adds the sizes for recurrent layers, once the step's state slots are planned.

    For a CUDA graph they are upper bounds that follow from the numbers of spans, so that they add few graphs.
    """
    scanned = [sequence for sequence, tokens in step if not _is_stepped(sequence, tokens)]
    stepped, chunks = len(step) - len(scanned), sum(len(_chunk_edges(sequence)) - 1 for sequence in scanned)
    if shape.rows > GRAPH_ROWS:
        return shape._replace(stepped=stepped, scanned=len(scanned), chunks=chunks)
    shape = shape._replace(stepped=shape.decodes + shape.prompts * (stepped > shape.decodes))
    if not scanned:
        return shape
    # A span has two chunks, and each snapshot of the state splits one of them.
    return shape._replace(scanned=shape.prompts, chunks=max(4 * shape.prompts, _power_of_two(chunks)))


def _is_stepped(sequence: Sequence, tokens: int) -> bool:
    return tokens == 1 or sequence.slots.is_draft


def _chunk_edges(sequence: Sequence) -> list[int]:
    """Where the scan's chunks begin and end among its new tokens. One ends at each state that is saved."""
    ends = sorted(length - sequence.length for length in sequence.slots.planned)
    return [edge for start, end in pairwise([0, *ends]) for edge in range(start, end, CHUNK_TOKENS)] + ends[
        -1:
    ]


def _power_of_two(count: int) -> int:
    return count and 1 << (count - 1).bit_length()


@dataclass(frozen=True)
class Batch:
    """What a forward needs beside its activations."""

    cache: PagedCache
    addresses: Tensor
    positions: Tensor
    groups: list[tuple[Tensor, Tensor, Tensor]]  # decodes, prompts and slots
    recurrent: tuple[Tensor, Tensor, Tensor, Tensor]  # stepped runs, scanned runs, chunks and targets
    tables: Tensor
    counters: Tensor

    def paged(self, layer: int) -> Paged:
        decodes, prompts, slots = self.groups[self.cache.groups[layer]]
        pages, address = self.cache.pages(layer), self.addresses[layer]
        return Paged(pages, address, decodes, prompts, self.tables, self.positions, slots, self.counters)

    def runs(self, layer: int) -> Runs:
        return Runs(self.cache.slots.layers[layer], self.addresses[layer], *self.recurrent)


class _Layout:
    """Where each array lies in the buffer. Each starts on 16 bytes."""

    def __init__(self, shape: Shape, layers: int, groups: int) -> None:
        self.tables = 0
        self.addresses, self.positions = self._next(2 * layers), self._next(shape.rows)
        sizes = SPAN_WORDS * shape.decodes, SPAN_WORDS * shape.prompts, shape.rows * (shape.prompts > 0)
        self.groups = [[self._next(size) for size in sizes] for _ in range(groups)]
        runs = RUN_WORDS * shape.stepped, RUN_WORDS * shape.scanned, CHUNK_WORDS * shape.chunks
        self.recurrent = [self._next(size) for size in (*runs, shape.rows * any(runs))]

    def _next(self, words: int) -> slice:
        start, self.tables = self.tables, self.tables + ceil_div(words, 4) * 4
        return slice(start, start + words)


_layout = lru_cache(256)(_Layout)


class BatchBuffer:
    def __init__(self, device: torch.device) -> None:
        self.words = torch.empty(FIRST_CAPACITY, dtype=torch.int32, device=device)
        self._counters = torch.zeros(COUNTERS, dtype=torch.int32, device=device)

    def load(self, shape: Shape, cache: PagedCache, step: StepTokens, positions: np.ndarray) -> None:
        """The sequences must have room for the step. If `words` is too small for it, it is replaced."""
        layout = _layout(shape, len(cache.layers), len(cache.pools))
        words = array("i", cache.addresses().ljust(4 * layout.tables, b"\0"))
        _put(words, layout.positions, array("i", positions.astype(np.int32).tobytes()))
        for group, places in enumerate(layout.groups):
            _describe_group(words, group, step, places, layout.tables)
        if cache.states:
            _describe_runs(words, step, layout.recurrent)

        if len(words) > len(self.words):
            with torch.inference_mode(False):
                self.words = self.words.new_empty(2 * len(words))
        # Either way the copy is only queued, so the host can be a step ahead.
        staged = torch.frombuffer(words, dtype=torch.int32)
        if self.words.is_cuda and staged.nbytes > INLINE_BYTES:
            staged = staged.pin_memory()
        self.words[: len(words)].copy_(staged, non_blocking=True)

    def view(self, shape: Shape, cache: PagedCache) -> Batch:
        layout, words = _layout(shape, len(cache.layers), len(cache.pools)), self.words
        groups = [
            (words[decodes].view(-1, SPAN_WORDS), words[prompts].view(-1, SPAN_WORDS), words[slots])
            for decodes, prompts, slots in layout.groups
        ]
        addresses = words[layout.addresses].view(torch.int64)
        stepped, scanned, chunks, targets = (words[where] for where in layout.recurrent)
        runs = stepped.view(-1, RUN_WORDS), scanned.view(-1, RUN_WORDS), chunks.view(-1, CHUNK_WORDS), targets
        return Batch(
            cache, addresses, words[layout.positions], groups, runs, words[layout.tables :], self._counters
        )


def _describe_group(words: array, group: int, step: StepTokens, places: list[slice], tables: int) -> None:
    """Fills in the group's spans and slots, and appends its page tables. Those start at word `tables`."""
    decodes, prompts, row = array("i"), array("i"), 0
    slots = np.full(places[2].stop - places[2].start, -1, np.int32)
    for sequence, tokens in step:
        table, cached = sequence.tables[group], sequence.length
        offset = len(words) - tables - table.first
        words.extend(table.pages)
        if tokens == 1:
            decodes.extend((row, 1, cached, offset))
        else:
            for start in range(0, tokens, SPAN_TOKENS):
                prompts.extend((row + start, min(SPAN_TOKENS, tokens - start), cached + start, offset))
            page, place = np.divmod(np.arange(cached, cached + tokens), PAGE_TOKENS)
            slots[row : row + tokens] = np.array(table.pages)[page - table.first] * PAGE_TOKENS + place
        row += tokens
    for where, values in zip(places, (decodes, prompts, array("i", slots.tobytes())), strict=True):
        _put(words, where, values)


def _describe_runs(words: array, step: StepTokens, places: list[slice]) -> None:
    stepped, scanned, chunks, row = array("i"), array("i"), array("i"), 0
    targets = array("i", [NOWHERE]) * (places[3].stop - places[3].start)
    for sequence, tokens in step:
        run = row, tokens, sequence.length, sequence.slots.current
        for length, slot in sequence.slots.planned.items():
            targets[row + length - sequence.length - 1] = slot
        if _is_stepped(sequence, tokens):
            stepped.extend((*run, 0, 0))
        else:
            edges, index = _chunk_edges(sequence), len(scanned) // RUN_WORDS
            scanned.extend((*run, len(chunks) // CHUNK_WORDS, len(edges) - 1))
            for start, end in pairwise(edges):
                chunks.extend((row + start, end - start, index))
        row += tokens
    for where, values in zip(places, (stepped, scanned, chunks, targets), strict=True):
        _put(words, where, values)


def _put(words: array, where: slice, values: array) -> None:
    words[where.start : where.start + len(values)] = values
