"""int4 and int8: W[n, k] = (code[n, k] - zero[n, g]) * scale[n, g], where g is the group of input k."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Generator, Tensor

from gemcut.errors import ArgumentError
from gemcut.formats import tiles
from gemcut.formats.base import (
    FLOATS,
    WHOLE_ROW,
    QuantizedWeight,
    expect,
    expect_finite,
    expect_sizes,
    gather_rows,
    round_scales,
)
from gemcut.formats.noise import WEIGHT_STD, random_bytes, random_scales
from gemcut.formats.tiles import HALF_TILE, STRIP, TILE, Layout, Packed, ceil_div, pad_to
from gemcut.formats.window import Window

GROUP_SIZES = (128, 64, 32)


@dataclass(frozen=True, eq=False)
class IntegerWeight(QuantizedWeight):
    midpoint: ClassVar[int]  # the zero point of a symmetric weight
    kernel_groups: ClassVar[tuple[int, ...]]  # those that the kernels are built for, the largest first
    fragment_order: ClassVar[str]  # of the axes in formats/tiles.py
    group_sizes = (*reversed(GROUP_SIZES), WHOLE_ROW)
    has_zero_points = True
    row_fields = ("codes", "scales", "zeros")

    codes: Tensor  # uint8, unsigned, as `join` lays them out
    scales: Tensor  # [N, G], G = ceil(K / group_size)
    in_features: int
    group_size: int
    zeros: Tensor | None = None  # uint8 [N, G]; None means `midpoint` throughout
    group_index: Tensor | None = None  # int32 [K] (act-order); None means k // group_size

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.in_features

    @classmethod
    def block_for(cls, n: int, k: int, group_size: int | None) -> tuple[int, int]:
        return 1, k if group_size == WHOLE_ROW else group_size or largest_group(k)

    @staticmethod
    @abstractmethod
    def join(codes: Tensor, /) -> Tensor:
        """[n, k] codes, one a byte, as the field `codes` holds them."""

    @staticmethod
    @abstractmethod
    def split(codes: Tensor, /) -> Tensor:
        """The inverse of `join`, with its padding."""

    @classmethod
    def code_bytes(cls, k: int) -> int:
        return ceil_div(k * cls.code_bits, 8)

    @classmethod
    def of(cls, codes: Tensor, scales: Tensor, zeros: Tensor | None, index: Tensor, size: int) -> Self:
        """The simplest weight with these values: without zero points or a group index, if they add nothing.

        `index` is each input's group, and no group has more than `size` inputs.
        """
        k, index = len(index), index.long()
        codes = codes[:, : cls.code_bytes(k)].contiguous()
        if zeros is not None and (zeros == cls.midpoint).all():
            zeros = None

        def made(groups: Tensor, size: int, index: Tensor | None) -> Any:
            def kept(values: Tensor) -> Tensor:
                return pad_to(values[:, groups], 1, ceil_div(k, size)).contiguous()

            return cls(codes, kept(scales), k, size, None if zeros is None else kept(zeros), index)

        places = torch.arange(k, device=index.device)
        for run in (min(size, k), *(run for run in GROUP_SIZES if run < size)):
            if torch.equal(index, index[::run][places // run]):
                return made(index[::run], run, None)
        if scales.shape[1] == ceil_div(k, size):
            return made(places[: scales.shape[1]], size, index.int())
        # A shard of an act-order weight has a few inputs of every group. Packing pads each group to the group
        # size, so a small size wastes least.
        groups, index = index.unique(return_inverse=True)
        return made(groups, min(GROUP_SIZES[-1], k // len(groups)), index.int())

    @classmethod
    def random(
        cls, n: int, k: int, group_size: int | None, symmetric: bool, dtype: torch.dtype, generator: Generator
    ) -> Self:
        _, size = cls.block_for(n, k, group_size)
        groups, codes, zeros = ceil_div(k, size), random_bytes(n, cls.code_bytes(k), generator), None
        if symmetric:  # the lowest code has no opposite to balance it, so it becomes the midpoint
            for shift in range(0, 8, cls.code_bits):
                codes.add_((codes & (2 * cls.midpoint - 1) << shift) == 0, alpha=cls.midpoint << shift)
        else:
            zeros = (random_bytes(n, groups, generator) & 1) + (cls.midpoint - 1)  # as the codes average
        rms = (cls.midpoint - 0.7 * symmetric) / 3**0.5  # of code - zero
        return cls(
            codes, round_scales(random_scales(n, groups, WEIGHT_STD / rms, generator), dtype), k, size, zeros
        )

    def validate(self) -> None:
        n, k = self.shape
        expect_sizes(n, k, self.group_size)
        groups = ceil_div(k, self.group_size)
        expect("codes", self.codes, (n, self.code_bytes(k)), torch.uint8)
        expect("scales", self.scales, (n, groups), *FLOATS)
        expect_finite("scales", self.peaks())
        if self.zeros is not None:
            expect("zero points", self.zeros, (n, groups), torch.uint8)
            if self.zeros.max() > (top := 2 * self.midpoint - 1):
                raise ArgumentError(f"{self.format} zero points must lie in 0..{top}")
        if self.group_index is not None:
            expect("group index", self.group_index, (k,), torch.int32)
            if self.group_index.min() < 0 or self.group_index.max() >= groups:
                raise ArgumentError(f"the group index must lie in 0..{groups - 1}")

    def dequantize_rows(self, rows: slice) -> Tensor:
        def spread(per_group: Tensor) -> Tensor:
            if self.group_index is not None:
                return per_group[rows].float()[:, self.group_index]
            return per_group[rows].float().repeat_interleave(min(self.group_size, k), 1)[:, :k]

        k = self.in_features
        codes = self.split(self.codes[rows])[:, :k].float()
        return (codes - (self.midpoint if self.zeros is None else spread(self.zeros))) * spread(self.scales)

    def peaks(self) -> Tensor:
        return self.scales.float().abs() * (self.midpoint if self.zeros is None else 2 * self.midpoint - 1)

    def fits_float16(self) -> bool:
        if self.scales.dtype == torch.float16:  # whole multiples of a float16 cannot underflow
            return bool(self.peaks().max() <= torch.finfo(torch.float16).max)
        return super().fits_float16()

    def _cut(self, window: Window) -> Self:
        rows, columns = window
        index = self.group_index
        if index is None:
            index = torch.arange(self.in_features, device=self.codes.device) // self.group_size
        zeros = None if self.zeros is None else self.zeros[rows]
        codes = self._cut_codes(self.codes[rows], columns)
        return self.of(codes, self.scales[rows], zeros, index[columns], self.group_size)

    @staticmethod
    @abstractmethod
    def _cut_codes(codes: Tensor, columns: slice, /) -> Tensor: ...

    @classmethod
    def _take_rows(cls, parts: Sequence[Self], rows: Tensor) -> Self | None:
        taken = super()._take_rows(parts, rows)
        if taken is None or all(part.zeros is None for part in parts):
            return taken
        zeros = [
            torch.full_like(part.scales, cls.midpoint, dtype=torch.uint8)
            if part.zeros is None
            else part.zeros
            for part in parts
        ]
        return replace(taken, zeros=gather_rows(zeros, rows))

    def pack(self) -> Packed:
        """A group's record is 16 scales, then 16 zero points if any."""
        n, k = self.shape
        whole_row = self.scales.shape[1] == 1
        group = TILE if whole_row else largest_group(self.group_size, self.kernel_groups)
        order = groups = None
        if whole_row or (self.group_index is None and self.group_size % group == 0):
            runs = _groups_in_order(k, self.group_size, group, self.codes.device)
        else:
            index = self.group_index
            if index is None:
                index = torch.arange(k, device=self.codes.device) // self.group_size
            order, groups = _sort_by_group(index, group)
            runs = groups

        def tile(stored: Tensor) -> Tensor:
            codes = self.split(stored)
            return self.join(
                tiles.to_fragments(codes if order is None else codes[:, order], self.fragment_order)
            )

        parts = (part[:, runs] for part in (self.scales, self.zeros) if part is not None)
        records = torch.cat(
            [tiles.to_group_records(part, 1 if whole_row else TILE // group) for part in parts], 2
        )
        record_bytes = 0 if whole_row else records.shape[2] * TILE // group
        has_zeros = self.zeros is not None
        layout = Layout(
            self.format, n, k, (1, self.group_size), self.scales.dtype, record_bytes, group, has_zeros
        )
        return Packed(layout, tiles.in_chunks(tile, self.codes), records.flatten(1), None, order, groups)

    @classmethod
    def unpack(cls, packed: Packed) -> Self:
        layout, order, runs = packed.layout, packed.order, packed.groups
        n, k, group_size, device = layout.n, layout.k, layout.block[1], packed.codes.device
        columns: Tensor | slice = slice(k)
        group_index = None
        if order is None or runs is None:
            runs = _groups_in_order(k, group_size, layout.group, device)
        else:
            columns = order.argsort()[-k:]  # padding, at -1, sorts first
            group_index = runs[columns // layout.group]
            if (group_index == torch.arange(k, device=device) // group_size).all():
                group_index = None

        scale_bytes = STRIP * layout.scale_dtype.itemsize
        records = packed.scales.view(len(packed.scales), -1, scale_bytes + STRIP * layout.zeros)

        def gather(part: Tensor, dtype: torch.dtype) -> Tensor:
            per_group = torch.zeros(n, ceil_div(k, group_size), dtype=dtype, device=device)
            per_group[:, runs] = tiles.from_group_records(part, dtype)[:n, : len(runs)]
            return per_group

        def untile(strips: Tensor) -> Tensor:
            return cls.join(tiles.from_fragments(cls.split(strips), cls.fragment_order)[:, columns])

        codes = tiles.in_chunks(untile, packed.codes, 1)
        scales = gather(records[..., :scale_bytes], layout.scale_dtype)
        zeros = gather(records[..., scale_bytes:], torch.uint8) if layout.zeros else None
        return cls(codes[:n], scales, k, group_size, zeros, group_index)


def largest_group(inputs: int, sizes: tuple[int, ...] = GROUP_SIZES) -> int:
    """The largest of the sizes that divides `inputs`, or else the smallest."""
    return next((size for size in sizes if inputs % size == 0), sizes[-1])


def _groups_in_order(k: int, group_size: int, run: int, device: torch.device) -> Tensor:
    """The plain group of each run of columns. A whole row needs one record, however long it is."""
    return torch.arange(0, 1 if group_size >= k else k, run, device=device) // group_size


def _sort_by_group(group_index: Tensor, run: int) -> tuple[Tensor, Tensor]:
    """Makes each group's inputs adjacent, padded to whole runs. Returns `Packed.order` and `.groups`."""
    sorted_groups, inputs = group_index.long().sort(stable=True)
    sizes = torch.bincount(sorted_groups)
    padding = -sizes % run
    columns = torch.arange(len(inputs), device=inputs.device) + (padding.cumsum(0) - padding)[sorted_groups]
    groups = torch.repeat_interleave((sizes + padding) // run)
    order = inputs.new_full((ceil_div(len(groups) * run, HALF_TILE) * HALF_TILE,), -1)
    order[columns] = inputs
    return order.int(), groups.int()
