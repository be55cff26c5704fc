"""compressed-tensors, as llm-compressor and `gemcut.save` write it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gemcut.checkpoints.layouts import (
    ACTIVATION_SCALES,
    INDICES,
    INT32,
    WHOLE_WORDS,
    as_pairs,
    describe_fp8,
    describe_nvfp4,
    fields,
    group_length,
    read_groups,
)
from gemcut.checkpoints.reader import Reader, StoredLayer, StoredWeight
from gemcut.checkpoints.settings import Settings
from gemcut.errors import ArgumentError
from gemcut.formats import Int4Weight
from gemcut.formats.base import FLOATS, WHOLE_ROW
from gemcut.formats.int4 import MIDPOINT, int4_weight
from gemcut.formats.nvfp4 import GROUP
from gemcut.formats.tiles import ceil_div, join_nibbles
from gemcut.formats.window import Window, length, units

# What the config calls each format. FP8 with 16-bit activations goes by a second name.
NAMES = {"int4": "pack-quantized", "fp8": "float-quantized", "nvfp4": "nvfp4-pack-quantized"}
# int-quantized spends a byte on each value.
_FORMATS = {name: format for format, name in NAMES.items()} | {
    "naive-quantized": "fp8",
    "int-quantized": "int4",
}
_LAYER_CLASSES = ("Linear", "Conv1D")
_KEYS = (
    "config_groups", "format", "global_compression_ratio", "quantization_status", "sparsity_config",
    "transform_config", "version",
)  # fmt: skip
_GROUP_KEYS = ("format", "input_activations", "output_activations", "targets", "weights")
_WEIGHT_KEYS = (
    "actorder", "block_structure", "group_size", "num_bits", "observer", "observer_kwargs", "strategy",
    "symmetric", "type", "zp_dtype",
)  # fmt: skip


@dataclass(frozen=True)
class Scheme:
    format: str
    group_size: int = WHOLE_ROW
    symmetric: bool = True
    act_order: bool = False
    block: tuple[int, int] | str = "tensor"


class CompressedTensorsReader(Reader):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        settings.refuse_other_keys(_KEYS)
        settings.section("sparsity_config", {}).choice("format", ("dense",), "dense")
        for transform in settings.section("transform_config", {}).sections("config_groups").values():
            for use in transform.get("apply", list, []):
                # A rotation of the weights is folded into them. One of the activations is not.
                where = Settings({"apply": use}, settings.file, transform.path).section("apply")
                where.choice("location", ("weight_input", "weight_output"))
        self.ignore = settings.names("ignore")
        groups = settings.sections("config_groups").values()
        self.targets: dict[str, list[Scheme]] = {}
        self.schemes: list[Scheme] = []
        for group in groups:
            if group.get("weights", dict, None) is not None:
                self.schemes.append(scheme := _scheme(group, settings))
                for target in group.names("targets"):
                    self.targets.setdefault(target, []).insert(0, scheme)
        self.patterns = [target for target in self.targets if target.startswith("re:")]

    def is_quantized(self, layer: StoredLayer) -> bool:
        return "weight_packed" in layer or "weight_scale" in layer or layer.holds_bytes()

    def describe(self, layer: StoredLayer) -> StoredWeight:
        return layer.describe_by_fit(_describe, self.schemes_for(layer.name), self.schemes)

    def schemes_for(self, name: str) -> list[Scheme]:
        """Those that target a layer, the most specific first: by a name, a pattern, and then a class."""
        classes = ("Embedding", *_LAYER_CLASSES) if "embed_tokens" in name else _LAYER_CLASSES
        targets = (name, *sorted(self._matching("targets", self.patterns, name)), *classes)
        return [scheme for target in targets for scheme in self.targets.get(target, ())]

    def ignores(self, name: str) -> bool:
        return name in self.ignore or bool(self._matching("ignore", self.ignore, name))

    def _matching(self, key: str, entries: list[str], name: str) -> list[str]:
        patterns = (entry for entry in entries if entry.startswith("re:"))
        return [entry for entry in patterns if self.settings.matches(key, entry[3:], name)]


def _describe(layer: StoredLayer, scheme: Scheme) -> StoredWeight:
    if scheme.format == "fp8":
        return describe_fp8(layer, "weight_scale", scheme.block)
    if scheme.format == "nvfp4":
        return describe_nvfp4(layer, "weight_packed", "weight_global_scale", divides=True)
    return _describe_int4(layer, scheme)


def _scheme(group: Settings, config: Settings) -> Scheme:
    weights = group.section("weights")
    group.refuse_other_keys(_GROUP_KEYS)
    weights.refuse_other_keys(_WEIGHT_KEYS)
    kind = weights.choice("type", ("int", "float"), "int")
    bits = weights.choice("num_bits", (4,) if kind == "int" else (4, 8))
    format = "int4" if kind == "int" else "fp8" if bits == 8 else "nvfp4"
    owner = group if group.get("format", str, None) else config
    names = [name for name in _FORMATS if _FORMATS[name] == format]
    owner.choice("format", names if owner is group else [*names, "mixed-precision"], NAMES[format])

    symmetric = weights.get("symmetric", bool, True)
    if format == "int4":
        implied = "group" if weights.group_size(WHOLE_ROW) > 0 else "channel"
        grouped = weights.choice("strategy", ("group", "channel"), implied) == "group"
        order = next((value for key, value in weights.values.items() if key.lower() == "actorder"), None)
        act_order = str(order).lower() in ("group", "dynamic", "true")
        return Scheme(format, weights.group_size() if grouped else WHOLE_ROW, symmetric, act_order)
    if not symmetric:
        raise weights.error("symmetric", f"is false, but {format} has no zero points; use another checkpoint")
    if format == "nvfp4":
        weights.choice("group_size", (GROUP,), GROUP)
        return Scheme(format)
    strategy = weights.choice("strategy", ("tensor", "channel", "block"), "tensor")
    return Scheme(format, block=weights.block("block_structure") if strategy == "block" else strategy)


def _describe_int4(layer: StoredLayer, scheme: Scheme) -> StoredWeight:
    is_packed = "weight_packed" in layer or not layer.holds_bytes()
    if is_packed:
        n, k = layer.take("weight_shape", INDICES, (2,)).read().tolist()
        stored = layer.take("weight_packed", INT32, (n, ceil_div(k, 8)))
    else:
        stored = layer.take("weight", (torch.int8,), (None, None))
        n, k = stored.shape
    group_size = group_length(scheme.group_size, k)
    groups = ceil_div(k, group_size)
    scales, zeros = layer.take("weight_scale", FLOATS, (n, groups)), None
    if not scheme.symmetric:
        dtypes, count = (INT32, ceil_div(n, 8)) if is_packed else ((torch.int8,), n)
        zeros = layer.take("weight_zero_point", dtypes, (count, groups))
    index = layer.take("weight_g_idx", INDICES, (k,)) if scheme.act_order or "weight_g_idx" in layer else None
    layer.drop(*ACTIVATION_SCALES)

    def read(device: torch.device, window: Window) -> Int4Weight:
        rows, columns = window
        used, group_index = read_groups(index, group_size, k, columns, device)
        if is_packed:
            codes, points = as_pairs(stored.read(device, part=(rows, units(columns, 8)))), None
            if zeros:
                points = fields(zeros.read(device, part=(units(rows, 8), used)).T)[:, : length(rows)].T
        else:
            codes = join_nibbles(_unsigned(stored.read(device, part=window)))
            points = _unsigned(zeros.read(device, part=(rows, used))) if zeros else None
        return int4_weight(codes, scales.read(device, part=(rows, used)), points, group_index, group_size)

    return layer.weight("int4", (n, k), (1, group_size), WHOLE_WORDS, read)


def _unsigned(values: Tensor) -> Tensor:
    """int8 in -8..7 -> uint8 in 0..15."""
    if values.min() < -MIDPOINT or values.max() >= MIDPOINT:
        raise ArgumentError("its values need more than the 4 bits that the config gives; correct `num_bits`")
    return (values + MIDPOINT).view(torch.uint8)
