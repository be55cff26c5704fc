"""MXFP4: W[n, k] = E2M1 code[n, k] * 2^(exponent[n, k // 32] - 127)."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Generator, Tensor

from gemcut.errors import ArgumentError
from gemcut.formats import e2m1, tiles
from gemcut.formats.base import expect_finite
from gemcut.formats.blocks import BlockWeight
from gemcut.formats.e2m1 import E2M1_MAX, E2M1_RMS
from gemcut.formats.noise import WEIGHT_STD, random_bytes
from gemcut.formats.tiles import STRIP, TILE, Layout, Packed, ceil_div

GROUP = 32
BIAS = 127
# How far a block's exponent may lie under its output's largest, for the kernels' operands to be exact.
MOST_SPREAD, MOST_FLOAT16_SPREAD = 133, 24
FLOAT16_EXPONENTS = range(BIAS - 23, BIAS + 14)  # with which float16 holds every code
TOP_BYTE = 254  # in a record, stands for the output's largest exponent (kernels/formats/mxfp4.cuh)


@dataclass(frozen=True, eq=False)
class Mxfp4Weight(BlockWeight):
    """`scales` are the biased exponents (E8M0), as uint8."""

    format = "mxfp4"
    state_id = 3
    most_bits = 4.26
    group_sizes = (GROUP,)
    scale_dtype = torch.uint8
    scales_fold_exactly = True
    needs_float16_range = True

    @classmethod
    def random(
        cls, n: int, k: int, group_size: int | None, symmetric: bool, dtype: torch.dtype, generator: Generator
    ) -> Self:
        lower = BIAS + math.floor(math.log2(WEIGHT_STD / E2M1_RMS))
        exponents = (random_bytes(n, ceil_div(k, GROUP), generator) > 74).to(torch.uint8) + lower
        return cls(random_bytes(n, ceil_div(k, 2), generator), exponents, k)

    def validate(self) -> None:
        super().validate()
        expect_finite("scales", self.peaks())
        low, high = self._used_exponents()
        if (spread := int((high - low).max())) > MOST_SPREAD:
            raise ArgumentError(
                f"the MXFP4 scales of one output differ by 2^{spread}, and the kernels hold at most "
                f"2^{MOST_SPREAD}; repair or replace that tensor"
            )

    def _used_exponents(self) -> tuple[Tensor, Tensor]:
        """Each output's smallest and largest, as int32 [n, 1]. Blocks of zeros do not count."""
        words = tiles.pad_to(self.codes, 1, GROUP // 2).reshape(-1).clone().view(torch.int64)
        unused = ~words.bitwise_and_(0x7777777777777777).view(*self.scales.shape, -1).any(2)
        low = self.scales.masked_fill(unused, 255).amin(1, keepdim=True)
        return low.int(), self.scales.masked_fill(unused, 0).amax(1, keepdim=True).int()

    def fits_float16(self) -> bool:
        low, high = self._used_exponents()
        inside = (low >= FLOAT16_EXPONENTS.start) & (high < FLOAT16_EXPONENTS.stop)
        return bool((inside & (high - low <= MOST_FLOAT16_SPREAD)).all())

    def dequantize_rows(self, rows: slice) -> Tensor:
        return e2m1.values(self.codes[rows], self.in_features) * self.spread(powers_of_two(self.scales[rows]))

    def peaks(self) -> Tensor:
        return powers_of_two(self.scales) * E2M1_MAX

    def pack(self) -> Packed:
        """Stores the exponents relative to their row's largest. Only an all-zero block's may be clamped."""
        n, k = self.shape
        low, high = self._used_exponents()
        exponents = self.scales.int()
        top = exponents.amax(1, keepdim=True).clamp(max=high.maximum(low + MOST_FLOAT16_SPREAD))
        relative = exponents.clamp_(low.minimum(top - MOST_FLOAT16_SPREAD), top).sub_(top - TOP_BYTE)
        layout = Layout(self.format, n, k, (1, GROUP), torch.uint8, STRIP * TILE // GROUP, GROUP)
        row_scales = tiles.pack_row_scales(powers_of_two(top.flatten().to(torch.uint8)))
        return Packed(
            layout, e2m1.pack(self.codes), e2m1.pack_scales(relative.to(torch.uint8), GROUP), row_scales
        )

    @classmethod
    def unpack(cls, packed: Packed) -> Self:
        n, k = packed.layout.n, packed.layout.k
        assert packed.row_scales is not None
        top = packed.row_scales.view(torch.int32).reshape(-1, 1)[:n] >> 23  # the float32's own exponent
        exponents = e2m1.unpack_scales(packed.scales, GROUP, n, k) + (top - TOP_BYTE)
        return cls(e2m1.unpack(packed.codes, n, k), exponents.to(torch.uint8), k)


def powers_of_two(exponents: Tensor) -> Tensor:
    """E8M0 bytes as float32. The byte 255 means NaN, and gives infinity here."""
    return (exponents.int() << 23).clamp_(min=1 << 22).view(torch.float32)  # 2^-127 is subnormal
