"""Quantises a weight again after a change, such as a merged adapter, so that the change survives.

A fine-tune moves most weights by far less than a 4-bit step, and round-to-nearest would put them all back.
Stochastic rounding keeps the change on average: a weight moves a whole step, with a matching probability.
"""

from dataclasses import replace

import torch
from torch import Generator, Tensor

from gemcut import formats
from gemcut.formats import QuantizedWeight, tiles
from gemcut.formats.base import WHOLE_ROW
from gemcut.formats.tiles import Packed
from gemcut.quantizers import quantize

ENOUGH_KEPT = 0.9  # of the change; round-to-nearest adds less noise, so it is preferred while it keeps this


def requantize(packed: Packed, values: Tensor, generator: Generator) -> QuantizedWeight:
    """A weight in the format and settings of `packed`, for `values`, its changed float32 matrix."""
    layout, old = packed.layout, formats.unpack(packed)
    own = (layout.block[1], WHOLE_ROW if layout.block[1] >= layout.k else None)
    group_size = next((size for size in own if size in old.group_sizes), None)
    # The scales keep their type, and so the layer keeps the layout of those that it is fused with.
    in_half = layout.scale_dtype == torch.float16 and layout.fits_float16
    nearest = quantize(values.half() if in_half else values, layout.format, group_size, not layout.zeros)
    if old.code_bits > 4 or _share_kept(old, nearest, values) >= ENOUGH_KEPT:
        return nearest
    codes = [_round_stochastically(old, rows, values[rows], generator) for rows in tiles.row_chunks(values)]
    return replace(old, codes=torch.cat(codes))  # type: ignore[type-var]


def _share_kept(old: QuantizedWeight, new: QuantizedWeight, values: Tensor) -> float:
    """The projection of the change that was made on the change that was wanted."""
    kept = wanted = values.new_zeros(())
    for rows in tiles.row_chunks(values):
        before = old.dequantize_rows(rows)
        change = values[rows] - before
        kept, wanted = (
            kept + (change * (new.dequantize_rows(rows) - before)).sum(),
            wanted + change.square().sum(),
        )
    return float(kept / wanted) if wanted else 0.0


def _round_stochastically(old: QuantizedWeight, rows: slice, values: Tensor, generator: Generator) -> Tensor:
    """4-bit codes under the old scales. Dequantising each of the 16 codes finds every value's neighbours."""
    below, above = torch.full_like(values, torch.inf), torch.full_like(values, torch.inf)  # distances
    lower, upper = (torch.zeros_like(values, dtype=torch.uint8) for _ in range(2))
    for code in range(16):
        uniform = old.codes.new_full((), code | code << 4).expand_as(old.codes)
        gap = values - replace(old, codes=uniform).dequantize_rows(rows)  # type: ignore[type-var]
        for distance, nearest, side in ((below, lower, gap), (above, upper, -gap)):
            closer = (side >= 0) & (side < distance)
            distance.copy_(side.where(closer, distance))
            nearest.masked_fill_(closer, code)
    draws = torch.rand(values.shape, generator=generator, device=values.device)
    goes_up = below.isinf() | (draws * (below + above) < below)  # past either end there is one neighbour
    return tiles.join_nibbles(upper.where(goes_up, lower))
