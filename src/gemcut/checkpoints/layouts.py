"""Tensor layouts that several producers use, turned into the plain weight types."""

import math

import torch
from torch import Tensor

from gemcut.checkpoints.reader import SCALARS, StoredLayer, StoredWeight
from gemcut.formats import Fp8Weight, Int4Weight, Nvfp4Weight
from gemcut.formats.base import FLOATS
from gemcut.formats.fp8 import E4M3
from gemcut.formats.int4 import MIDPOINT, WHOLE_ROW
from gemcut.formats.nvfp4 import GROUP
from gemcut.formats.tiles import ceil_div, split_nibbles

INT32 = (torch.int32,)
INDICES = (torch.int32, torch.int64)
# Activations and the KV cache keep the model's precision, so their scales have no use.
ACTIVATION_SCALES = (
    "input_scale",
    "input_global_scale",
    "input_zero_point",
    "activation_scale",
    "output_scale",
    "output_zero_point",
)
CACHE_SCALES = ("q_scale", "k_scale", "v_scale", "kv_scale", "k_zero_point", "v_zero_point", "prob_scale")


def as_pairs(words: Tensor) -> Tensor:
    """int32 [r, c] -> uint8 [r, 4c]. Words are little-endian, so the fields keep their order."""
    return words.reshape(-1).view(torch.uint8).view(len(words), -1)


def fields(words: Tensor) -> Tensor:
    """int32 [r, c] -> uint8 [r, 8c], one 4-bit field each."""
    return split_nibbles(as_pairs(words))


def group_length(group_size: int, k: int) -> int:
    return k if group_size == WHOLE_ROW else min(group_size, k)


def int4_weight(
    codes: Tensor, scales: Tensor, k: int, group_size: int, zeros: Tensor | None, group_index: Tensor | None
) -> Int4Weight:
    """Leaves out zero points and a group index that say nothing, since kernels are faster without."""
    if zeros is not None:
        zeros = None if (zeros == MIDPOINT).all() else zeros.contiguous()
    if group_index is not None:
        in_order = torch.equal(group_index.long(), torch.arange(k, device=codes.device) // group_size)
        # The clamp keeps a 64-bit index that is out of range from wrapping into it.
        group_index = None if in_order else group_index.clamp(-1, k).int()
    codes = codes[:, : ceil_div(k, 2)].contiguous()
    return Int4Weight(codes, scales.contiguous(), k, group_size, zeros, group_index)


def describe_fp8(layer: StoredLayer, scale_name: str, block: tuple[int, int] | str) -> StoredWeight:
    """`block` is the outputs x inputs that share a scale, or "tensor", or "channel"."""
    codes = layer.take("weight", (E4M3,), (None, None))
    n, k = codes.shape
    dtypes = (*FLOATS, torch.float8_e8m0fnu)
    if not isinstance(block, str):
        rows, columns = block
        scales = layer.take(scale_name, dtypes, (ceil_div(n, rows), ceil_div(k, columns)))
    elif block == "channel":
        rows, columns, scales = 1, k, layer.take(scale_name, dtypes, (n, 1), (n,))
    else:
        rows, columns, scales = n, k, layer.take(scale_name, dtypes, *SCALARS)
    layer.drop(*ACTIVATION_SCALES)

    def read(device: torch.device) -> Fp8Weight:
        values = scales.read(device, scales.dtype if scales.dtype in FLOATS else torch.float32)
        return Fp8Weight(codes.read(device), values.reshape(ceil_div(n, rows), -1), rows, columns)

    return layer.weight("fp8", n, k, read)


def describe_nvfp4(layer: StoredLayer, codes_name: str, global_name: str, divides: bool) -> StoredWeight:
    """Two facts have no standard place, so `writer` notes them in the file's metadata."""
    codes = layer.take(codes_name, (torch.uint8,), (None, None))
    n, k = codes.shape[0], 2 * codes.shape[1]
    if codes.note() == f"inputs={k - 1}":
        k -= 1
    scales = layer.take("weight_scale", (E4M3,), (n, ceil_div(k, GROUP)))
    global_scale = layer.take(global_name, FLOATS, *SCALARS)
    layer.drop(*ACTIVATION_SCALES)

    def read(device: torch.device) -> Nvfp4Weight:
        value, divide = global_scale.read(dtype=torch.float32).reshape(()), divides
        multiplier = _noted_multiplier(global_scale.note())
        # A note that outlived an edit of the tensor no longer agrees with it, and is passed over.
        if divides and torch.equal(multiplier.reciprocal(), value):
            value, divide = multiplier, False
        return Nvfp4Weight(codes.read(device), scales.read(device), value.to(device), k, divide)

    return layer.weight("nvfp4", n, k, read)


def _noted_multiplier(note: str | None) -> Tensor:
    try:
        value = float((note or "").removeprefix("multiplier="))
    except ValueError:
        value = math.nan
    return torch.tensor(value, dtype=torch.float64, device="cpu").float()
