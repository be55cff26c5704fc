"""Tensor layouts that several producers use, turned into the plain weight types."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemcut.checkpoints.reader import SCALARS, StoredLayer, StoredWeight
from gemcut.checkpoints.shards import StoredTensor
from gemcut.errors import ArgumentError
from gemcut.formats import Fp8Weight, Int4Weight, Int8Weight, Mxfp4Weight, Nvfp4Weight, mxfp4
from gemcut.formats.base import FLOATS, WHOLE_ROW
from gemcut.formats.fp8 import E4M3, fp8_weight
from gemcut.formats.integer import IntegerWeight
from gemcut.formats.nvfp4 import GROUP
from gemcut.formats.tiles import ceil_div, split_nibbles
from gemcut.formats.window import Window, length, units

INTEGERS: dict[int, type[IntegerWeight]] = {4: Int4Weight, 8: Int8Weight}  # by their bits
INT32 = (torch.int32,)
INDICES = (torch.int32, torch.int64)
WHOLE_WORDS = (8, 8)  # producers pack up to eight integers to a word, some along N and some along K
# Activations and the KV cache keep the model's precision, so their scales have no use.
ACTIVATION_SCALES = (
    "input_scale",
    "input_global_scale",
    "input_zero_point",
    "activation_scale",
    "output_scale",
    "output_zero_point",
    "input_scale_ub",
    "qscale_act",
)
CACHE_SCALES = (
    "q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale", "k_zero_point", "v_zero_point", "k_bias",
    "v_bias", "qscale_act",
)  # fmt: skip


class Encoded(NamedTuple):
    """A quantised layer as it is written. The keys of `tensors` and `notes` follow the layer's name."""

    settings: dict[str, Any]  # the config's `weights`
    tensors: dict[str, Tensor]
    notes: dict[str, str]  # for the file's metadata: what the producer's layout has no place for


def as_pairs(words: Tensor) -> Tensor:
    """int32 [r, c] -> uint8 [r, 4c]. Words are little-endian, so the fields keep their order."""
    return words.reshape(-1).view(torch.uint8).view(len(words), -1)


def fields(words: Tensor) -> Tensor:
    """int32 [r, c] -> uint8 [r, 8c], one 4-bit field each."""
    return split_nibbles(as_pairs(words))


def group_length(group_size: int, k: int) -> int:
    return k if group_size == WHOLE_ROW else min(group_size, k)


def read_groups(
    index: StoredTensor | None, size: int, k: int, columns: slice, device: torch.device
) -> tuple[slice, Tensor]:
    """The range of groups that these inputs are in, and each input's group within that range."""
    if index is None:
        values = torch.arange(columns.start, columns.stop, device="cpu") // size
    else:
        values = index.read(dtype=torch.int64, part=(columns,))
    groups, count = slice(int(values.min()), int(values.max()) + 1), ceil_div(k, size)
    if groups.start < 0 or groups.stop > count:
        raise ArgumentError(f"the group index must lie in 0..{count - 1}; fetch the checkpoint again")
    if length(columns) == k:
        groups = slice(0, count)
    return groups, (values - groups.start).to(device)


def describe_fp8(
    layer: StoredLayer, scale_name: str, block: tuple[int, int] | str, divides: bool = False
) -> StoredWeight:
    """`block` is the outputs x inputs that share a scale, or "tensor", or "channel"."""
    codes = layer.take("weight", (E4M3,), (None, None))
    n, k = codes.shape
    dtypes = (*FLOATS, torch.float8_e8m0fnu, torch.uint8)  # a byte is an E8M0 exponent too
    if not isinstance(block, str):
        rows, columns = block
        down, across = ceil_div(n, rows), ceil_div(k, columns)
        scales = layer.take(scale_name, dtypes, (down, across), (down, 1, across, 1))  # as ModelOpt has it
    elif block == "channel":
        rows, columns, scales = 1, k, layer.take(scale_name, dtypes, (n, 1), (n,))
    else:
        rows, columns, scales = n, k, layer.take(scale_name, dtypes, *SCALARS)
    layer.drop(*ACTIVATION_SCALES)

    def read(device: torch.device, window: Window) -> Fp8Weight:
        values = scales.read().reshape(ceil_div(n, rows), -1)
        if values.dtype not in FLOATS:
            values = values.view(torch.float8_e8m0fnu).float()
        if divides:  # the kernels multiply, in float32
            values = values.float().reciprocal()
        return fp8_weight(lambda part: codes.read(device, part=part), values, (rows, columns), window)

    return layer.weight("fp8", (n, k), (rows, columns), (1, 1), read)


def describe_nvfp4(layer: StoredLayer, codes_name: str, global_name: str, divides: bool) -> StoredWeight:
    """A layer scale that multiplies is stored as a divisor, with its exact value noted in the metadata."""
    codes, n, k = _take_e2m1(layer, codes_name)
    scales = layer.take("weight_scale", (E4M3,), (n, ceil_div(k, GROUP)))
    global_scale = layer.take(global_name, FLOATS, *SCALARS)
    layer.drop(*ACTIVATION_SCALES)

    def read(device: torch.device, window: Window) -> Nvfp4Weight:
        value, divide = global_scale.read(dtype=torch.float32).reshape(()), divides
        multiplier = _noted_multiplier(global_scale.note())
        # If another tool has changed the tensor, the metadata's multiplier is stale, and is ignored.
        if divides and torch.equal(multiplier.reciprocal(), value):
            value, divide = multiplier, False
        rows, columns = window
        pairs = codes.read(device, part=(rows, units(columns, 2)))
        steps = scales.read(device, part=(rows, units(columns, GROUP)))
        return Nvfp4Weight(pairs, steps, value.to(device), length(columns), divide)

    return layer.weight("nvfp4", (n, k), (1, GROUP), (1, GROUP), read)


def describe_mxfp4(layer: StoredLayer, codes_name: str, scales_name: str) -> StoredWeight:
    codes, n, k = _take_e2m1(layer, codes_name)
    scales = layer.take(scales_name, (torch.uint8, torch.float8_e8m0fnu), (n, ceil_div(k, mxfp4.GROUP)))
    layer.drop(*ACTIVATION_SCALES)

    def read(device: torch.device, window: Window) -> Mxfp4Weight:
        rows, columns = window
        exponents = scales.mapped().view(torch.uint8)[rows, units(columns, mxfp4.GROUP)]
        pairs = codes.read(device, part=(rows, units(columns, 2)))
        return Mxfp4Weight(pairs, exponents.to(device, copy=True).contiguous(), length(columns))

    return layer.weight("mxfp4", (n, k), (1, mxfp4.GROUP), (1, mxfp4.GROUP), read)


def _take_e2m1(layer: StoredLayer, name: str) -> tuple[StoredTensor, int, int]:
    """The codes, N and K. An odd K has no standard place, so gemcut notes it in the file's metadata."""
    codes = layer.take(name, (torch.uint8,), (None, None))
    n, k = codes.shape[0], 2 * codes.shape[1]
    return codes, n, k - (codes.note() == f"inputs={k - 1}")


def _noted_multiplier(note: str | None) -> Tensor:
    try:
        value = float((note or "").removeprefix("multiplier="))
    except ValueError:
        value = math.nan
    return torch.tensor(value, dtype=torch.float64, device="cpu").float()
