"""compressed-tensors, as llm-compressor and `gemcut.save` write it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gemcut.checkpoints.layouts import (
    ACTIVATION_SCALES,
    INDICES,
    INT32,
    INTEGERS,
    WHOLE_WORDS,
    as_pairs,
    describe_fp8,
    describe_mxfp4,
    describe_nvfp4,
    group_length,
    read_groups,
)
from gemcut.checkpoints.reader import SCALARS, Reader, StoredLayer, StoredWeight
from gemcut.checkpoints.settings import Settings
from gemcut.checkpoints.shards import StoredTensor
from gemcut.errors import ArgumentError
from gemcut.formats import kind_of, mxfp4, nvfp4
from gemcut.formats.base import FLOATS, WHOLE_ROW
from gemcut.formats.integer import IntegerWeight
from gemcut.formats.tiles import ceil_div
from gemcut.formats.window import Window, length, units

# What the config calls each format; the first name is the one that gemcut writes. int-quantized spends a
# byte on each value, and FP8 with 16-bit activations may be naive-quantized.
_INTEGER_NAMES = ("pack-quantized", "int-quantized")
NAMES = {
    "int4": _INTEGER_NAMES,
    "int8": (*_INTEGER_NAMES, "naive-quantized"),
    "fp8": ("float-quantized", "naive-quantized"),
    "nvfp4": ("nvfp4-pack-quantized",),
    "mxfp4": ("mxfp4-pack-quantized",),
}
_FP4_BY_GROUP = {nvfp4.GROUP: "nvfp4", mxfp4.GROUP: "mxfp4"}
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
    block: tuple[int, int] | str = "channel"  # or "tensor"; what shares a scale, where no group does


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
    if scheme.format == "mxfp4":
        return describe_mxfp4(layer, "weight_packed", "weight_scale")
    return _describe_integers(layer, scheme)


def _scheme(group: Settings, config: Settings) -> Scheme:
    weights = group.section("weights")
    group.refuse_other_keys(_GROUP_KEYS)
    weights.refuse_other_keys(_WEIGHT_KEYS)
    kind = weights.choice("type", ("int", "float"), "int")
    bits = weights.choice("num_bits", (4, 8))
    if kind == "int" or bits == 8:
        format = f"int{bits}" if kind == "int" else "fp8"
    else:
        format = _FP4_BY_GROUP[weights.choice("group_size", _FP4_BY_GROUP, nvfp4.GROUP)]
    owner, names = group if group.get("format", str, None) else config, NAMES[format]
    owner.choice("format", names if owner is group else [*names, "mixed-precision"], names[0])

    symmetric = weights.get("symmetric", bool, True)
    if kind == "int":
        implied = "group" if weights.group_size(WHOLE_ROW) > 0 else "channel"
        strategy = weights.choice("strategy", ("group", "channel", "tensor"), implied)
        order = next((value for key, value in weights.values.items() if key.lower() == "actorder"), None)
        act_order = str(order).lower() in ("group", "dynamic", "true")
        size = weights.group_size() if strategy == "group" else WHOLE_ROW
        return Scheme(format, size, symmetric, act_order, "tensor" if strategy == "tensor" else "channel")
    if not symmetric:
        raise weights.error("symmetric", f"is false, but {format} has no zero points; use another checkpoint")
    if bits == 4:
        return Scheme(format)
    strategy = weights.choice("strategy", ("tensor", "channel", "block"), "tensor")
    return Scheme(format, block=weights.block("block_structure") if strategy == "block" else strategy)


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
