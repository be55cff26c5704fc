"""Round-to-nearest NVFP4, in which each group tries two scales."""

import torch
from torch import Tensor

from gemcut.formats import e2m1, tiles
from gemcut.formats.e2m1 import E2M1_MAX
from gemcut.formats.fp8 import E4M3, E4M3_MAX, to_e4m3
from gemcut.formats.nvfp4 import GROUP, Nvfp4Weight


def quantize(
    weight: Tensor, group_size: int | None, symmetric: bool, *, shared_peak: float = 0.0
) -> Nvfp4Weight:
    low, high = torch.aminmax(weight)
    divisor = divisor_for(torch.maximum(high, -low).float().clamp(min=shared_peak))
    chunks = [_round(weight[rows], divisor) for rows in tiles.row_chunks(weight)]
    codes, scales = (torch.cat(parts) for parts in zip(*chunks, strict=True))
    return Nvfp4Weight(codes, scales.view(E4M3), divisor, weight.shape[1], divides=True)


def divisor_for(peak: Tensor) -> Tensor:
    """The layer scale with which the largest code and block scale reach `peak`."""
    return torch.where(peak > 0, E4M3_MAX * E2M1_MAX / peak, 1.0).clamp(max=2.0**100)


def _round(weight: Tensor, divisor: Tensor) -> tuple[Tensor, Tensor]:
    """Codes and scale bytes. E2M1 is coarse near 6, so a group may do better with its peak at 4."""
    groups = tiles.pad_to(weight.float(), 1, GROUP).reshape(len(weight), -1, GROUP) * divisor
    sizes = groups.abs()
    peaks = sizes.amax(2, keepdim=True)

    def nearest(scale: Tensor) -> Tensor:
        return e2m1.nearest(sizes / scale.clamp(min=2**-9))

    def loss(scale: Tensor) -> Tensor:
        return torch.linalg.vector_norm(nearest(scale).mul_(scale).sub_(sizes), dim=2, keepdim=True)

    at_six, at_four = (to_e4m3(peaks / top).float() for top in (E2M1_MAX, 4.0))
    scale = torch.where(loss(at_four) < loss(at_six), at_four, at_six)
    codes = e2m1.encode(nearest(scale), groups < 0).flatten(1)
    return tiles.join_nibbles(codes[:, : weight.shape[1]]), to_e4m3(scale[..., 0]).view(torch.uint8)
