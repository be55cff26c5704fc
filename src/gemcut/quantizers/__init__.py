"""Quantisation algorithms: a float matrix goes in, and a `QuantizedWeight` comes out."""

from collections.abc import Callable

import torch
from torch import Tensor

from gemcut.errors import ArgumentError
from gemcut.formats import QuantizedWeight, kind_of
from gemcut.formats.base import FLOATS, expect_finite
from gemcut.quantizers import fp8, int4, int8, mxfp4, nf4, nvfp4

# Each format's data-free quantiser. It takes the weight, and a checked group size and `symmetric`.
QUANTIZERS: dict[str, Callable[..., QuantizedWeight]] = {
    "int4": int4.quantize,
    "fp8": fp8.quantize,
    "nvfp4": nvfp4.quantize,
    "mxfp4": mxfp4.quantize,
    "nf4": nf4.quantize,
    "int8": int8.quantize,
}


@torch.no_grad()
def quantize(
    weight: Tensor,
    format: str,
    group_size: int | None = None,
    symmetric: bool = True,
    shared_peak: float = 0.0,
) -> QuantizedWeight:
    """Quantises an N x K weight on the device that holds it.

    A format with a layer scale makes that cover `shared_peak` too, so that several layers get the same one.
    """
    if not isinstance(weight, Tensor):
        raise ArgumentError(f"the weight must be a torch.Tensor, not {type(weight).__name__}")
    if weight.dim() != 2 or weight.numel() == 0 or weight.dtype not in (*FLOATS, torch.float64):
        raise ArgumentError(
            "the weight must be a floating-point matrix of outputs x inputs, "
            f"not {weight.dtype} of shape {list(weight.shape)}"
        )
    if weight.is_meta:
        raise ArgumentError("the weight is on the meta device and has no values; load it first")
    kind = kind_of(format)
    group_size = kind.whole_row_if(group_size, weight.shape[1])
    kind.check_settings(group_size, symmetric)
    expect_finite("weight", weight)
    options = {"shared_peak": shared_peak} if kind.has_layer_scale else {}
    return QUANTIZERS[format](weight, group_size, symmetric, **options)
