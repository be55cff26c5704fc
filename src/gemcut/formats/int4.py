"""int4: W[n, k] = (code[n, k] - zero[n, g]) * scale[n, g], where g is the group of input k."""

from dataclasses import dataclass
from typing import ClassVar, Self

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
    round_scales,
)
from gemcut.formats.noise import WEIGHT_STD, random_bytes, random_scales
from gemcut.formats.tiles import HALF_TILE, STRIP, TILE, Layout, Packed, ceil_div

GROUP_SIZES = (128, 64, 32)
MIDPOINT = 8  # the zero point of a symmetric weight
# Shares of a group's range that the quantiser tries to cover.
CLIPS = (1.06, 1.03, 1.0, 0.98, 0.96, 0.94, 0.92, 0.9, 0.87, 0.84)


@dataclass(frozen=True, eq=False)
class Int4Weight(QuantizedWeight):
    format: ClassVar[str] = "int4"

    codes: Tensor  # uint8 [N, ceil(K / 2)], the even input in the low nibble
    scales: Tensor  # [N, G], G = ceil(K / group_size)
    in_features: int
    group_size: int
    zeros: Tensor | None = None  # uint8 [N, G]; None means 8 throughout
    group_index: Tensor | None = None  # int32 [K] (act-order); None means k // group_size

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.in_features

    @classmethod
    def quantize(
        cls, weight: Tensor, group_size: int | None, symmetric: bool, clips: tuple[float, ...] = CLIPS
    ) -> Self:
        k = weight.shape[1]
        group_size = _group_length(group_size, k)
        chunks = [_round(weight[rows], group_size, symmetric, clips) for rows in tiles.row_chunks(weight)]
        codes, scales, zeros = (torch.cat(parts) for parts in zip(*chunks, strict=True))
        return cls(codes, scales, k, group_size, None if symmetric else zeros)

    @classmethod
    def random(
        cls, n: int, k: int, group_size: int | None, symmetric: bool, dtype: torch.dtype, generator: Generator
    ) -> Self:
        size = _group_length(group_size, k)
        groups, codes, zeros = ceil_div(k, size), random_bytes(n, ceil_div(k, 2), generator), None
        if symmetric:  # -8 has no +8 to balance it, so it becomes 0
            for mask, midpoint in ((0x0F, MIDPOINT), (0xF0, MIDPOINT << 4)):
                codes.add_((codes & mask) == 0, alpha=midpoint)
        else:
            zeros = (random_bytes(n, groups, generator) & 1) + 7  # the codes average 7.5
        rms = 4.2 if symmetric else 4.6  # of code - zero
        return cls(
            codes, round_scales(random_scales(n, groups, WEIGHT_STD / rms, generator), dtype), k, size, zeros
        )

    def validate(self) -> None:
        n, k = self.shape
        expect_sizes(n, k, self.group_size)
        groups = ceil_div(k, self.group_size)
        expect("codes", self.codes, (n, ceil_div(k, 2)), torch.uint8)
        expect("scales", self.scales, (n, groups), *FLOATS)
        expect_finite("scales", self.peaks())
        if self.zeros is not None:
            expect("zero points", self.zeros, (n, groups), torch.uint8)
            if self.zeros.max() > 15:
                raise ArgumentError("int4 zero points must lie in 0..15")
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
        codes = tiles.split_nibbles(self.codes[rows])[:, :k].float()
        return (codes - (MIDPOINT if self.zeros is None else spread(self.zeros))) * spread(self.scales)

    def peaks(self) -> Tensor:
        return self.scales.float().abs() * (MIDPOINT if self.zeros is None else 15)

    def fits_float16(self) -> bool:
        if self.scales.dtype == torch.float16:  # whole multiples of a float16 cannot fade
            return bool(self.peaks().max() <= torch.finfo(torch.float16).max)
        return super().fits_float16()

    def pack(self) -> Packed:
        """A group's record is 16 scales, then 16 zero points if any, each as rows 0, 8, 1, 9, ..."""
        n, k = self.shape
        whole_row = self.scales.shape[1] == 1
        group = TILE if whole_row else largest_group(self.group_size)
        order = groups = None
        if whole_row or (self.group_index is None and self.group_size % group == 0):
            runs = _groups_in_order(k, self.group_size, group, self.codes.device)
        else:
            index = self.group_index
            if index is None:
                index = torch.arange(k, device=self.codes.device) // self.group_size
            order, groups = _sort_by_group(index, group)
            runs = groups

        def tile(pairs: Tensor) -> Tensor:
            nibbles = tiles.split_nibbles(pairs)
            return tiles.tile_nibbles(nibbles if order is None else nibbles[:, order])

        def interleave(per_group: Tensor) -> Tensor:
            padded = tiles.pad_to(per_group[:, runs], STRIP, 1 if whole_row else TILE // group)
            by_lane = padded.reshape(-1, 2, 8, padded.shape[1]).permute(0, 3, 2, 1)
            return tiles.as_bytes(by_lane).view(*by_lane.shape[:2], -1)

        records = torch.cat([interleave(part) for part in (self.scales, self.zeros) if part is not None], 2)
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
            by_lane = part.contiguous().view(dtype).unflatten(2, (8, 2))
            per_group = torch.zeros(n, ceil_div(k, group_size), dtype=dtype, device=device)
            per_group[:, runs] = by_lane.permute(0, 3, 2, 1).flatten(0, 2)[:n, : len(runs)]
            return per_group

        codes = tiles.in_chunks(
            lambda strips: tiles.join_nibbles(tiles.untile_nibbles(strips)[:, columns]), packed.codes, 1
        )
        scales = gather(records[..., :scale_bytes], layout.scale_dtype)
        zeros = gather(records[..., scale_bytes:], torch.uint8) if layout.zeros else None
        return cls(codes[:n], scales, k, group_size, zeros, group_index)


def largest_group(inputs: int) -> int:
    """The largest of the kernels' groups that divides `inputs`, or else the smallest."""
    return next((size for size in GROUP_SIZES if inputs % size == 0), GROUP_SIZES[-1])


def _group_length(group_size: int | None, k: int) -> int:
    return k if group_size == WHOLE_ROW else group_size or largest_group(k)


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


def _round(
    weight: Tensor, group_size: int, symmetric: bool, clips: tuple[float, ...]
) -> tuple[Tensor, Tensor, Tensor]:
    """Codes, scales and zero points, with each group at the clipping range that loses least."""
    groups = tiles.pad_to(weight.float(), 1, group_size).reshape(len(weight), -1, group_size)
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
    full_scale = torch.maximum(high, -low) / 7.5 if symmetric else high / 15 - low / 15

    # Large weights matter more than their error says: by plain squared error the search clips too much,
    # and the model is worse than with no search at all.
    sizes = (groups / torch.maximum(high, -low).clamp(min=1e-30)).abs_()
    importance = (1 + sizes / sizes.square().mean(2, keepdim=True).sqrt_().clamp_(min=1e-30)).sqrt_()

    def grid(clip: float | Tensor) -> tuple[Tensor, Tensor]:
        scale = round_scales(full_scale * clip, weight.dtype).float()
        if symmetric:
            return scale, torch.full_like(scale, MIDPOINT)
        return scale, (7.5 - (high / 2 + low / 2) / scale).round().clamp(0, 15)

    def loss(scale: Tensor, zero: Tensor) -> Tensor:
        steps = groups / scale
        error = steps.round().clamp_(-zero, 15 - zero).sub_(steps).mul_(importance)
        return torch.linalg.vector_norm(error, dim=2, keepdim=True) * scale

    best = torch.stack([loss(*grid(clip)) for clip in clips], -1).argmin(-1)
    scale, zero = grid(groups.new_tensor(clips)[best])
    codes = (groups / scale).round_().add_(zero).clamp_(0, 15).to(torch.uint8).flatten(1)
    scales = round_scales(scale[..., 0], weight.dtype)
    return tiles.join_nibbles(codes[:, : weight.shape[1]]), scales, zero[..., 0].to(torch.uint8)
