"""A step as the kernels read it: one int32 buffer at a fixed address, filled by one copy.

It holds the address of each layer's pages, each row's position, each group's spans and slots, and last the
page tables. All but the tables have a size that follows from the step's `Shape`, so a graph serves every step
of its shape.
"""

from array import array
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gemcut.backend.torch.ops.attention import COUNTERS, Paged
from gemcut.core.abi import PAGE_TOKENS, SPAN_TOKENS
from gemcut.engine.cache import PagedCache, Sequence
from gemcut.formats.tiles import ceil_div

GRAPH_ROWS = 1024  # a larger step keeps the GPU busy for longer than the host takes to launch it
SPAN_WORDS = 4
FIRST_CAPACITY = 1 << 16  # words
INLINE_BYTES = 1 << 16  # CUDA copies this much from pageable memory without waiting for the stream

StepTokens = list[tuple[Sequence, int]]  # how many tokens of each sequence, in the order of the rows


class Shape(NamedTuple):
    rows: int
    decodes: int  # spans of one token
    prompts: int  # other spans


def bucket(count: int) -> int:
    """A power of two up to 16, and then a size that wastes at most 15 rows, or an eighth."""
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


def _power_of_two(count: int) -> int:
    return count and 1 << (count - 1).bit_length()


@dataclass(frozen=True)
class Batch:
    """What a forward needs beside its activations."""

    cache: PagedCache
    addresses: Tensor
    positions: Tensor
    groups: list[tuple[Tensor, Tensor, Tensor]]  # decodes, prompts and slots
    tables: Tensor
    counters: Tensor

    def paged(self, layer: int) -> Paged:
        decodes, prompts, slots = self.groups[self.cache.groups[layer]]
        pages, address = self.cache.pages(layer), self.addresses[layer]
        return Paged(pages, address, decodes, prompts, self.tables, self.positions, slots, self.counters)


class _Layout:
    """Where each array lies in the buffer. Each starts on 16 bytes."""

    def __init__(self, shape: Shape, layers: int, groups: int) -> None:
        self.tables = 0
        self.addresses, self.positions = self._next(2 * layers), self._next(shape.rows)
        sizes = SPAN_WORDS * shape.decodes, SPAN_WORDS * shape.prompts, shape.rows * (shape.prompts > 0)
        self.groups = [[self._next(size) for size in sizes] for _ in range(groups)]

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
        return Batch(
            cache, addresses, words[layout.positions], groups, words[layout.tables :], self._counters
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


def _put(words: array, where: slice, values: array) -> None:
    words[where.start : where.start + len(values)] = values
