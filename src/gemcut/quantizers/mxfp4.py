"""Round-to-nearest MXFP4, in which each block tries two exponents."""

import torch
from torch import Tensor

from gemcut.formats import e2m1, tiles
from gemcut.formats.mxfp4 import (
    BIAS,
    FLOAT16_EXPONENTS,
    GROUP,
    MOST_FLOAT16_SPREAD,
    Mxfp4Weight,
    powers_of_two,
)

LARGEST = 2 * BIAS - 2  # the exponent with which the largest code is still finite


def quantize(weight: Tensor, group_size: int | None, symmetric: bool) -> Mxfp4Weight:
    chunks = [_round(weight[rows]) for rows in tiles.row_chunks(weight)]
    codes, exponents = (torch.cat(parts) for parts in zip(*chunks, strict=True))
    return Mxfp4Weight(codes, exponents, weight.shape[1])


def exponents_to_try(sizes: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The standard's exponent puts a block's peak between 4 and 8, and clips it at 6. The next does not."""
    standard = (sizes.amax(2, keepdim=True).view(torch.int32) >> 23) - 2
    # A far smaller block would keep float16 models off the kernels, and adds nothing to its output.
    lowest = standard.amax(1, keepdim=True) + 1 - MOST_FLOAT16_SPREAD
    lowest.clamp_(min=FLOAT16_EXPONENTS.start if dtype == torch.float16 else 1)
    low = standard.maximum(lowest)
    return low, (low + (low == standard)).clamp_(max=LARGEST)


def _round(weight: Tensor) -> tuple[Tensor, Tensor]:
    blocks = tiles.pad_to(weight.float(), 1, GROUP).reshape(len(weight), -1, GROUP)
    sizes = blocks.abs()

    def loss(exponent: Tensor) -> Tensor:
        steps = sizes / powers_of_two(exponent)
        return torch.linalg.vector_norm(e2m1.nearest(steps.clone()).sub_(steps), dim=2, keepdim=True)

    low, high = exponents_to_try(sizes, weight.dtype)
    exponent = torch.where(2 * loss(high) < loss(low), high, low)  # the losses are in steps
    codes = e2m1.encode(e2m1.nearest(sizes / powers_of_two(exponent)), blocks < 0).flatten(1)
    return tiles.join_nibbles(codes[:, : weight.shape[1]]), exponent[..., 0].to(torch.uint8)
