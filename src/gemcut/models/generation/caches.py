"""Between transformers' cache, whose rows are padded to one length, and the engine's pages."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from gemcut.backend.torch.ops import pages as paging
from gemcut.backend.torch.ops.native import upload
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
    for sequence in sequences:
        ours.make_room(sequence, 1)
    # Padding goes to the place of the next token, which will overwrite it.
    tokens = np.where(mask, mask.cumsum(1) - 1, mask.sum(1, keepdims=True))
    for group, pool in enumerate(ours.pools):
        window = ours.layers[next(iter(pool.layers))].window
        count = min(past, window - 1) if window else past
        page, place = _locate(sequences, group, tokens[:, past - count :], device)
        for index, pages in pool.layers.items():
            for half, heads in enumerate((theirs.layers[index].keys, theirs.layers[index].values)):
                last = heads.narrow(2, heads.shape[2] - count, count)
                paging.write(pages, page, place, half, last.transpose(1, 2).to(device))


def copy_out(ours: PagedCache, theirs: Any, sequences: list[Sequence], mask: np.ndarray, past: int) -> None:
    """Appends the columns from `past` on. It empties `ours` as it goes, so the two are never both whole."""
    total, located = mask.shape[1], {}
    tokens = (
        np.where(mask, mask.cumsum(1), mask.sum(1, keepdims=True)) - 1
    )  # padding gets the last one's values
    for index, (layer, group) in enumerate(zip(ours.layers, ours.groups, strict=True)):
        pages = ours.pools[group].layers.pop(index)
        kept = _columns_kept(theirs.layers[index]) if index < len(theirs.layers) else None
        first = past if kept is None else max(past, total - kept)
        if (group, first) not in located:
            located[group, first] = _locate(sequences, group, tokens[:, first:], pages.device)
        keys, values = (
            paging.read(pages, *located[group, first], half, layer.head_size, pages.dtype).transpose(1, 2)
            for half in (paging.KEYS, paging.VALUES)
        )
        theirs.update(keys, values, index)
        if first > past:  # a sliding layer counts the tokens that it does not keep
            theirs.layers[index].cumulative_length += first - past


def _columns_kept(layer: Any) -> int | None:
    slides = getattr(layer, "sliding_window", None) and not getattr(layer, "record_past", False)
    return layer.sliding_window - 1 if slides and layer.sliding_window > 1 else None


def _locate(
    sequences: list[Sequence], group: int, tokens: np.ndarray, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The page and place of each token, given a row of tokens' numbers for each sequence."""
    page, place = np.divmod(tokens, PAGE_TOKENS)
    tables = [sequence.tables[group] for sequence in sequences]
    sizes = np.array([len(table.pages) for table in tables])
    offsets = sizes.cumsum() - sizes - [table.first for table in tables]
    numbers = np.concatenate([np.array(table.pages, np.int64) for table in tables])[offsets[:, None] + page]
    found = upload(torch.from_numpy(np.stack((numbers, place))), device)
    return found[0], found[1]
