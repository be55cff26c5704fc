"""bitsandbytes' checkpoints, as transformers saves them: NF4, FP4 and LLM.int8(). NF4 is also written."""

import json
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from gemcut.checkpoints.layouts import Encoded
from gemcut.checkpoints.reader import Reader, StoredLayer, StoredWeight
from gemcut.checkpoints.settings import Settings
from gemcut.checkpoints.shards import StoredTensor
from gemcut.formats import Int8Weight, Nf4Weight
from gemcut.formats.base import FLOATS, dtype_name
from gemcut.formats.nf4 import GROUP, VALUES
from gemcut.formats.tiles import ceil_div, pad_to, split_nibbles
from gemcut.formats.window import Window, length, units

_KEYS = (
    "_load_in_4bit", "_load_in_8bit", "bnb_4bit_compute_dtype", "bnb_4bit_quant_storage",
    "bnb_4bit_quant_type", "bnb_4bit_use_double_quant", "llm_int8_enable_fp32_cpu_offload",
    "llm_int8_has_fp16_weight", "llm_int8_skip_modules", "llm_int8_threshold", "load_in_4bit", "load_in_8bit",
)  # fmt: skip
_PART = re.compile(r"\.weight\.((?:nested_)?(?:absmax|quant_map)|quant_state)(?:\.bitsandbytes__\w+)?$")
_MAX_STATE_BYTES = 4096
_BYTES, _FLOAT32 = (torch.uint8,), (torch.float32,)


class BitsAndBytesReader(Reader):
    """Each layer's tensors describe it fully, so the config serves only to forecast them."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        settings.refuse_other_keys(_KEYS)
        table = settings.choice("bnb_4bit_quant_type", ("nf4", "fp4"), "fp4")
        self.format = "int8" if settings.get("load_in_8bit", bool, False) else table

    def by_layer(self, tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        return {_PART.sub(r".\1", name): tensor for name, tensor in tensors.items()}

    def is_quantized(self, layer: StoredLayer) -> bool:
        return "quant_state" in layer or "absmax" in layer or "SCB" in layer or layer.holds_bytes()

    def describe(self, layer: StoredLayer) -> StoredWeight:
        return _describe_int8(layer) if self.format == "int8" or "SCB" in layer else _describe_4_bits(layer)


def _describe_int8(layer: StoredLayer) -> StoredWeight:
    codes = layer.take("weight", (torch.int8,), (None, None))
    n, k = codes.shape
    peaks = layer.take("SCB", FLOATS, (n,))
    if (order := layer.take_if_present("weight_format", _BYTES, ())) and order.read() != 0:
        raise layer.error("is in one GPU generation's layout; save it again with a recent bitsandbytes")

    def read(device: torch.device, window: Window) -> Int8Weight:
        scales = peaks.read(device, torch.float32, part=(window.rows,))[:, None] / 127
        unsigned = codes.read(device, part=window).view(torch.uint8) ^ Int8Weight.midpoint
        return Int8Weight(unsigned, scales, length(window.columns), length(window.columns))

    return layer.weight("int8", (n, k), (1, k), (1, 1), read)


def _describe_4_bits(layer: StoredLayer) -> StoredWeight:
    """The matrix is flattened first, so a block may run on into the next row. Such a weight is expanded."""
    state = _read_state(layer)
    (n, stored_k), block = state.block("shape"), state.count("blocksize")
    # The bytes may be stored as a float type, for FSDP's sake.
    stored = layer.take("weight", (*_BYTES, *FLOATS), (None, 1))
    if stored.shape[0] != ceil_div(n * stored_k, 2 * stored.dtype.itemsize):
        raise layer.error(f"has {stored.shape[0]} codes, which do not fit {n} x {stored_k}; fetch it again")
    table = layer.take("quant_map", _FLOAT32, (16,)).read()
    scales = _take_scales(layer, state, ceil_div(n * stored_k, block))
    note = (stored.note() or "").removeprefix("inputs=")
    k = int(note) if note.isdecimal() and stored_k - GROUP < int(note) <= stored_k else stored_k

    def expand(device: torch.device, window: Window) -> Tensor:
        codes = split_nibbles(_swap_nibbles(stored.read(device).view(torch.uint8))).flatten()[: n * stored_k]
        values = table.to(device)[codes.int()]
        values *= scales.read(device)[torch.arange(len(values), device=device) // block]
        return values.view(n, stored_k)[window]

    def read(device: torch.device, window: Window) -> Nf4Weight:
        rows, columns = window
        pairs = stored.mapped().view(torch.uint8).view(n, -1)
        codes = _swap_nibbles(pairs[rows, units(columns, 2)].to(device))
        per_group = scales.read(device).view(n, -1)[rows].repeat_interleave(block // GROUP, 1)
        return Nf4Weight(codes, per_group[:, units(columns, GROUP)].contiguous(), length(columns))

    if tuple(table.tolist()) != VALUES:
        return layer.weight("bitsandbytes' FP4", (n, k), (1, block), (1, 1), expand)
    if block % GROUP or stored_k % block:
        return layer.weight(f"NF4 in blocks of {block} over rows of {k}", (n, k), (1, block), (1, 1), expand)
    return layer.weight("nf4", (n, k), (1, GROUP), (1, GROUP), read)


def _read_state(layer: StoredLayer) -> Settings:
    text = layer.take("quant_state", _BYTES, (None,))
    try:
        values = json.loads(bytes(text.read(part=(slice(_MAX_STATE_BYTES),)).tolist()))
    except (ValueError, RecursionError):
        values = None
    if not isinstance(values, dict):
        raise layer.error("has a `quant_state` that is not a JSON object; fetch the checkpoint again")
    return Settings(values, layer.file, f"{text.name}.")


def _take_scales(layer: StoredLayer, state: Settings, count: int) -> StoredTensor:
    """Each block's scale in float32. Double quantisation stores them as 8-bit codes, in blocks too."""
    if "nested_absmax" not in layer:
        return layer.take("absmax", _FLOAT32, (count,))
    block, offset = state.count("nested_blocksize"), state.get("nested_offset", float)
    codes = layer.take("absmax", _BYTES, (count,))
    table = layer.take("nested_quant_map", _FLOAT32, (256,))
    peaks = layer.take("nested_absmax", _FLOAT32, (ceil_div(count, block),))

    def expand() -> Tensor:
        places = torch.arange(count, device="cpu") // block
        return table.read()[codes.read(dtype=torch.int32)] * peaks.read()[places] + offset

    return peaks.derived((count,), expand)


