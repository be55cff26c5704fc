"""FP8: W[n, k] = E4M3 code[n, k] * scale[n // block_rows, k // block_columns]."""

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

E4M3 = torch.float8_e4m3fn
E4M3_MAX = 448.0
BLOCK = 128


@dataclass(frozen=True, eq=False)
class Fp8Weight(QuantizedWeight):
    """One scale per tensor is a block of N x K, and one per channel a block of 1 x K."""

    format: ClassVar[str] = "fp8"

    codes: Tensor  # float8_e4m3fn [N, K]
    scales: Tensor  # [ceil(N / block_rows), ceil(K / block_columns)]
    block_rows: int
    block_columns: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.codes.shape[-1]

    @classmethod
    def quantize(cls, weight: Tensor, block: tuple[int, int] = (BLOCK, BLOCK)) -> Self:
        n, k = weight.shape
        row_peaks = tiles.in_chunks(
            lambda rows: tiles.pad_to(rows, 1, block[1]).unflatten(1, (-1, block[1])).abs().amax(2), weight
        )
        peaks = tiles.pad_to(row_peaks.float(), block[0], 1).unflatten(0, (-1, block[0])).amax(1)
        # bfloat16 whatever the model's type: these scales are too small for float16.
        scales = round_scales(peaks / E4M3_MAX, torch.bfloat16)
        result = cls(torch.empty(n, k, dtype=E4M3, device=weight.device), scales, *block)
        for rows in tiles.row_chunks(weight):
            result.codes[rows] = to_e4m3(weight[rows].float() / result._spread_scales(rows))
        return result

    @classmethod
    def random(
        cls, n: int, k: int, group_size: int | None, symmetric: bool, dtype: torch.dtype, generator: Generator
    ) -> Self:
        rows, columns = (1, k) if group_size == WHOLE_ROW else (BLOCK, BLOCK)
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

    def _spread_scales(self, rows: slice) -> Tensor:
        n, k = self.shape
        blocks = torch.arange(n, device=self.scales.device)[rows] // self.block_rows
        scales = self.scales[blocks].float()
        return scales if self.block_columns >= k else scales.repeat_interleave(self.block_columns, 1)[:, :k]

    def dequantize_rows(self, rows: slice) -> Tensor:
        return self.codes[rows].float() * self._spread_scales(rows)

    def peaks(self) -> Tensor:
        return self.scales.float().abs() * E4M3_MAX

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
            row_scales = tiles.pack_row_scales(self._spread_scales(slice(n))[:, 0])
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
