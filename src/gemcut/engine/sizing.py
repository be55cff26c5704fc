"""Fits `Engine`'s KV cache and recurrent states to the free memory."""

import math
from bisect import bisect_right

import torch

from gemcut.core.abi import PAGE_TOKENS
from gemcut.engine.cache import Cached, Tokens, recurrent, window_pages
from gemcut.engine.drafts import MOST_SEQUENCES
from gemcut.formats.tiles import ceil_div

CPU_CACHE_BYTES = 4 << 30  # the OS commits this memory only as it is written
GPU_SHARE = 0.92  # of the free memory. The rest is for graphs, fragmentation and other programs
FEWEST_WINDOWS = 16  # sliding layers are not shrunk further once they have room for only so many sequences
FEWEST_SLOTS = 8  # recurrent states, if the memory allows


def cache_budget(device: torch.device, scratch_bytes: int) -> int:
    """The bytes that a cache may take, if a step needs `scratch_bytes` beside it."""
    if device.type != "cuda":
        return CPU_CACHE_BYTES
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    allowed = torch.cuda.get_per_process_memory_fraction(device) * total
    free = min(free, int(allowed) - torch.cuda.memory_reserved(device))
    return max(int(free * GPU_SHARE) - scratch_bytes, free // 2)


def page_bytes(layer: Tokens, dtype: torch.dtype) -> int:
    return math.prod(layer.page_shape) * dtype.itemsize


def slot_bytes(layers: list[Cached]) -> int:
    return sum(state.floats for state in recurrent(layers).values()) * torch.float32.itemsize


def slot_count(layers: list[Cached], budget: int, sequences: int, draft_tokens: int) -> int:
    """For a hybrid: a state and a snapshot for each sequence, and room for drafts, within `budget`."""
    if not (size := slot_bytes(layers)):
        return 0
    wanted = 2 * sequences + (draft_tokens and min(sequences, MOST_SEQUENCES) * (draft_tokens + 1))
    return max(1, min(max(wanted, FEWEST_SLOTS), budget // size))


def pool_sizes(layers: list[Tokens], pages: int, sequences: int, step_tokens: int) -> dict[int | None, int]:
    """Each pool's pages, by window. Full attention gets `pages`, and a sliding layer only what it can use."""
    return {None: pages} | {
        window: min(pages, window_pages(window, sequences, step_tokens))
        for window in {layer.window for layer in layers}
        if window
    }


def fitting_sizes(
    layers: list[Tokens],
    dtype: torch.dtype,
    budget: int,
    *,
    context: int,
    sequences: int,
    step_tokens: int,
    other_page_bytes: int = 0,
) -> dict[int | None, int]:
    """The largest `pool_sizes` within the budget. Sliding pools shrink if one whole context would not fit."""
    whole = ceil_div(context, PAGE_TOKENS)
    candidates = range(1, sequences * whole + 1)

    def cost(pages: int) -> int:
        sizes = pool_sizes(layers, pages, sequences, step_tokens)
        return pages * other_page_bytes + sum(sizes[one.window] * page_bytes(one, dtype) for one in layers)

    while (pages := bisect_right(candidates, budget, key=cost)) < whole and sequences > FEWEST_WINDOWS:
        sequences //= 2
    return pool_sizes(layers, pages, sequences, step_tokens)
