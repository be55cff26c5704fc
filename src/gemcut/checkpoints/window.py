"""A rectangle of a weight, and that part of a quantised one with no value changed."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from gemcut.formats import Fp8Weight, Int4Weight, Nvfp4Weight, QuantizedWeight
from gemcut.formats.int4 import GROUP_SIZES, MIDPOINT
from gemcut.formats.nvfp4 import GROUP
from gemcut.formats.tiles import STRIP, TILE, ceil_div, join_nibbles, pad_to, split_nibbles


class Window(NamedTuple):
    """Some outputs and some inputs. It indexes an outputs x inputs matrix."""

    rows: slice
    columns: slice

    @classmethod
    def whole(cls, n: int, k: int) -> "Window":
        return cls(slice(0, n), slice(0, k))

    def widened(self, grain: tuple[int, int], shape: tuple[int, ...]) -> "Window":
        """The smallest window around this one whose edges are multiples of `grain`, or the weight's."""
        spans = (
            slice(span.start - span.start % step, min(ceil_div(span.stop, step) * step, size))
            for span, step, size in zip(self, grain, shape, strict=True)
        )
        return Window(*spans)

    def within(self, outer: "Window") -> "Window":
        pairs = zip(self, outer, strict=True)
        return Window(*(slice(span.start - base.start, span.stop - base.start) for span, base in pairs))


def length(span: slice) -> int:
    return span.stop - span.start


def units(span: slice, size: int) -> slice:
    """The words, groups or blocks of `size` that a span touches."""
    return slice(span.start // size, ceil_div(span.stop, size))


def cut(weight: QuantizedWeight, window: Window) -> QuantizedWeight:
    """The window's part of a weight, in which every value keeps its own scale and zero point.

    It ends where the window ends. It starts earlier where the format cannot start a scale: FP8 blocks at
    multiples of 16 x 128, NVFP4 at multiples of 16 inputs. The result's shape tells by how much.
    """
    if window == Window.whole(*weight.shape):
        return weight
    weight.validate()
    if isinstance(weight, Int4Weight):
        return _cut_int4(weight, *window)
    if isinstance(weight, Fp8Weight):
        block = weight.block_rows, weight.block_columns
        return fp8_weight(lambda part: weight.codes[part].contiguous(), weight.scales, block, window)
    assert isinstance(weight, Nvfp4Weight)
    rows, columns = window.rows, _starting_on(window.columns, GROUP)
    codes, scales = _nibbles(weight.codes[rows], columns), weight.scales[rows, units(columns, GROUP)]
    return replace(weight, codes=codes, scales=scales.contiguous(), in_features=length(columns))


def int4_weight(codes: Tensor, scales: Tensor, zeros: Tensor | None, index: Tensor, size: int) -> Int4Weight:
    """The form that kernels are fastest with, given each input's group, of at most `size` inputs."""
    k, index = len(index), index.long()
    codes = codes[:, : ceil_div(k, 2)].contiguous()
    if zeros is not None and (zeros == MIDPOINT).all():
        zeros = None

    def made(groups: Tensor, size: int, index: Tensor | None) -> Int4Weight:
        def kept(values: Tensor) -> Tensor:
            return pad_to(values[:, groups], 1, ceil_div(k, size)).contiguous()

        return Int4Weight(codes, kept(scales), k, size, None if zeros is None else kept(zeros), index)

    places = torch.arange(k, device=index.device)
    for run in (min(size, k), *(run for run in GROUP_SIZES if run < size)):
        if torch.equal(index, index[::run][places // run]):
            return made(index[::run], run, None)
    if scales.shape[1] == ceil_div(k, size):
        return made(places[: scales.shape[1]], size, index.int())
    # A shard of act-order has a few inputs of every group. Packing pads each group, and small ones least.
    groups, index = index.unique(return_inverse=True)
    return made(groups, min(GROUP_SIZES[-1], k // len(groups)), index.int())


def fp8_weight(
    read_codes: Callable[[Window], Tensor], scales: Tensor, block: tuple[int, int], window: Window
) -> Fp8Weight:
    """What `cut` gives, from all the scales and only the codes that are needed."""
    columns, width, along_k = _blocks(window.columns, block[1], TILE)
    rows, height, along_n = _blocks(window.rows, block[0], STRIP if along_k[1:] else 1)
    codes = read_codes(Window(rows, columns))
    return Fp8Weight(codes, scales[along_n][:, along_k].to(codes.device), height, width)


def _cut_int4(weight: Int4Weight, rows: slice, columns: slice) -> Int4Weight:
    index = weight.group_index
    if index is None:
        index = torch.arange(weight.in_features, device=weight.codes.device) // weight.group_size
    zeros = None if weight.zeros is None else weight.zeros[rows]
    codes = _nibbles(weight.codes[rows], columns)
    return int4_weight(codes, weight.scales[rows], zeros, index[columns], weight.group_size)


def _blocks(span: slice, size: int, multiple: int) -> tuple[slice, int, list[int]]:
    """A span that can be stored, the size of its blocks, and the old block that each of them lies in."""
    if length(units(span, size)) == 1:
        return span, size, [span.start // size]
    span = _starting_on(span, multiple)
    step = math.gcd(size, span.start)
    return span, step, [start // size for start in range(span.start, span.stop, step)]


def _starting_on(span: slice, multiple: int) -> slice:
    return slice(span.start - span.start % multiple, span.stop)


def _nibbles(pairs: Tensor, columns: slice) -> Tensor:
    pairs = pairs[:, units(columns, 2)]
    if columns.start % 2 == columns.stop % 2 == 0:
        return pairs.contiguous()
    return join_nibbles(split_nibbles(pairs)[:, columns.start % 2 :][:, : length(columns)])