def _swap_nibbles(pairs: Tensor) -> Tensor:
    """bitsandbytes has the even input in the high nibble."""
    return pairs << 4 | pairs >> 4


def encode_nf4(weight: Nf4Weight, dtype: torch.dtype) -> Encoded:
    """Rows are padded to whole blocks, so that no block spans two."""
    codes, k = pad_to(weight.codes, 1, GROUP // 2), weight.in_features
    shape = [len(codes), 2 * codes.shape[1]]
    state = {"quant_type": "nf4", "blocksize": GROUP, "dtype": dtype_name(dtype), "shape": shape}
    tensors = {
        "weight": _swap_nibbles(codes).reshape(-1, 1),
        "weight.absmax": weight.scales.flatten(),
        "weight.quant_map": weight.scales.new_tensor(VALUES),
        "weight.quant_state.bitsandbytes__nf4": codes.new_tensor(list(json.dumps(state).encode())),
    }
    settings = {"type": "nf4", "num_bits": 4, "strategy": "group", "group_size": GROUP}
    return Encoded(settings, tensors, {"weight": f"inputs={k}"} if k % GROUP else {})


def nf4_config(plain: Iterable[str], dtype: torch.dtype) -> dict[str, Any]:
    return {
        "quant_method": "bitsandbytes",
        "load_in_4bit": True,
        "load_in_8bit": False,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_quant_storage": "uint8",
        "bnb_4bit_compute_dtype": dtype_name(dtype),
        "bnb_4bit_use_double_quant": False,  # it would round the scales
        "llm_int8_skip_modules": list(plain),
    }
