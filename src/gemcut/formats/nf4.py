"""NF4, bitsandbytes' format: W[n, k] = VALUES[code[n, k]] * scale[n, k // 64]."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Generator, Tensor

from gemcut.formats import tiles
from gemcut.formats.base import expect_finite
from gemcut.formats.blocks import BlockWeight
from gemcut.formats.noise import WEIGHT_STD, random_bytes, random_scales
from gemcut.formats.tiles import STRIP, TILE, Layout, Packed, ceil_div

GROUP = 64
# Quantiles of the normal distribution, from the QLoRA paper (Dettmers et al., 2023). Each is a float32.
VALUES = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
    -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
    0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023,
    1.0,
)  # fmt: skip
FRAGMENT_ORDER = "strpqjRe"  # a word for each step, whose byte i makes up register i


@dataclass(frozen=True, eq=False)
class Nf4Weight(BlockWeight):
    """`scales` are float32, which holds exactly what bitsandbytes computes from its 8-bit ones."""

    format = "nf4"
    state_id = 4
    most_bits = 4.5
    group_sizes = (GROUP,)
    scale_dtype = torch.float32

    @classmethod
    def random(
        cls, n: int, k: int, group_size: int | None, symmetric: bool, dtype: torch.dtype, generator: Generator
    ) -> Self:
        scales = random_scales(n, ceil_div(k, GROUP), WEIGHT_STD / 0.52, generator)  # the RMS of the values
        scales[:, ::2].neg_()  # since the values' mean is not zero
        return cls(random_bytes(n, ceil_div(k, 2), generator), scales, k)

    def validate(self) -> None:
        super().validate()
        expect_finite("scales", self.scales)

    def dequantize_rows(self, rows: slice) -> Tensor:
        codes = tiles.split_nibbles(self.codes[rows])[:, : self.in_features]
        return self.scales.new_tensor(VALUES)[codes.int()] * self.spread(self.scales[rows])

    def peaks(self) -> Tensor:
        return self.scales.abs()

    def pack(self) -> Packed:
        n, k = self.shape
        codes = tiles.in_chunks(
            lambda pairs: tiles.tile_nibbles(tiles.split_nibbles(pairs), FRAGMENT_ORDER), self.codes
        )
        layout = Layout(self.format, n, k, (1, GROUP), torch.float32, 4 * STRIP * TILE // GROUP, GROUP)
        return Packed(layout, codes, tiles.to_group_records(self.scales, TILE // GROUP).flatten(1))

    @classmethod
    def unpack(cls, packed: Packed) -> Self:
        n, k = packed.layout.n, packed.layout.k
        codes = tiles.in_chunks(
            lambda part: tiles.join_nibbles(tiles.untile_nibbles(part, FRAGMENT_ORDER)[:, :k]),
            packed.codes,
            1,
        )
        scales = tiles.from_group_records(
            packed.scales.view(len(packed.scales), -1, 4 * STRIP), torch.float32
        )
        return cls(codes[:n], scales[:n, : ceil_div(k, GROUP)].contiguous(), k)
