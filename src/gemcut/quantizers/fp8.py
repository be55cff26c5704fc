"""Round-to-nearest FP8, with an absmax scale for each block or row."""

import torch
from torch import Tensor

from gemcut.formats import tiles
from gemcut.formats.base import round_scales
from gemcut.formats.fp8 import E4M3, E4M3_MAX, Fp8Weight, to_e4m3


def quantize(weight: Tensor, group_size: int | None, symmetric: bool) -> Fp8Weight:
    n, k = weight.shape
    height, width = Fp8Weight.block_for(n, k, group_size)
    row_peaks = tiles.in_chunks(
        lambda rows: tiles.pad_to(rows, 1, width).unflatten(1, (-1, width)).abs().amax(2), weight
    )
    peaks = tiles.pad_to(row_peaks.float(), height, 1).unflatten(0, (-1, height)).amax(1)
    # bfloat16 whatever the model's type: these scales are too small for float16.
    scales = round_scales(peaks / E4M3_MAX, torch.bfloat16)
    result = Fp8Weight(torch.empty(n, k, dtype=E4M3, device=weight.device), scales, height, width)
    for rows in tiles.row_chunks(weight):
        result.codes[rows] = to_e4m3(weight[rows].float() / result.spread_scales(rows))
    return result
