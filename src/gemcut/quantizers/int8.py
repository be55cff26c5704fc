"""Round-to-nearest int8. Its steps are too fine for clipping to pay."""

import torch
from torch import Tensor

from gemcut.formats import tiles
from gemcut.formats.base import round_scales
from gemcut.formats.int8 import Int8Weight

# A scale is rounded to 16 bits, by up to 2^-8 of itself. Without this much room that would clip the peak.
_HEADROOM = 1 + 2**-8


def quantize(weight: Tensor, group_size: int | None, symmetric: bool) -> Int8Weight:
    n, k = weight.shape
    _, size = Int8Weight.block_for(n, k, group_size)
    chunks = [_round(weight[rows], size, symmetric) for rows in tiles.row_chunks(weight)]
    codes, scales, zeros = (torch.cat(parts) for parts in zip(*chunks, strict=True))
    return Int8Weight(codes, scales, k, size, None if symmetric else zeros)


def _round(weight: Tensor, group_size: int, symmetric: bool) -> tuple[Tensor, Tensor, Tensor]:
    groups = tiles.pad_to(weight.float(), 1, group_size).reshape(len(weight), -1, group_size)
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
    exact = torch.maximum(high, -low) / 127.5 if symmetric else high / 255 - low / 255
    scales = round_scales(exact * _HEADROOM, weight.dtype)
    zeros = torch.full_like(low, Int8Weight.midpoint) if symmetric else (-low / scales).round().clamp(0, 255)
    codes = (groups / scales).round_().add_(zeros).clamp_(0, 255).to(torch.uint8).flatten(1)
    return codes[:, : weight.shape[1]], scales[..., 0], zeros[..., 0].to(torch.uint8)
