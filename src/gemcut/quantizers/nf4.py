"""Round-to-nearest NF4 with an absmax scale for each block, as bitsandbytes does it."""

import torch
from torch import Tensor

from gemcut.formats import tiles
from gemcut.formats.nf4 import GROUP, VALUES, Nf4Weight


def quantize(weight: Tensor, group_size: int | None, symmetric: bool) -> Nf4Weight:
    chunks = [_round(weight[rows]) for rows in tiles.row_chunks(weight)]
    codes, scales = (torch.cat(parts) for parts in zip(*chunks, strict=True))
    return Nf4Weight(codes, scales, weight.shape[1])


def _round(weight: Tensor) -> tuple[Tensor, Tensor]:
    blocks = tiles.pad_to(weight.float(), 1, GROUP).reshape(len(weight), -1, GROUP)
    scales, values = blocks.abs().amax(2, keepdim=True), blocks.new_tensor(VALUES)
    steps = blocks / scales.where(scales > 0, 1)
    codes = torch.bucketize(steps, (values[:-1] + values[1:]) / 2, out_int32=True).to(torch.uint8)
    return tiles.join_nibbles(codes.flatten(1)[:, : weight.shape[1]]), scales[..., 0]
