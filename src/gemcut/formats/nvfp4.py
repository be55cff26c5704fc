"""NVFP4: W[n, k] = E2M1 code[n, k] * (E4M3 scale[n, k // 16] times, or over, one layer scale)."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import torch
from torch import Generator, Tensor

from gemcut.errors import ArgumentError
from gemcut.formats import tiles
from gemcut.formats.base import QuantizedWeight, expect, expect_finite, expect_sizes
from gemcut.formats.fp8 import E4M3, to_e4m3
from gemcut.formats.noise import WEIGHT_STD, random_bytes, random_scales
from gemcut.formats.tiles import STRIP, TILE, Layout, Packed, ceil_div
from gemcut.formats.window import Window, cut_nibbles, length, starting_on, units

GROUP = 16
MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E2M1_MAX = MAGNITUDES[-1]
# Where the bits of four codes go within 16: mantissa, exponent, exponent, sign of each. Three of the
# codes are then one shift and one mask away from a bfloat16 (kernels/formats/nvfp4.cuh).
BIT_PLACES = (6, 7, 8, 15, 3, 4, 5, 12, 0, 1, 2, 9, 13, 14, 10, 11)


@dataclass(frozen=True, eq=False)
class Nvfp4Weight(QuantizedWeight):
    format = "nvfp4"
    state_id = 2
    code_bits = 4
    most_bits = 4.5
    group_sizes = (GROUP,)
    has_layer_scale = True
    scales_fold_exactly = True
    unpacks_on_device = False

    codes: Tensor  # uint8 [N, ceil(K / 2)], the even input in the low nibble
    scales: Tensor  # float8_e4m3fn [N, ceil(K / 16)]
    global_scale: Tensor  # float32 []
    in_features: int
    divides: bool  # producers differ, and the reciprocal of a float32 is not exact

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.in_features

    @classmethod
    def block_for(cls, n: int, k: int, group_size: int | None) -> tuple[int, int]:
        return 1, GROUP

    @classmethod
    def scale_extent(cls, n: int, k: int, group_size: int | None) -> tuple[int, int]:
        return n, k  # the layer scale depends on every value

    @classmethod
    def random(
        cls, n: int, k: int, group_size: int | None, symmetric: bool, dtype: torch.dtype, generator: Generator
    ) -> Self:
        mean_scale, rms = 256.0, 2.9  # the RMS of the E2M1 values
        scales = to_e4m3(random_scales(n, ceil_div(k, GROUP), mean_scale, generator))
        divisor = torch.full((), mean_scale * rms / WEIGHT_STD, dtype=torch.float32, device=generator.device)
        return cls(random_bytes(n, ceil_div(k, 2), generator), scales, divisor, k, divides=True)

    def validate(self) -> None:
        n, k = self.shape
        expect_sizes(n, k)
        expect("codes", self.codes, (n, ceil_div(k, 2)), torch.uint8)
        expect("scales", self.scales, (n, ceil_div(k, GROUP)), E4M3)
        expect("layer scale", self.global_scale, (), torch.float32)
        expect_finite("layer scale", self.global_scale)
        expect_finite("scales", self.peaks())
        if self.scales.float().min() < 0:
            raise ArgumentError("an NVFP4 block scale is negative; repair or replace that tensor")

    def _true_scales(self, rows: slice) -> Tensor:
        scales = self.scales[rows].float()
        return scales / self.global_scale if self.divides else scales * self.global_scale

    def dequantize_rows(self, rows: slice) -> Tensor:
        values = torch.tensor(MAGNITUDES, device=self.codes.device)
        codes = tiles.split_nibbles(self.codes[rows])[:, : self.in_features]
        scales = self._true_scales(rows).repeat_interleave(GROUP, 1)[:, : self.in_features]
        return torch.cat((values, -values))[codes.int()] * scales

    def peaks(self) -> Tensor:
        return self._true_scales(slice(None)).abs_().mul_(E2M1_MAX)

    def _cut(self, window: Window) -> Self:
        rows, columns = window.rows, starting_on(window.columns, GROUP)
        codes, scales = cut_nibbles(self.codes[rows], columns), self.scales[rows, units(columns, GROUP)]
        return replace(self, codes=codes, scales=scales.contiguous(), in_features=length(columns))

    def pack(self) -> Packed:
        """A tile's record gives each pair of rows 16 bytes; a word holds both rows' next two scales."""
        n, k = self.shape
        codes = tiles.in_chunks(
            lambda pairs: _move_bits(tiles.tile_nibbles(tiles.split_nibbles(pairs)), True), self.codes
        )
        scales = tiles.pad_to(self.scales.view(torch.uint8), STRIP, TILE // GROUP)
        records = scales.reshape(len(codes), 2, 8, -1, 4, 2).permute(0, 3, 2, 4, 1, 5).flatten(1)
        layout = Layout(
            self.format, n, k, (1, GROUP), E4M3, STRIP * TILE // GROUP, GROUP, False, self.divides
        )
        # One per output, so that joined layers keep their own layer scales.
        return Packed(layout, codes, records, tiles.pack_row_scales(self.global_scale.expand(n)))

    @classmethod
    def unpack(cls, packed: Packed) -> Self:
        n, k, strips = packed.layout.n, packed.layout.k, len(packed.codes)
        assert packed.row_scales is not None
        codes = tiles.in_chunks(
            lambda part: tiles.join_nibbles(tiles.untile_nibbles(_move_bits(part, False))[:, :k]),
            packed.codes,
            1,
        )
        records = packed.scales.view(strips, -1, 8, 4, 2, 2).permute(0, 4, 2, 1, 3, 5)
        scales = records.reshape(strips * STRIP, -1)[:n, : ceil_div(k, GROUP)].contiguous().view(E4M3)
        global_scale = packed.row_scales.view(torch.float32)[0, 0].clone()
        return cls(codes[:n], scales, global_scale, k, packed.layout.divides)


@cache
def _bit_table(packing: bool) -> Tensor:
    words = torch.arange(1 << 16, device="cpu")
    moved = torch.stack([(words >> bit & 1) << place for bit, place in enumerate(BIT_PLACES)]).sum(0)
    return (moved if packing else moved.argsort()).to(torch.int16)


def _move_bits(codes: Tensor, packing: bool) -> Tensor:
    table = _bit_table(packing).to(codes.device)
    return table[codes.view(torch.int16).int() & 0xFFFF].view(torch.uint8)
