"""How compressed-tensors stores each format: its names in the config, and a layer's tensors, both ways.

A new format adds a function that reads a layer, one that writes it, and a row in `STORAGE`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from gemcut.checkpoints.layouts import (
    ACTIVATION_SCALES,
    INDICES,
    INT32,
    INTEGERS,
    WHOLE_WORDS,
    Encoded,
    as_pairs,
    describe_fp8,
    describe_mxfp4,
    describe_nvfp4,
    group_length,
    read_groups,
)
from gemcut.checkpoints.reader import SCALARS, StoredLayer, StoredWeight
from gemcut.checkpoints.shards import StoredTensor
from gemcut.errors import ArgumentError
from gemcut.formats import Fp8Weight, Mxfp4Weight, Nvfp4Weight, kind_of, mxfp4, nvfp4
from gemcut.formats.base import FLOATS, WHOLE_ROW
from gemcut.formats.fp8 import BLOCK
from gemcut.formats.integer import GROUP_SIZES, IntegerWeight
from gemcut.formats.tiles import ceil_div, pad_to
from gemcut.formats.window import Window, length, units


@dataclass(frozen=True)
class Scheme:
    """What a config says of a layer's weight."""

    format: str
    group_size: int = WHOLE_ROW
    symmetric: bool = True
    act_order: bool = False
    block: tuple[int, int] | str = "channel"  # or "tensor"; what shares a scale, where no group does


@dataclass(frozen=True)
class Storage:
    type: Literal["int", "float"]  # the config's `weights.type`
    names: tuple[str, ...]  # the config's `format`; gemcut writes the first
    describe: Callable[[StoredLayer, Scheme], StoredWeight]
    encode: Callable[[Any], Encoded]  # takes the format's `QuantizedWeight`
    group_size: int | None = None  # if it is fixed, it tells the format from others of its type and bits


def _describe_integers(layer: StoredLayer, scheme: Scheme) -> StoredWeight:
    bits = kind_of(scheme.format).code_bits
    kind, per_word = INTEGERS[bits], 32 // bits
    is_packed = "weight_packed" in layer or not layer.holds_bytes()
    if is_packed:
        n, k = layer.take("weight_shape", INDICES, (2,)).read().tolist()
        stored = layer.take("weight_packed", INT32, (n, ceil_div(k, per_word)))
    else:
        stored = layer.take("weight", (torch.int8,), (None, None))
        n, k = stored.shape
    group_size = group_length(scheme.group_size, k)
    groups = ceil_div(k, group_size)

    def take_per_group(part: str, dtypes: tuple[torch.dtype, ...]) -> StoredTensor:
        if scheme.block == "tensor":
            return layer.take(part, dtypes, *SCALARS).view(lambda one: one.reshape(1, 1).expand(n, 1))
        return layer.take(part, dtypes, (n, groups))

    scales, zeros = take_per_group("weight_scale", FLOATS), None
    packs_zeros = is_packed and scheme.block != "tensor"
    if not scheme.symmetric and packs_zeros:
        zeros = layer.take("weight_zero_point", INT32, (ceil_div(n, per_word), groups))
    elif not scheme.symmetric:
        zeros = take_per_group("weight_zero_point", (torch.int8,))
    index = layer.take("weight_g_idx", INDICES, (k,)) if scheme.act_order or "weight_g_idx" in layer else None
    layer.drop(*ACTIVATION_SCALES)

    def read(device: torch.device, window: Window) -> IntegerWeight:
        rows, columns = window
        used, group_index = read_groups(index, group_size, k, columns, device)
        if is_packed:
            codes = as_pairs(stored.read(device, part=(rows, units(columns, per_word))))
        else:
            codes = kind.join(_unsigned(stored.read(device, part=window), kind))
        points = None
        if zeros and packs_zeros:
            words = zeros.read(device, part=(units(rows, per_word), used))
            points = kind.split(as_pairs(words.T))[:, : length(rows)].T
        elif zeros:
            points = _unsigned(zeros.read(device, part=(rows, used)), kind)
        return kind.of(codes, scales.read(device, part=(rows, used)), points, group_index, group_size)

    return layer.weight(kind.format, (n, k), (1, group_size), WHOLE_WORDS, read)


def _unsigned(values: Tensor, kind: type[IntegerWeight]) -> Tensor:
    """int8 in two's complement -> uint8 with the midpoint added."""
    if int(values.min()) < -kind.midpoint or int(values.max()) >= kind.midpoint:
        raise ArgumentError("its values need more than the 4 bits that the config gives; correct `num_bits`")
    return values.view(torch.uint8) + kind.midpoint


