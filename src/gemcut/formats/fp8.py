"""FP8: W[n, k] = E4M3 code[n, k] * scale[n // block_rows, k // block_columns]."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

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
from gemcut.formats.tiles import HALF_TILE, STRIP, TILE, Layout, Packed, ceil_div
from gemcut.formats.window import Window, length, starting_on, units

E4M3 = torch.float8_e4m3fn
E4M3_MAX = 448.0
BLOCK = 128


@dataclass(frozen=True, eq=False)
class Fp8Weight(QuantizedWeight):
    """One scale per tensor is a block of N x K, and one per channel a block of 1 x K."""

    format = "fp8"
    state_id = 1
    code_bits = 8
    most_bits = 8.125
    group_sizes = (BLOCK, WHOLE_ROW)
    row_fields = ("codes", "scales", "block_rows")

    codes: Tensor  # float8_e4m3fn [N, K]
    scales: Tensor  # [ceil(N / block_rows), ceil(K / block_columns)]
    block_rows: int
    block_columns: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.codes.shape[-1]

    @classmethod
    def block_for(cls, n: int, k: int, group_size: int | None) -> tuple[int, int]:
        return (1, k) if group_size == WHOLE_ROW else (BLOCK, BLOCK)

    @classmethod
    def random(
        cls, n: int, k: int, group_size: int | None, symmetric: bool, dtype: torch.dtype, generator: Generator
    ) -> Self:
        rows, columns = cls.block_for(n, k, group_size)
        # Any sign and mantissa, with four exponents: magnitudes of 2 to 30, whose RMS is 13.5, and no NaN.
        codes = random_bytes(n, k, generator).bitwise_and_(0x9F).bitwise_or_(0x40)
        scales = random_scales(ceil_div(n, rows), ceil_div(k, columns), WEIGHT_STD / 13.5, generator)
        return cls(codes.view(E4M3), round_scales(scales, torch.bfloat16), rows, columns)

    def validate(self) -> None:
        n, k = self.shape
        rows, columns = self.block_rows, self.block_columns
        expect_sizes(n, k, rows, columns)
        expect("codes", self.codes, (n, k), E4M3)
        expect("scales", self.scales, (ceil_div(n, rows), ceil_div(k, columns)), *FLOATS)
        if columns < k and (columns % TILE or (rows < n and rows % STRIP)):
            raise ArgumentError(
                f"FP8 blocks of {rows} x {columns} are not supported; use one scale per tensor or per "
                f"channel, or blocks that are a multiple of {STRIP} x {TILE}"
            )
        expect_finite("scales", self.peaks())
        if (self.codes.view(torch.uint8) & 0x7F).max() == 0x7F:
            raise ArgumentError("there is a NaN in the FP8 codes; repair or replace that tensor")

    def spread_scales(self, rows: slice) -> Tensor:
        n, k = self.shape
        blocks = torch.arange(n, device=self.scales.device)[rows] // self.block_rows
        scales = self.scales[blocks].float()
        return scales if self.block_columns >= k else scales.repeat_interleave(self.block_columns, 1)[:, :k]

    def dequantize_rows(self, rows: slice) -> Tensor:
        return self.codes[rows].float() * self.spread_scales(rows)

    def peaks(self) -> Tensor:
        return self.scales.float().abs() * E4M3_MAX

    def _cut(self, window: Window) -> "Fp8Weight":
        block = self.block_rows, self.block_columns
        return fp8_weight(lambda part: self.codes[part].contiguous(), self.scales, block, window)

    @classmethod
    def _take_rows(cls, parts: Sequence[Self], rows: Tensor) -> Self | None:
        """Gives each output its own row of scales, then finds the tallest blocks within which they agree."""
        first, device = parts[0], rows.device
        codes = gather_rows([part.codes for part in parts], rows)
        scales = gather_rows(
            [part.scales[torch.arange(len(part.codes), device=device) // part.block_rows] for part in parts],
            rows,
        )
        n, k = codes.shape
        edges = (scales[1:] != scales[:-1]).any(1).nonzero().flatten() + 1
        if first.block_columns >= k:
            block_rows = 1 if len(edges) else n
        elif (block_rows := math.gcd(first.block_rows, *edges.tolist())) % STRIP:
            return None
        return cls(codes, scales[::block_rows].contiguous(), block_rows, first.block_columns)

    def pack(self) -> Packed:
        """Codes go as 8 x 16-byte core matrices, which `wgmma` can also read from shared memory.

        Within 16 bytes the inputs run 0, 1, 8, 9, 2, 3, 10, 11, ..., so a lane's four are one word.
        A tile's record is one float32. Scales that do not change along K go with the outputs.
        """
        n, k = self.shape
        device = self.codes.device

        def tile(codes: Tensor) -> Tensor:
            padded = tiles.pad_to(codes, STRIP, HALF_TILE)
            steps = padded.reshape(len(padded) // STRIP, STRIP, -1, 2, 4, 2)
            return steps.permute(0, 2, 1, 4, 3, 5).flatten(1)

        if self.block_columns >= k:
            records, record_bytes = torch.ones(ceil_div(n, STRIP), 1, device=device), 0
            row_scales = tiles.pack_row_scales(self.spread_scales(slice(n))[:, 0])
        else:
            strips = torch.arange(0, n, STRIP, device=device) // self.block_rows
            along_k = torch.arange(0, k, TILE, device=device) // self.block_columns
            records, record_bytes, row_scales = self.scales.float()[strips][:, along_k], 4, None
        block = self.block_rows, self.block_columns
        layout = Layout(self.format, n, k, block, self.scales.dtype, record_bytes)
        codes = tiles.in_chunks(tile, self.codes.view(torch.uint8))
        return Packed(layout, codes, tiles.as_bytes(records), row_scales)

    @classmethod
    def unpack(cls, packed: Packed) -> Self:
        layout = packed.layout
        n, k, (rows, columns) = layout.n, layout.k, layout.block
        strips = len(packed.codes)
        steps = packed.codes.view(strips, -1, STRIP, 4, 2, 2)
        codes = steps.permute(0, 2, 1, 4, 3, 5).reshape(strips * STRIP, -1)[:n, :k]
        if packed.row_scales is not None:
            scales = packed.row_scales.view(torch.float32).reshape(-1, 1)[:n:rows]
        else:
            records = packed.scales.view(torch.float32)
            scales = records[:: ceil_div(rows, STRIP), : ceil_div(k, TILE) : columns // TILE]
        scales = scales.to(layout.scale_dtype, copy=True).contiguous()
        return cls(codes.contiguous().view(E4M3), scales, rows, columns)


def to_e4m3(values: Tensor) -> Tensor:
    return values.clamp(-E4M3_MAX, E4M3_MAX).to(E4M3)  # some torch versions cast an overflow to NaN


def fp8_weight(
    read_codes: Callable[[Window], Tensor], scales: Tensor, block: tuple[int, int], window: Window
) -> Fp8Weight:
    """What `Fp8Weight.cut` gives, from all the scales and only the codes that are needed."""
    columns, width, along_k = _blocks(window.columns, block[1], TILE)
    rows, height, along_n = _blocks(window.rows, block[0], STRIP if along_k[1:] else 1)
    codes = read_codes(Window(rows, columns))
    return Fp8Weight(codes, scales[along_n][:, along_k].to(codes.device), height, width)


def _blocks(span: slice, size: int, multiple: int) -> tuple[slice, int, list[int]]:
    """Cuts one axis: the span widened to start a block, its new block size, and each block's old index."""
    if length(units(span, size)) == 1:
        return span, size, [span.start // size]
    span = starting_on(span, multiple)
    step = math.gcd(size, span.start)
    return span, step, [start // size for start in range(span.start, span.stop, step)]
