"""What MXFP4 and NF4 share: 4-bit codes from a table, and a scale for each block of a fixed size."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from gemcut.formats.base import QuantizedWeight, expect, expect_sizes
from gemcut.formats.tiles import ceil_div
from gemcut.formats.window import Window, cut_nibbles, length, starting_on, units


@dataclass(frozen=True, eq=False)
class BlockWeight(QuantizedWeight):
    """The block is the only one of `group_sizes`."""

    code_bits = 4
    unpacks_on_device = False
    scale_dtype: ClassVar[torch.dtype]

    codes: Tensor  # uint8 [N, ceil(K / 2)], the even input in the low nibble
    scales: Tensor  # [N, ceil(K / block)]
    in_features: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.in_features

    @classmethod
    def block_for(cls, n: int, k: int, group_size: int | None) -> tuple[int, int]:
        return 1, cls.group_sizes[0]

    def validate(self) -> None:
        n, k = self.shape
        expect_sizes(n, k)
        expect("codes", self.codes, (n, ceil_div(k, 2)), torch.uint8)
        expect("scales", self.scales, (n, ceil_div(k, self.group_sizes[0])), self.scale_dtype)

    def spread(self, per_block: Tensor) -> Tensor:
        return per_block.repeat_interleave(self.group_sizes[0], 1)[:, : self.in_features]

    def _cut(self, window: Window) -> Self:
        (block,) = self.group_sizes
        rows, columns = window.rows, starting_on(window.columns, block)
        codes, scales = cut_nibbles(self.codes[rows], columns), self.scales[rows, units(columns, block)]
        return replace(self, codes=codes, scales=scales.contiguous(), in_features=length(columns))
