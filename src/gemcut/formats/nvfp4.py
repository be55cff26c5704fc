"""NVFP4: W[n, k] = E2M1 code[n, k] * (E4M3 scale[n, k // 16] times, or over, one layer scale)."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Generator, Tensor

from gemcut.errors import ArgumentError
from gemcut.formats import e2m1, tiles
from gemcut.formats.base import QuantizedWeight, expect, expect_finite, expect_sizes
from gemcut.formats.e2m1 import E2M1_MAX, E2M1_RMS
from gemcut.formats.fp8 import E4M3, to_e4m3
from gemcut.formats.noise import WEIGHT_STD, random_bytes, random_scales
from gemcut.formats.tiles import STRIP, TILE, Layout, Packed, ceil_div
from gemcut.formats.window import Window, cut_nibbles, length, starting_on, units

GROUP = 16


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
        mean_scale = 256.0
        scales = to_e4m3(random_scales(n, ceil_div(k, GROUP), mean_scale, generator))
        divisor = torch.full(
            (), mean_scale * E2M1_RMS / WEIGHT_STD, dtype=torch.float32, device=generator.device
        )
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
        scales = self._true_scales(rows).repeat_interleave(GROUP, 1)[:, : self.in_features]
        return e2m1.values(self.codes[rows], self.in_features) * scales

    def peaks(self) -> Tensor:
        return self._true_scales(slice(None)).abs_().mul_(E2M1_MAX)

    def _cut(self, window: Window) -> Self:
        rows, columns = window.rows, starting_on(window.columns, GROUP)
        codes, scales = cut_nibbles(self.codes[rows], columns), self.scales[rows, units(columns, GROUP)]
        return replace(self, codes=codes, scales=scales.contiguous(), in_features=length(columns))

    def pack(self) -> Packed:
        n, k = self.shape
        records = e2m1.pack_scales(self.scales.view(torch.uint8), GROUP)
        layout = Layout(
            self.format, n, k, (1, GROUP), E4M3, STRIP * TILE // GROUP, GROUP, False, self.divides
        )
        # One per output, so that joined layers keep their own layer scales.
        return Packed(
            layout, e2m1.pack(self.codes), records, tiles.pack_row_scales(self.global_scale.expand(n))
        )

    @classmethod
    def unpack(cls, packed: Packed) -> Self:
        n, k = packed.layout.n, packed.layout.k
        assert packed.row_scales is not None
        scales = e2m1.unpack_scales(packed.scales, GROUP, n, k).view(E4M3)
        global_scale = packed.row_scales.view(torch.float32)[0, 0].clone()
        return cls(e2m1.unpack(packed.codes, n, k), scales, global_scale, k, packed.layout.divides)
