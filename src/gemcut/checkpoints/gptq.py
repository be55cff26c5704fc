"""GPTQ, versions 1 and 2, as AutoGPTQ and GPTQModel write it."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gemcut.checkpoints.layouts import (
    INDICES,
    INT32,
    INTEGERS,
    WHOLE_WORDS,
    as_pairs,
    group_length,
    read_groups,
)
from gemcut.checkpoints.reader import Reader, StoredLayer, StoredWeight
from gemcut.checkpoints.settings import Settings
from gemcut.formats.base import FLOATS
from gemcut.formats.integer import IntegerWeight
from gemcut.formats.tiles import ceil_div
from gemcut.formats.window import Window, length, units

HEADS = ("lm_head", "embed_out")
VERSIONS = ("gptq", "gptq_v2")
# Version 1 took one from every zero point by subtracting this from the word, so a zero point of 0
# borrowed from its neighbour. Only adding it to the whole word undoes that.
ONE_IN_EVERY_FIELD = {4: 0x11111111, 8: 0x01010101}
# AutoRound's GPTQ export adds `data_type` and `extra_config`, and repeats the latter as `dynamic`.
_KEYS = (
    "bits", "checkpoint_format", "data_type", "desc_act", "dynamic", "extra_config", "format", "group_size",
    "pack_dtype", "sym",
)  # fmt: skip


@dataclass(frozen=True)
class GptqScheme:
    bits: int
    group_size: int
    symmetric: bool
    act_order: bool
    version: str

    def overridden_by(self, settings: Settings) -> "GptqScheme":
        return GptqScheme(
            settings.choice("bits", INTEGERS, self.bits),
            settings.group_size(self.group_size),
            settings.get("sym", bool, self.symmetric),
            settings.get("desc_act", bool, self.act_order),
            self.version,
        )


class GptqReader(Reader):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        bits = settings.choice("bits", INTEGERS)
        repeated = settings.choice("format", VERSIONS, settings.get("checkpoint_format", str, "gptq"))
        version = settings.choice("checkpoint_format", VERSIONS, repeated)
        if version != repeated:
            raise settings.error("checkpoint_format", "and `format` disagree; delete the one that is wrong")
        self.scheme = _checked(settings, GptqScheme(bits, settings.group_size(), False, False, version))
        self.overrides: dict[str, GptqScheme | None] = {}  # None leaves the layer plain
        for pattern, entry in settings.sections("dynamic").items():
            is_plain = pattern.startswith("-:") or entry.get("bits", int, 4) >= 16
            self.overrides[pattern] = None if is_plain else _checked(entry, self.scheme)

    def file_stems(self) -> list[str]:
        named = self.settings.get("model_file_base_name", str, "model")
        return list(
            dict.fromkeys(["model", named, f"gptq_model-{self.scheme.bits}bit-{self.scheme.group_size}g"])
        )

    def is_quantized(self, layer: StoredLayer) -> bool:
        return "qweight" in layer or "qzeros" in layer

    def describe(self, layer: StoredLayer) -> StoredWeight:
        named = [*filter(None, self.entries(layer.name)), self.scheme]
        if layer.name.rpartition(".")[2] in HEADS:
            named.append(self.head_scheme)
        return layer.describe_by_fit(describe_gptq, named, filter(None, self.overrides.values()))

    @property
    def head_scheme(self) -> GptqScheme:
        """GPTQModel's setting for a head, which a config need not repeat."""
        return replace(self.scheme, bits=8, group_size=32, act_order=False)

    def entries(self, name: str) -> list[GptqScheme | None]:
        """What each pattern of `dynamic` that matches a layer says of it."""
        return [self.overrides[key] for key in self.settings.dynamic_keys(name)]


def _checked(settings: Settings, base: GptqScheme) -> GptqScheme:
    settings.refuse_other_keys(_KEYS)
    settings.choice("pack_dtype", ("int32",), "int32")
    settings.choice("data_type", ("int", "int_sym", "int_asym"), "int")
    for key in ("format", "checkpoint_format"):
        settings.choice(key, (base.version,), base.version)
    return base.overridden_by(settings)


def describe_gptq(layer: StoredLayer, scheme: GptqScheme) -> StoredWeight:
    bits, kind = scheme.bits, INTEGERS[scheme.bits]
    words = layer.take("qweight", INT32, (None, None))
    index = layer.take("g_idx", INDICES, (None,)) if scheme.act_order or "g_idx" in layer else None
    rows, n = words.shape
    k = index.shape[0] if index else rows * 32 // bits
    if rows != ceil_div(k * bits, 32):
        raise layer.error(
            f"has {rows} rows of `qweight`, which do not hold {k} inputs of {bits} bits; "
            "check the config's `bits`, or use another checkpoint of this model"
        )
    group_size = group_length(scheme.group_size, k)
    groups = ceil_div(k, group_size)
    scales = layer.take("scales", FLOATS, (groups, n))
    zeros = layer.take("qzeros", INT32, (groups, ceil_div(n * bits, 32)))

    def read(device: torch.device, window: Window) -> IntegerWeight:
        outputs, inputs = window
        used, group_index = read_groups(index, group_size, k, inputs, device)
        zero_words = zeros.read(device, part=(used, units(outputs, 32 // bits)))
        if scheme.version == "gptq":
            zero_words += ONE_IN_EVERY_FIELD[bits]
        points = kind.split(as_pairs(zero_words))[:, : length(outputs)].T
        codes = as_pairs(words.read(device, part=(units(inputs, 32 // bits), outputs)).T)
        steps = scales.read(device, part=(used, outputs)).T
        if scheme.symmetric:
            _refuse_other_version(layer, points, kind.midpoint, scheme.version)
        return kind.of(codes, steps, points, group_index, group_size)

    return layer.weight(kind.format, (n, k), (1, group_size), WHOLE_WORDS, read)


def _refuse_other_version(layer: StoredLayer, zeros: Tensor, midpoint: int, version: str) -> None:
    """A symmetric layer's zero points are all the midpoint, so there a wrong label shows."""
    other, misread = ("gptq_v2", midpoint + 1) if version == "gptq" else ("gptq", midpoint - 1)
    if (zeros == misread).all():
        raise layer.error(
            f"has the zero points of {other}, but the config says {version}; "
            f"set its `checkpoint_format` to {other} (in AutoRound's, correct `packing_format`)"
        )
