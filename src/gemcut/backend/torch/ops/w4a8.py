"""The reference for W4A8: the operands as its kernels round them. kernels/formats/narrowed.cuh says why."""

from dataclasses import replace

import torch
from torch import Tensor

from gemcut import formats
from gemcut.formats.fp8 import E4M3, E4M3_MAX
from gemcut.formats.tiles import TILE, Packed

_FLOAT16_BITS, _E4M3_BITS = 11, 4  # significant ones


def rounded_weight(packed: Packed) -> Tensor:
    """Float32 [n, k]. It ignores E4M3's subnormals, in which the kernel keeps fewer bits of tiny weights."""
    weight = formats.unpack(packed)
    values = weight.dequantize()
    if packed.layout.group == TILE:
        return values
    if weight.scales_fold_exactly:
        assert packed.row_scales is not None
        last = packed.row_scales.view(torch.float32).reshape(-1, 1)[: len(values)]
        last = 1 / last if packed.layout.divides else last
        return _through_float16((values / last).nan_to_num()) * last
    codes = replace(weight, scales=torch.ones_like(weight.scales)).dequantize()  # type: ignore[type-var]
    scales = (values / codes).nan_to_num()
    return _through_float16(_keep(codes, _FLOAT16_BITS) * _keep(scales, _FLOAT16_BITS))


def rounded_inputs(x: Tensor) -> Tensor:
    """Float32: E4M3 with one scale for each row, as `gemcut_quantize_rows` makes it."""
    peaks = x.float().abs().amax(-1, keepdim=True).clamp(min=2.0**-110)
    codes = (x * (torch.full_like(peaks, E4M3_MAX) / peaks)).clamp(-E4M3_MAX, E4M3_MAX).to(E4M3)
    return codes.float() * (peaks / E4M3_MAX)


def _through_float16(values: Tensor) -> Tensor:
    return _keep(_keep(values, _FLOAT16_BITS), _E4M3_BITS)


def _keep(values: Tensor, bits: int) -> Tensor:
    """Rounds to so many significant bits, ties to even."""
    fractions, exponents = torch.frexp(values)
    return torch.ldexp((fractions * 2**bits).round() / 2**bits, exponents)
