"""From each expert's plain weights to packed stacks, a few experts at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor

from gemcut import formats
from gemcut.errors import ArgumentError
from gemcut.formats import QuantizedWeight
from gemcut.formats.tiles import STRIP, Layout, Packed

BATCH_ELEMENTS = 1 << 24  # of one projection, packed in one call: few launches, and small temporaries

Gate = Literal["joined", "interleaved"] | None  # where the gate's rows lie among up's, if there is a gate
Read = Callable[[int], Sequence[QuantizedWeight]]  # an expert's gate (if any), up and down


class Unstackable(ArgumentError):
    """The experts cannot share a packed layout. The message is the cause."""


def split_gate(gate_up: Tensor, gate: Gate) -> list[Tensor]:
    """Views of the gate's part, if any, and of up's. The second axis is the outputs."""
    if gate == "interleaved":
        return [gate_up[:, ::2], gate_up[:, 1::2]]
    return list(gate_up.chunk(2, 1)) if gate else [gate_up]


def join_gate(parts: Sequence[Tensor], gate: Gate) -> Tensor:
    """The inverse of `split_gate`."""
    return torch.stack(list(parts), 2).flatten(1, 2) if gate == "interleaved" else torch.cat(list(parts), 1)


def pack_stacks(read: Read, count: int) -> list[Packed]:
    """A stack for each projection. Beside them it holds only one batch of experts."""
    firsts = [_pack(weight, 0) for weight in read(0)]
    check_alike([firsts])
    stacks = [
        first.map(lambda buffer: buffer.new_empty(count * len(buffer), *buffer.shape[1:])) for first in firsts
    ]
    fits = [first.layout.fits_float16 for first in firsts]

    def place(role: int, expert: int, packed: Packed) -> None:
        _check_pair(firsts[role], packed)
        fits[role] &= packed.layout.fits_float16
        start = expert * len(firsts[role].codes)
        for name, buffer in packed.tensors().items():
            getattr(stacks[role], name)[start : start + len(buffer)] = buffer

    for role, first in enumerate(firsts):
        place(role, 0, first)
    step = max(1, BATCH_ELEMENTS // (firsts[0].layout.n * firsts[0].layout.k))
    for start in range(1, count, step):
        batch = [read(expert) for expert in range(start, min(start + step, count))]
        for role, weights in enumerate(zip(*batch, strict=True)):
            for expert, packed in _pack_batch(weights, start, firsts[role].layout):
                place(role, expert, packed)
    fits[:-1] = [all(fits[:-1])] * len(fits[:-1])  # one kernel reads the gate and up
    return [
        replace(stack, layout=replace(stack.layout, fits_float16=fit))
        for stack, fit in zip(stacks, fits, strict=True)
    ]


def check_alike(experts: Sequence[Sequence[Packed]]) -> None:
    """Raises `Unstackable` unless these experts' projections can be stacked."""
    *inner, down = experts[0]
    for expert in experts:
        for first, packed in zip([inner[0]] * len(inner) + [down], expert, strict=True):
            _check_pair(first, packed)


def _check_pair(first: Packed, other: Packed) -> None:
    if first.order is not None or other.order is not None:
        raise Unstackable("each expert orders its inputs in its own way (act-order)")
    if replace(other.layout, fits_float16=first.layout.fits_float16) != first.layout:
        one, another = (formats.kind_of(packed.layout.format).describe(packed) for packed in (first, other))
        detail = f"{one}; {another}" if one != another else "in their sizes or their scales' type"
        raise Unstackable(f"their layouts differ ({detail})")


def _pack_batch(weights: Sequence[QuantizedWeight], start: int, like: Layout) -> Iterator[tuple[int, Packed]]:
    """Runs of experts, each with its first one's index and the layout of a single expert."""
    if like.n % STRIP == 0 and like.n % like.block[0] == 0 and (joined := _end_to_end(weights)):
        try:
            packed = formats.pack(joined)
        except ArgumentError:
            pass  # one by one, the error names the expert
        else:
            yield start, replace(packed, layout=replace(packed.layout, n=weights[0].shape[0]))
            return
    for expert, weight in enumerate(weights, start):
        yield expert, _pack(weight, expert)


def _end_to_end(weights: Sequence[Any]) -> QuantizedWeight | None:
    """One tall weight, if they differ only in the values of the tensors that run along the outputs."""
    first = weights[0]
    tall = [name for name in first.row_fields if isinstance(getattr(first, name), Tensor)]

    def agree(name: str, a: Any, b: Any) -> bool:
        if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
            return type(a) is type(b) and a == b
        return (a.shape, a.dtype) == (b.shape, b.dtype) and (name in tall or torch.equal(a, b))

    for other in weights[1:]:
        if type(other) is not type(first) or not all(
            agree(name, value, getattr(other, name)) for name, value in vars(first).items()
        ):
            return None
    return replace(first, **{name: _cat([getattr(weight, name) for weight in weights]) for name in tall})


def _cat(tensors: list[Tensor]) -> Tensor:
    if tensors[0].dtype.itemsize == 1:  # as bytes, since few operators take FP8
        return torch.cat([tensor.view(torch.uint8) for tensor in tensors]).view(tensors[0].dtype)
    return torch.cat(tensors)


def _pack(weight: QuantizedWeight, expert: int) -> Packed:
    try:
        return formats.pack(weight)
    except ArgumentError as error:
        raise ArgumentError(f"expert {expert}: {error}") from None
