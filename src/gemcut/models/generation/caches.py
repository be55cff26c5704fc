"""Copies between transformers' padded KV cache and the engine's pages and recurrent states.

Throughout, `theirs` is transformers' cache and `ours` the engine's.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from gemcut.backend.torch.ops import pages as paging
from gemcut.backend.torch.ops.native import upload
from gemcut.backend.torch.ops.recurrent import RecurrentState
from gemcut.core.abi import PAGE_TOKENS
from gemcut.core.recurrent import TAPS
from gemcut.engine.cache import Cached, PagedCache, Sequence, paged, recurrent
from gemcut.engine.parts import Unsupported
from gemcut.models import compat
from gemcut.models.generation.call import holds_keys


def check(theirs: Any, layers: list[Cached], rows: int, past: int) -> None:
    """Raises `Unsupported` unless the engine would read from this cache what the model's forward does."""
    if not (past or theirs.layers) and theirs.layer_class_to_replicate and len(paged(layers)) == len(layers):
        return  # an empty DynamicCache adds its layers as it is filled
    if len(theirs.layers) > len(layers) or any(layers[len(theirs.layers) :]):
        raise Unsupported("the cache does not have one layer for each block")
    for index, state in recurrent(layers).items():
        _check_state(theirs.layers[index], state, rows, past)
    for index, ours in paged(layers).items():
        if not holds_keys(layer := theirs.layers[index]):
            raise Unsupported("the cache's layers are not of the model's kinds")
        if getattr(layer, "sliding_window", None) not in (None, ours.window):
            raise Unsupported("the cache's sliding windows are not the model's")
        if past:
            kept, needed = layer.keys.shape[2], min(past, ours.window - 1) if ours.window else past
            shapes = [(rows, ours.key_heads, kept, size) for size in ours.head_sizes]
            fits = [layer.keys.shape, layer.values.shape] == shapes and needed <= kept <= past
            if not fits or layer.get_seq_length() != past:
                raise Unsupported("the cache does not hold keys and values of this batch and model")


def _check_state(layer: Any, ours: RecurrentState, rows: int, past: int) -> None:
    if not compat.is_recurrent_layer(layer):
        raise Unsupported("the cache's layers are not of the model's kinds")
    if layer.record_past:
        raise Unsupported("the cache records the past states of its recurrent layers")
    shapes = (rows, ours.channels, TAPS), (rows, ours.heads, ours.key_size, ours.value_size)
    held = compat.recurrent_state(layer)
    if (held and (held[0].shape, _turned(held[1], ours).shape)) != (shapes if past else None):
        raise Unsupported("the cache does not hold recurrent states of this batch and model")


def wants_all_tokens(theirs: Any, layers: list[Cached]) -> bool:
    """Whether the cache keeps tokens that have left a sliding window, as assisted decoding's does."""
    return not theirs.layers or any(
        ours.window and _columns_kept(theirs.layers[index]) is None for index, ours in paged(layers).items()
    )


def copy_in(theirs: Any, ours: PagedCache, sequences: list[Sequence], mask: np.ndarray) -> None:
    """Fills the engine's cache from the caller's.

    Each sequence has as many tokens as its row of `mask` marks.
    """
    past, device = mask.shape[1], ours.device
    for sequence in sequences:
        ours.make_room(sequence, 1)
    # Padding goes to the place of the next token, which will overwrite it.
    tokens = np.where(mask, mask.cumsum(1) - 1, mask.sum(1, keepdims=True))
    for group, pool in enumerate(ours.pools):
        window = ours.paged[next(iter(pool.layers))].window
        count = min(past, window - 1) if window else past
        page, place = _locate(sequences, group, tokens[:, past - count :], device)
        for index, pages in pool.layers.items():
            for half, heads in enumerate((theirs.layers[index].keys, theirs.layers[index].values)):
                last = heads.narrow(2, heads.shape[2] - count, count)
                ours.paged[index].write(pages, page, place, half, last.transpose(1, 2).to(device))
    if ours.states:
        _copy_states_in(theirs, ours, sequences)


