"""Quantisation algorithms: a float matrix goes in, and a `QuantizedWeight` comes out."""

from collections.abc import Callable
from importlib import import_module

import torch
from torch import Tensor

from gemcut.errors import ArgumentError
from gemcut.formats import FORMATS, QuantizedWeight, kind_of
from gemcut.formats.base import FLOATS, expect_finite

# Each format's data-free quantiser is `quantize(weight, group_size, symmetric)`, in the module of its name.
QUANTIZERS: dict[str, Callable[..., QuantizedWeight]] = {
    format: import_module(f"{__name__}.{format}").quantize for format in FORMATS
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
