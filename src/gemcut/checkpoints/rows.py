"""Splitting, joining and reordering the outputs of quantised weights, with no value changed."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gemcut.formats import Fp8Weight, Int4Weight, QuantizedWeight
from gemcut.formats.int4 import MIDPOINT
from gemcut.formats.tiles import STRIP


def take_rows(parts: Sequence[QuantizedWeight], rows: Tensor) -> QuantizedWeight | None:
    """The given rows of the parts laid end to end, or None if no one weight can hold them."""
    first: Any = parts[0]
    rows = rows.to(first.codes.device)
    if any(not _compatible(first, part) for part in parts[1:]):
        return None

    def gather(tensors: list[Tensor]) -> Tensor:
        if tensors[0].dtype.itemsize == 1:  # FP8 has few operators of its own
            return torch.cat([tensor.view(torch.uint8) for tensor in tensors])[rows].view(tensors[0].dtype)
        same = len({tensor.dtype for tensor in tensors}) == 1
        return torch.cat([tensor if same else tensor.float() for tensor in tensors])[rows]

    codes, scales = gather([part.codes for part in parts]), gather([_row_scales(part) for part in parts])
    if isinstance(first, Fp8Weight):
        return _fp8_in_blocks(codes, scales, first)
    result: Any = replace(first, codes=codes, scales=scales)
    if any(isinstance(part, Int4Weight) and part.zeros is not None for part in parts):
        result = replace(result, zeros=gather([_zeros(part) for part in parts]))
    return result


def _compatible(a: Any, b: Any) -> bool:
    def same(x: Any, y: Any) -> bool:
        return type(x) is type(y) and (torch.equal(x, y) if isinstance(x, Tensor) else x == y)

    shared = vars(a).keys() - {"codes", "scales", "zeros", "block_rows"}
    return type(a) is type(b) and all(same(getattr(a, name), getattr(b, name)) for name in shared)


def _row_scales(part: Any) -> Tensor:
    if isinstance(part, Fp8Weight):
        return part.scales[torch.arange(len(part.codes), device=part.codes.device) // part.block_rows]
    return part.scales


def _zeros(part: Any) -> Tensor:
    return torch.full_like(part.scales, MIDPOINT, dtype=torch.uint8) if part.zeros is None else part.zeros


def _fp8_in_blocks(codes: Tensor, row_scales: Tensor, like: Fp8Weight) -> Fp8Weight | None:
    """Finds the tallest blocks within which the rows' scales agree."""
    n, k = codes.shape
    edges = (row_scales[1:] != row_scales[:-1]).any(1).nonzero().flatten() + 1
    if like.block_columns >= k:
        block_rows = 1 if len(edges) else n
    elif (block_rows := math.gcd(like.block_rows, *edges.tolist())) % STRIP:
        return None
    return Fp8Weight(codes, row_scales[::block_rows].contiguous(), block_rows, like.block_columns)
