"""The 4-bit floats (E2M1) of NVFP4 and MXFP4: a sign in bit 3, and an index into `MAGNITUDES`."""

from functools import cache

import torch
from torch import Tensor

from gemcut.formats import tiles

MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E2M1_MAX = MAGNITUDES[-1]
E2M1_RMS = 2.9  # of uniformly random codes
# Where the bits of four codes go within 16: mantissa, exponent, exponent, sign of each. Three of the
# codes are then one shift and one mask away from a bfloat16 (kernels/formats/e2m1.cuh).
BIT_PLACES = (6, 7, 8, 15, 3, 4, 5, 12, 0, 1, 2, 9, 13, 14, 10, 11)


def values(pairs: Tensor, k: int) -> Tensor:
    """Codes that are stored two to a byte, as float32 [n, k]."""
    magnitudes = torch.tensor(MAGNITUDES, device=pairs.device)
    return torch.cat((magnitudes, -magnitudes))[tiles.split_nibbles(pairs)[:, :k].int()]


def nearest(sizes: Tensor) -> Tensor:
    """The nearest magnitudes, with ties to even. It overwrites `sizes`, none of which is negative."""
    sizes.clamp_(max=E2M1_MAX)
    spacing = torch.where(sizes < 2, 0.5, torch.where(sizes < 4, 1.0, 2.0))
    return sizes.div_(spacing).round_().mul_(spacing)


def encode(magnitudes: Tensor, negative: Tensor) -> Tensor:
    """Codes, one a byte."""
    indices = torch.bucketize(magnitudes, magnitudes.new_tensor(MAGNITUDES), out_int32=True)
    return indices.to(torch.uint8) | negative.to(torch.uint8) << 3


def pack(pairs: Tensor) -> Tensor:
    return tiles.in_chunks(
        lambda part: _move_bits(tiles.tile_nibbles(tiles.split_nibbles(part)), True), pairs
    )


def unpack(codes: Tensor, n: int, k: int) -> Tensor:
    return tiles.in_chunks(
        lambda part: tiles.join_nibbles(tiles.untile_nibbles(_move_bits(part, False))[:, :k]), codes, 1
    )[:n]


def pack_scales(scales: Tensor, group: int) -> Tensor:
    """Bytes [n, groups]. A tile's record has them by pairs of rows; a word holds both rows' next two."""
    padded = tiles.pad_to(scales, tiles.STRIP, per_tile := tiles.TILE // group)
    by_tile = padded.reshape(len(padded) // tiles.STRIP, 2, 8, -1, per_tile // 2, 2)
    return by_tile.permute(0, 3, 2, 4, 1, 5).flatten(1)


def unpack_scales(records: Tensor, group: int, n: int, k: int) -> Tensor:
    by_row = records.view(len(records), -1, 8, tiles.TILE // group // 2, 2, 2).permute(0, 4, 2, 1, 3, 5)
    return by_row.reshape(len(records) * tiles.STRIP, -1)[:n, : tiles.ceil_div(k, group)].contiguous()


@cache
def _bit_table(packing: bool) -> Tensor:
    words = torch.arange(1 << 16, device="cpu")
    moved = torch.stack([(words >> bit & 1) << place for bit, place in enumerate(BIT_PLACES)]).sum(0)
    return (moved if packing else moved.argsort()).to(torch.int16)


def _move_bits(codes: Tensor, packing: bool) -> Tensor:
    table = _bit_table(packing).to(codes.device)
    return table[codes.view(torch.int16).int() & 0xFFFF].view(torch.uint8)
