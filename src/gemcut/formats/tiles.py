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


# A 16 x 64 half tile as (row / 8, row % 8, k / 16, k / 8 % 2, k / 2 % 4, k % 2), behind the strip
# and with the half tile's index third. Lane 4 * (row % 8) + k / 2 % 4 gets one word per 16 of K,
# whose nibbles i and i + 4 make up register i of the A fragment.
_PLAIN_SHAPE = (2, 8, -1, 4, 2, 4, 2)
_PACKED_SHAPE = (-1, 8, 4, 4, 2, 2, 2)
_TO_PACKED = (0, 3, 2, 6, 4, 7, 5, 1)
_TO_PLAIN = tuple(_TO_PACKED.index(axis) for axis in range(8))


def tile_nibbles(nibbles: Tensor) -> Tensor:
    """4-bit codes, one a byte, [n, k] -> uint8 [strips, bytes] in fragment order."""
    padded = pad_to(nibbles, STRIP, HALF_TILE)
    strips = padded.shape[0] // STRIP
    return join_nibbles(padded.reshape(strips, *_PLAIN_SHAPE).permute(_TO_PACKED).reshape(strips, -1))


def untile_nibbles(codes: Tensor) -> Tensor:
    """The inverse of `tile_nibbles`, with its padding."""
    strips = codes.shape[0]
    return split_nibbles(codes).view(strips, *_PACKED_SHAPE).permute(_TO_PLAIN).reshape(strips * STRIP, -1)
