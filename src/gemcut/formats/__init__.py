"""Number formats: dequantise, pack, cut and describe. The reference that the kernels are tested against."""

from dataclasses import replace

import torch
from torch import Generator, Tensor

from gemcut.errors import ArgumentError
from gemcut.formats.base import QuantizedWeight, take_rows
from gemcut.formats.fp8 import Fp8Weight
from gemcut.formats.int4 import Int4Weight
from gemcut.formats.int8 import Int8Weight
from gemcut.formats.mxfp4 import Mxfp4Weight
from gemcut.formats.nf4 import Nf4Weight
from gemcut.formats.nvfp4 import Nvfp4Weight
from gemcut.formats.tiles import Packed

__all__ = [
    "FORMATS",
    "Fp8Weight",
    "Int4Weight",
    "Int8Weight",
    "Mxfp4Weight",
    "Nf4Weight",
    "Nvfp4Weight",
    "QuantizedWeight",
    "kind_of",
    "pack",
    "random",
    "take_rows",
    "unpack",
]

_KINDS: tuple[type[QuantizedWeight], ...] = (
    Int4Weight,
    Fp8Weight,
    Nvfp4Weight,
    Mxfp4Weight,
    Nf4Weight,
    Int8Weight,
)
FORMATS = {kind.format: kind for kind in _KINDS}


def kind_of(format: str) -> type[QuantizedWeight]:
    if not isinstance(format, str) or format not in FORMATS:
        raise ArgumentError(f"unknown format {format!r:.80}; choose one of {', '.join(FORMATS)}")
    return FORMATS[format]


def random(
    shape: tuple[int, int],
    format: str,
    group_size: int | None,
    symmetric: bool,
    dtype: torch.dtype,
    generator: Generator,
) -> QuantizedWeight:
    """A weight like the one that quantising a `dtype` matrix gives, on the generator's device."""
    kind = kind_of(format)
    group_size = kind.whole_row_if(group_size, shape[1])
    kind.check_settings(group_size, symmetric)
    return kind.random(*shape, group_size, symmetric, dtype, generator)


def pack(weight: QuantizedWeight) -> Packed:
    weight.validate()
    packed = weight.pack().map(Tensor.contiguous)
    return replace(packed, layout=replace(packed.layout, fits_float16=weight.fits_float16()))


def unpack(packed: Packed) -> QuantizedWeight:
    return kind_of(packed.layout.format).unpack(packed)
