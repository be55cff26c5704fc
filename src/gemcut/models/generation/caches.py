"""Between transformers' cache, whose rows are padded to one length, and the engine's pages."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gemcut.backend.torch.ops import pages as paging
from gemcut.core.abi import PAGE_TOKENS
from gemcut.engine.cache import KeysAndValues, PagedCache, Sequence
from gemcut.engine.parts import Unsupported


def check(theirs: Any, layers: list[KeysAndValues], rows: int, past: int) -> None:
    """Raises `Unsupported` unless the engine would read from this cache what the model's forward does."""
    if len(theirs.layers) != len(layers) and (past or theirs.layers or not theirs.layer_class_to_replicate):
        raise Unsupported("the cache does not have one layer for each block")
    for layer, ours in zip(theirs.layers, layers, strict=False):
        if getattr(layer, "sliding_window", None) not in (None, ours.window):
            raise Unsupported("the cache's sliding windows are not the model's")
        if past:
            shape, needed = layer.keys.shape, min(past, ours.window - 1) if ours.window else past
            fits = (*shape[:2], shape[3]) == (rows, ours.key_heads, ours.head_size) and needed <= shape[
                2
            ] <= past
            if not fits or layer.values.shape != shape or layer.get_seq_length() != past:
                raise Unsupported("the cache does not hold keys and values of this batch and model")


def wants_all_tokens(theirs: Any, layers: list[KeysAndValues]) -> bool:
    """Whether it keeps tokens that a layer's window has left, as an assistant's does to roll drafts back."""
    return not theirs.layers or any(
        ours.window and _columns_kept(layer) is None
        for layer, ours in zip(theirs.layers, layers, strict=True)
    )


def copy_in(theirs: Any, ours: PagedCache, sequences: list[Sequence], mask: np.ndarray) -> None:
    """The sequences have been opened with the tokens that `mask` marks in the cache's columns."""
    past, device = mask.shape[1], ours.pages(0).device
    for group, pool in enumerate(ours.pools):
        window = ours.layers[next(iter(pool.layers))].window
        count = min(past, window - 1) if window else past
        at = _locate(sequences, group, mask, past - count, device)
        for index, pages in pool.layers.items():
            for half, heads in enumerate((theirs.layers[index].keys, theirs.layers[index].values)):
                last = heads[:, :, heads.shape[2] - count :].to(device)
                paging.write(pages, at.page, at.place, half, last[at.row, :, at.column])


def copy_out(ours: PagedCache, theirs: Any, sequences: list[Sequence], mask: np.ndarray, past: int) -> None:
    """Appends the columns from `past` on. It empties `ours` as it goes, so the two are never both whole."""
    (rows, total), located = mask.shape, {}
    for index, (layer, group) in enumerate(zip(ours.layers, ours.groups, strict=True)):
        pages = ours.pools[group].layers.pop(index)
        kept = _columns_kept(theirs.layers[index]) if index < len(theirs.layers) else None
        first = past if kept is None else max(past, total - kept)
        if (group, first) not in located:
            located[group, first] = _locate(sequences, group, mask, first, pages.device)
        at, halves = located[group, first], []
        for half in (paging.KEYS, paging.VALUES):
            heads = pages.new_zeros(rows, layer.key_heads, total - first, layer.head_size)
            heads[at.row, :, at.column] = paging.read(
                pages, at.page, at.place, half, layer.head_size, heads.dtype
            )
            halves.append(heads)
        del pages
        theirs.update(*halves, index)
        if first > past:  # a sliding layer counts the tokens that it does not keep
            theirs.layers[index].cumulative_length += first - past


def _columns_kept(layer: Any) -> int | None:
    slides = getattr(layer, "sliding_window", None) and not getattr(layer, "record_past", False)
    return layer.sliding_window - 1 if slides and layer.sliding_window > 1 else None


class _Places(NamedTuple):
    """Each token's row and column in a padded cache, and its page and place in the engine's."""

    row: Tensor
    column: Tensor
    page: Tensor
    place: Tensor


def _locate(
    sequences: list[Sequence], group: int, mask: np.ndarray, first: int, device: torch.device
) -> _Places:
    """Of the tokens in the columns from `first` on, which is also where the result's columns count from."""
    row, column = np.nonzero(mask[:, first:])
    page, place = np.divmod(mask.cumsum(1)[row, first + column] - 1, PAGE_TOKENS)
    tables = [sequence.tables[group] for sequence in sequences]
    sizes = np.array([len(table.pages) for table in tables])
    offsets = sizes.cumsum() - sizes - [table.first for table in tables]
    numbers = np.concatenate([np.array(table.pages, np.int64) for table in tables])[offsets[row] + page]
    return _Places(*torch.from_numpy(np.stack((row, column, numbers, place))).to(device))
