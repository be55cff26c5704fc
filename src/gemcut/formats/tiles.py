"""The packed layout that all formats and kernels share. It lives in memory only.

A weight is cut into strips of 16 outputs, and a strip into tiles of 128 inputs; the last tile may
hold 64. A strip's codes are contiguous, in the order in which a warp feeds them to the tensor cores
as the A operand, which is the same for `mma.sync` and `wgmma`. Its scales are a row of records, one
per tile, or a single record where they do not change along K. Every buffer has the strip as its
first axis, so layers are joined or split along N without repacking.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

STRIP = 16
TILE = 128
HALF_TILE = 64
COPY_ALIGNMENT = 16  # bytes; asynchronous copies move multiples of this


@dataclass(frozen=True)
class Layout:
    """All that a kernel must know about packed buffers, and all that undoes the packing."""

    format: str
    n: int
    k: int
    block: tuple[int, int]  # outputs x inputs that share a scale in the plain weight
    scale_dtype: torch.dtype
    record_bytes: int  # from one tile's scales to the next one's; 0 if a strip has one record
    group: int = TILE  # inputs per scale inside a tile
    zeros: bool = False
    divides: bool = False  # the plain layer scale is a divisor
    fits_float16: bool = True


@dataclass(frozen=True, eq=False)
class Packed:
    """A weight as the kernels read it. No buffer is floating-point, so no cast can round one."""

    layout: Layout
    codes: Tensor  # uint8 [strips, bytes]
    scales: Tensor  # uint8 [strips, bytes]
    row_scales: Tensor | None = None  # uint8 [strips, 64]: a float32 for each output
    order: Tensor | None = None  # int32: the input that each stored column holds, -1 for padding
    groups: Tensor | None = None  # int32: the plain group of each run of `layout.group` columns

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def map(self, change: Callable[[Tensor], Tensor]) -> "Packed":
        changed: dict = {name: change(value) for name, value in self.tensors().items()}
        return replace(self, **changed)

    @property
    def columns(self) -> int:
        """Stored inputs, padding included."""
        k = self.layout.k if self.order is None else len(self.order)
        return ceil_div(k, HALF_TILE) * HALF_TILE

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors().values())


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def fp8_row_shapes(rows: int, columns: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """The shapes of the E4M3 codes and the float32 scales that `gemcut_quantize_rows` makes of activations.

    Each tile has a row of scales, which is padded so that it can be copied asynchronously.
    """
    tiles, per_copy = ceil_div(columns, TILE), COPY_ALIGNMENT // 4
    return (rows, tiles * TILE), (tiles, ceil_div(rows, per_copy) * per_copy)


def pad_to(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """Pads with zeros until the two sizes are multiples of `rows` and `columns`."""
    extra = (0, -matrix.shape[1] % columns, 0, -matrix.shape[0] % rows)
    return pad(matrix, extra) if any(extra) else matrix


def as_bytes(records: Tensor) -> Tensor:
    """[strips, ...] of any dtype -> uint8 [strips, bytes], aligned for copying."""
    flat = records.reshape(-1).view(torch.uint8).view(records.shape[0], -1)
    return pad_to(flat, 1, COPY_ALIGNMENT)


def pack_row_scales(scales: Tensor) -> Tensor:
    return as_bytes(pad(scales.float(), (0, -len(scales) % STRIP)).view(-1, STRIP))


def row_chunks(matrix: Tensor, multiple: int = STRIP) -> Iterator[slice]:
    """Cuts the rows so that temporaries stay in the CPU's cache, or small beside a GPU's weights."""
    elements = 1 << (23 if matrix.is_cuda else 19)
    step = max(1, elements // matrix.shape[1] // multiple) * multiple
    return (slice(start, start + step) for start in range(0, matrix.shape[0], step))


def in_chunks(convert: Callable[[Tensor], Tensor], matrix: Tensor, multiple: int = STRIP) -> Tensor:
    return torch.cat([convert(matrix[rows]) for rows in row_chunks(matrix, multiple)])


def split_nibbles(pairs: Tensor) -> Tensor:
    """uint8 [n, c] -> [n, 2c], the low nibble first."""
    return torch.stack((pairs & 15, pairs >> 4), -1).flatten(1)


def join_nibbles(nibbles: Tensor) -> Tensor:
    nibbles = pad_to(nibbles, 1, 2)
    return nibbles[:, ::2] | nibbles[:, 1::2] << 4


# A layout is written as a permutation of these axes, as in einsum:
#     output = 16 s + 8 R + r
#     input  = 64 t + 16 q + 8 j + 2 p + e
# In the q-th MMA of a half tile, lane 4 r + p of the warp holds the pair e in its register 2 j + R.
_PLAIN = "sRrtqjpe"
_SIZES = {"R": 2, "r": 8, "t": -1, "q": 4, "j": 2, "p": 4, "e": 2}
NIBBLE_ORDER = "strpqejR"  # a word for each step, whose nibbles i and i + 4 make up register i


def to_fragments(codes: Tensor, order: str) -> Tensor:
    """Codes, one a byte, [n, k] -> [strips, codes], with their axes in that order."""
    padded = pad_to(codes, STRIP, HALF_TILE)
    return _reordered(padded, len(padded) // STRIP, _PLAIN, order).reshape(len(padded) // STRIP, -1)


def from_fragments(codes: Tensor, order: str) -> Tensor:
    """The inverse of `to_fragments`, with its padding."""
    return _reordered(codes, len(codes), order, _PLAIN).reshape(len(codes) * STRIP, -1)


def _reordered(codes: Tensor, strips: int, source: str, target: str) -> Tensor:
    return codes.reshape(strips, *axis_sizes(source[1:])).permute(*map(source.index, target))


def axis_sizes(axes: str) -> list[int]:
    return [_SIZES[axis] for axis in axes]


def tile_nibbles(nibbles: Tensor, order: str = NIBBLE_ORDER) -> Tensor:
    """4-bit codes, one a byte, [n, k] -> uint8 [strips, bytes]."""
    return join_nibbles(to_fragments(nibbles, order))


def untile_nibbles(codes: Tensor, order: str = NIBBLE_ORDER) -> Tensor:
    return from_fragments(split_nibbles(codes), order)


def to_group_records(per_group: Tensor, multiple: int) -> Tensor:
    """[n, groups] -> uint8 [strips, groups, bytes]: a group's 16 values as outputs 0, 8, 1, 9, ..."""
    padded = pad_to(per_group, STRIP, multiple)
    by_lane = padded.reshape(-1, 2, 8, padded.shape[1]).permute(0, 3, 2, 1)
    return as_bytes(by_lane).view(*by_lane.shape[:2], -1)


def from_group_records(records: Tensor, dtype: torch.dtype) -> Tensor:
    """The inverse of `to_group_records`, with its padding."""
    return records.contiguous().view(dtype).unflatten(2, (8, 2)).permute(0, 3, 2, 1).flatten(0, 2)
