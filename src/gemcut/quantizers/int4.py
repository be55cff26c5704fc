"""Round-to-nearest int4, with a search over clipping ranges for each group."""

import torch
from torch import Tensor

from gemcut.formats import tiles
from gemcut.formats.base import round_scales
from gemcut.formats.int4 import MIDPOINT, Int4Weight

# The clipping ranges to try, as fractions of a group's full range.
CLIPS = (1.06, 1.03, 1.0, 0.98, 0.96, 0.94, 0.92, 0.9, 0.87, 0.84)


def quantize(
    weight: Tensor, group_size: int | None, symmetric: bool, clips: tuple[float, ...] = CLIPS
) -> Int4Weight:
    n, k = weight.shape
    _, size = Int4Weight.block_for(n, k, group_size)
    chunks = [_round(weight[rows], size, symmetric, clips) for rows in tiles.row_chunks(weight)]
    codes, scales, zeros = (torch.cat(parts) for parts in zip(*chunks, strict=True))
    return Int4Weight(codes, scales, k, size, None if symmetric else zeros)


def _round(
    weight: Tensor, group_size: int, symmetric: bool, clips: tuple[float, ...]
) -> tuple[Tensor, Tensor, Tensor]:
    """Codes, scales and zero points, with each group at the clipping range that loses least."""
    groups = tiles.pad_to(weight.float(), 1, group_size).reshape(len(weight), -1, group_size)
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
    full_scale = torch.maximum(high, -low) / 7.5 if symmetric else high / 15 - low / 15

    # The error is weighted by magnitude. With plain squared error the search clips outliers too much, and
    # perplexity is worse than with no search at all.
    sizes = (groups / torch.maximum(high, -low).clamp(min=1e-30)).abs_()
    importance = (1 + sizes / sizes.square().mean(2, keepdim=True).sqrt_().clamp_(min=1e-30)).sqrt_()

    def grid(clip: float | Tensor) -> tuple[Tensor, Tensor]:
        scale = round_scales(full_scale * clip, weight.dtype).float()
        if symmetric:
            return scale, torch.full_like(scale, MIDPOINT)
        return scale, (7.5 - (high / 2 + low / 2) / scale).round().clamp(0, 15)

    def loss(scale: Tensor, zero: Tensor) -> Tensor:
        steps = groups / scale
        error = steps.round().clamp_(-zero, 15 - zero).sub_(steps).mul_(importance)
        return torch.linalg.vector_norm(error, dim=2, keepdim=True) * scale

    best = torch.stack([loss(*grid(clip)) for clip in clips], -1).argmin(-1)
    scale, zero = grid(groups.new_tensor(clips)[best])
    codes = (groups / scale).round_().add_(zero).clamp_(0, 15).to(torch.uint8).flatten(1)
    scales = round_scales(scale[..., 0], weight.dtype)
    return tiles.join_nibbles(codes[:, : weight.shape[1]]), scales, zero[..., 0].to(torch.uint8)
