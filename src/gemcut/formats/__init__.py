"""Number formats: quantise, dequantise, pack. The reference that the kernels are tested against."""

from dataclasses import replace

import torch
from torch import Generator, Tensor

from gemcut.errors import ArgumentError
from gemcut.formats.base import FLOATS, QuantizedWeight, expect_finite
from gemcut.formats.fp8 import Fp8Weight
from gemcut.formats.int4 import WHOLE_ROW, Int4Weight
from gemcut.formats.nvfp4 import Nvfp4Weight
from gemcut.formats.tiles import Packed

__all__ = [
    "FORMATS",
    "Fp8Weight",
    "Int4Weight",
    "Nvfp4Weight",
    "QuantizedWeight",
    "pack",
    "quantize",
    "random",
    "unpack",
]

FORMATS: dict[str, type[QuantizedWeight]] = {"int4": Int4Weight, "fp8": Fp8Weight, "nvfp4": Nvfp4Weight}


def check_settings(format: str, group_size: int | None, symmetric: bool) -> None:
    """Refuses settings that no weight could take, so that callers can ask before any work."""
    if not isinstance(format, str) or format not in FORMATS:
        raise ArgumentError(f"unknown format {format!r:.80}; choose one of {', '.join(FORMATS)}")
    if format != "int4" and not symmetric:
        raise ArgumentError(f"{format} has no zero points; leave `symmetric` out")
    sizes = {"int4": (32, 64, 128, WHOLE_ROW), "fp8": (128, WHOLE_ROW), "nvfp4": (16,)}[format]
    if group_size is not None and (not isinstance(group_size, int) or group_size not in sizes):
        listed = ", ".join("-1 (a whole row)" if size == WHOLE_ROW else str(size) for size in sizes)
        raise ArgumentError(f"{format} takes no group_size of {group_size!r}; choose from {listed}")


@torch.no_grad()
def quantize(
    weight: Tensor, format: str, group_size: int | None = None, symmetric: bool = True
) -> QuantizedWeight:
    """Quantises an N x K weight on the device that holds it."""
    if not isinstance(weight, Tensor):
        raise ArgumentError(f"the weight must be a torch.Tensor, not {type(weight).__name__}")
    if weight.dim() != 2 or weight.numel() == 0 or weight.dtype not in (*FLOATS, torch.float64):
        raise ArgumentError(
            "the weight must be a floating-point matrix of outputs x inputs, "
            f"not {weight.dtype} of shape {list(weight.shape)}"
        )
    if weight.is_meta:
        raise ArgumentError("the weight is on the meta device and has no values; load it first")
    if group_size == weight.shape[1] and format != "nvfp4":
        group_size = WHOLE_ROW
    check_settings(format, group_size, symmetric)
    expect_finite("weight", weight)
    if format == "int4":
        return Int4Weight.quantize(weight, group_size, symmetric)
    if format == "nvfp4":
        return Nvfp4Weight.quantize(weight)
    if group_size == WHOLE_ROW:
        return Fp8Weight.quantize(weight, (1, weight.shape[1]))
    return Fp8Weight.quantize(weight)


def random(
    shape: tuple[int, int],
    format: str,
    group_size: int | None,
    symmetric: bool,
    dtype: torch.dtype,
    generator: Generator,
) -> QuantizedWeight:
    """A weight like the one that `quantize` makes of a `dtype` matrix, on the generator's device."""
    check_settings(format, group_size, symmetric)
    n, k = shape
    return FORMATS[format].random(
        n, k, WHOLE_ROW if group_size == k else group_size, symmetric, dtype, generator
    )


def pack(weight: QuantizedWeight) -> Packed:
    weight.validate()
    packed = weight.pack().map(Tensor.contiguous)
    return replace(packed, layout=replace(packed.layout, fits_float16=weight.fits_float16()))


def unpack(packed: Packed) -> QuantizedWeight:
    return FORMATS[packed.layout.format].unpack(packed)