def copy_out(ours: PagedCache, theirs: Any, sequences: list[Sequence], mask: np.ndarray, past: int) -> None:
    """Appends the tokens from column `past` on to the caller's cache.

    It frees each layer of `ours` once copied, so that the two caches are never both whole in memory.
    """
    total, located = mask.shape[1], {}
    # Padding gets the values of its row's last token.
    tokens = np.where(mask, mask.cumsum(1), mask.sum(1, keepdims=True)) - 1
    if ours.states:
        _copy_states_out(ours, theirs, sequences, total)
    for index, layer in ours.paged.items():
        pages = ours.pools[group := ours.groups[index]].layers.pop(index)
        kept = _columns_kept(theirs.layers[index]) if index < len(theirs.layers) else None
        first = past if kept is None else max(past, total - kept)
        if (group, first) not in located:
            located[group, first] = _locate(sequences, group, tokens[:, first:], pages.device)
        keys, values = (
            layer.read(pages, *located[group, first], half).transpose(1, 2)
            for half in (paging.KEYS, paging.VALUES)
        )
        theirs.update(keys, values, index)
        if first > past:  # a sliding layer counts the tokens that it does not keep
            theirs.layers[index].cumulative_length += first - past


def _copy_states_in(theirs: Any, ours: PagedCache, sequences: list[Sequence]) -> None:
    for sequence, slot in zip(sequences, ours.slots.take(len(sequences)), strict=True):
        sequence.slots.current = slot
    slots, taps = _locate_states(sequences, ours.device)
    for index, layer in ours.recurrent.items():
        held = compat.recurrent_state(theirs.layers[index])
        assert held is not None, "`check` has seen it"
        inputs, state = held
        states, histories = layer.split(ours.slots.layers[index])
        states[slots[:, 0]], histories[slots, taps] = _turned(state, layer).to(states), inputs.mT.to(states)


def _copy_states_out(ours: PagedCache, theirs: Any, sequences: list[Sequence], length: int) -> None:
    slots, taps = _locate_states(sequences, ours.device)
    for index, layer in ours.recurrent.items():
        states, histories = layer.split(ours.slots.layers.pop(index))
        inputs, state = histories[slots, taps].mT.to(ours.dtype), _turned(states[slots[:, 0]], layer)
        compat.set_recurrent_state(theirs.layers[index], inputs.contiguous(), state.contiguous(), length)


def _turned(state: Tensor, layer: RecurrentState) -> Tensor:
    """transformers keeps Mamba's states transposed."""
    return state.mT if layer.kind == "mamba" else state


def _locate_states(sequences: list[Sequence], device: torch.device) -> tuple[Tensor, Tensor]:
    """Each sequence's slot, [rows, 1], and the places in its convolution's ring buffer, oldest first."""
    places = [[one.slots.current, *((one.length + tap) % TAPS for tap in range(TAPS))] for one in sequences]
    found = upload(torch.tensor(places, device="cpu"), device)
    return found[:, :1], found[:, 1:]


def _columns_kept(layer: Any) -> int | None:
    """How many tokens a sliding-window layer of transformers' cache keeps; None if it keeps all."""
    slides = getattr(layer, "sliding_window", None) and not getattr(layer, "record_past", False)
    return layer.sliding_window - 1 if slides and layer.sliding_window > 1 else None


def _locate(
    sequences: list[Sequence], group: int, tokens: np.ndarray, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The page of each token and its offset there, given [sequences, tokens] indices into the sequences."""
    page, place = np.divmod(tokens, PAGE_TOKENS)
    tables = [sequence.tables[group] for sequence in sequences]
    sizes = np.array([len(table.pages) for table in tables])
    offsets = sizes.cumsum() - sizes - [table.first for table in tables]
    numbers = np.concatenate([np.array(table.pages, np.int64) for table in tables])[offsets[:, None] + page]
    found = upload(torch.from_numpy(np.stack((numbers, place))), device)
    return found[0], found[1]