def _encode_integers(weight: IntegerWeight) -> Encoded:
    k, size = weight.in_features, weight.group_size
    settings: dict[str, Any] = {"type": "int", "num_bits": weight.code_bits}
    settings.update(symmetric=weight.zeros is None)
    # A row that is exactly one ordinary group stays a group, like the model's other layers.
    if size > k or (size == k and size not in GROUP_SIZES):
        settings.update(strategy="channel")
    else:
        settings.update(strategy="group", group_size=size)
    tensors = {
        "weight_packed": _words(weight.codes),
        "weight_scale": weight.scales,
        "weight_shape": torch.tensor(weight.shape),
    }
    if weight.zeros is not None:
        tensors["weight_zero_point"] = _words(weight.join(weight.zeros.T)).T
    if weight.group_index is not None:
        tensors["weight_g_idx"] = weight.group_index
        settings.update(actorder="group")
    return Encoded(settings, tensors, {})


def _words(pairs: Tensor) -> Tensor:
    """uint8 [r, c] -> int32 [r, ceil(c / 4)]."""
    return pad_to(pairs, 1, 4).reshape(-1).view(torch.int32).view(len(pairs), -1)


def _describe_fp8(layer: StoredLayer, scheme: Scheme) -> StoredWeight:
    return describe_fp8(layer, "weight_scale", scheme.block)


def _encode_fp8(weight: Fp8Weight) -> Encoded:
    block, scales = (weight.block_rows, weight.block_columns), weight.scales
    settings: dict[str, Any] = {"strategy": "block", "block_structure": block}
    if block == weight.shape != (BLOCK, BLOCK):
        settings, scales = {"strategy": "tensor"}, scales.reshape(1)
    elif block == (1, weight.shape[1]):
        settings = {"strategy": "channel"}
    tensors = {"weight": weight.codes, "weight_scale": scales}
    return Encoded({"type": "float", "num_bits": 8, **settings}, tensors, {})


def _describe_nvfp4(layer: StoredLayer, scheme: Scheme) -> StoredWeight:
    return describe_nvfp4(layer, "weight_packed", "weight_global_scale", divides=True)


def _encode_nvfp4(weight: Nvfp4Weight) -> Encoded:
    encoded, divisor = _encode_e2m1(weight, "tensor_group"), weight.global_scale
    if not weight.divides:
        encoded.notes["weight_global_scale"] = f"multiplier={divisor.item()!r}"
        divisor = divisor.cpu().reciprocal()
        if not divisor.isfinite() and weight.global_scale != 0:
            raise ArgumentError("its layer scale is too small to be stored as a divisor")
    encoded.tensors["weight_global_scale"] = divisor.reshape(1)
    return encoded


def _describe_mxfp4(layer: StoredLayer, scheme: Scheme) -> StoredWeight:
    return describe_mxfp4(layer, "weight_packed", "weight_scale")


def _encode_e2m1(weight: Nvfp4Weight | Mxfp4Weight, strategy: str = "group") -> Encoded:
    k, (group,) = weight.in_features, weight.group_sizes
    settings = {"type": "float", "num_bits": 4, "group_size": group, "scale_dtype": str(weight.scales.dtype)}
    tensors = {"weight_packed": weight.codes, "weight_scale": weight.scales}
    notes = {"weight_packed": f"inputs={k}"} if k % 2 else {}
    return Encoded(settings | {"strategy": strategy}, tensors, notes)


# int-quantized spends a byte on each value, and 8-bit weights with 16-bit activations may be naive-quantized.
_INTEGER_NAMES = ("pack-quantized", "int-quantized")
STORAGE = {
    "int4": Storage("int", _INTEGER_NAMES, _describe_integers, _encode_integers),
    "int8": Storage("int", (*_INTEGER_NAMES, "naive-quantized"), _describe_integers, _encode_integers),
    "fp8": Storage("float", ("float-quantized", "naive-quantized"), _describe_fp8, _encode_fp8),
    "nvfp4": Storage("float", ("nvfp4-pack-quantized",), _describe_nvfp4, _encode_nvfp4, nvfp4.GROUP),
    "mxfp4": Storage("float", ("mxfp4-pack-quantized",), _describe_mxfp4, _encode_e2m1, mxfp4.GROUP),
}
