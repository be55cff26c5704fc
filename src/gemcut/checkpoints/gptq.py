"""GPTQ, versions 1 and 2, as AutoGPTQ and GPTQModel write it."""

import torch
from torch import Tensor

from gemcut.checkpoints.layouts import (
    INDICES,
    INT32,
    WHOLE_WORDS,
    as_pairs,
    fields,
    group_length,
    read_groups,
)
from gemcut.checkpoints.reader import Reader, StoredLayer, StoredWeight
from gemcut.checkpoints.settings import Settings
from gemcut.formats import Int4Weight
from gemcut.formats.base import FLOATS
from gemcut.formats.int4 import MIDPOINT, int4_weight
from gemcut.formats.tiles import ceil_div, row_chunks
from gemcut.formats.window import Window, length, units

HEADS = ("lm_head", "embed_out")
VERSIONS = ("gptq", "gptq_v2")
# Version 1 took one from every zero point by subtracting this from the word, so a zero point of 0
# borrowed from its neighbour. Only adding it to the whole word undoes that.
ONE_IN_EVERY_FIELD = {4: 0x11111111, 8: 0x01010101}


class GptqReader(Reader):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        settings.choice("bits", (4,))
        settings.choice("pack_dtype", ("int32",), "int32")
        if settings.get("is_marlin_format", bool, False):
            raise settings.error("is_marlin_format", "is set, and gemcut reads only the plain GPTQ layout")
        repeated = settings.choice("format", VERSIONS, settings.get("checkpoint_format", str, "gptq"))
        self.version = settings.choice("checkpoint_format", VERSIONS, repeated)
        if self.version != repeated:
            raise settings.error("checkpoint_format", "and `format` disagree; delete the one that is wrong")
        self.group_size = settings.group_size()
        self.dynamic = settings.sections("dynamic")

    def file_stems(self) -> list[str]:
        named = self.settings.get("model_file_base_name", str, "model")
        return list(dict.fromkeys(["model", named, f"gptq_model-4bit-{self.group_size}g"]))

    def is_quantized(self, layer: StoredLayer) -> bool:
        return "qweight" in layer or "qzeros" in layer

    def describe(self, layer: StoredLayer) -> StoredWeight:
        override = self.dynamic_entry(layer)
        bits, group_size = override.choice("bits", (4, 8), 4), override.group_size(self.group_size)
        words = layer.take("qweight", INT32, (None, None))
        index = layer.take_if_present("g_idx", INDICES, (None,))
        if index is None and override.get("desc_act", bool, self.settings.get("desc_act", bool, False)):
            raise layer.error("lacks the `g_idx` that `desc_act` calls for; fetch the checkpoint again")
        rows, n = words.shape
        k = index.shape[0] if index else rows * 32 // bits
        if layer.name.rpartition(".")[2] in HEADS and not override.values and rows == ceil_div(k, 4):
            bits, group_size = 8, 32  # GPTQModel's setting for a head, which a config need not repeat
        if rows != ceil_div(k * bits, 32):
            raise layer.error(
                f"has {rows} rows of `qweight`, which do not hold {k} inputs of {bits} bits; "
                "check the config's `bits`, or fetch the checkpoint again"
            )
        group_size = group_length(group_size, k)
        groups = ceil_div(k, group_size)
        scales = layer.take("scales", FLOATS, (groups, n))
        zeros = layer.take("qzeros", INT32, (groups, ceil_div(n * bits, 32)))
        symmetric = override.get("sym", bool, self.settings.get("sym", bool, False))

        def read(device: torch.device, window: Window) -> Int4Weight | Tensor:
            outputs, inputs = window
            used, group_index = read_groups(index, group_size, k, inputs, device)
            zero_words = zeros.read(device, part=(used, units(outputs, 32 // bits)))
            if self.version == "gptq":
                zero_words += ONE_IN_EVERY_FIELD[bits]
            points = (fields if bits == 4 else as_pairs)(zero_words)[:, : length(outputs)].T
            codes = as_pairs(words.read(device, part=(units(inputs, 32 // bits), outputs)).T)
            steps = scales.read(device, part=(used, outputs)).T
            if bits == 8:
                return _expand_bytes(codes[:, : length(inputs)], steps, points, group_index)
            if symmetric:
                self._refuse_other_version(layer, points)
            return int4_weight(codes, steps, points, group_index, group_size)

        return layer.weight(f"int{bits}", n, k, WHOLE_WORDS, read)

    def _refuse_other_version(self, layer: StoredLayer, zeros: Tensor) -> None:
        """A symmetric layer's zero points are all 8, so there a wrong label shows."""
        other, misread = ("gptq_v2", MIDPOINT + 1) if self.version == "gptq" else ("gptq", MIDPOINT - 1)
        if (zeros == misread).all():
            raise layer.error(
                f"has the zero points of {other}, but the config says {self.version}; "
                f"set its `checkpoint_format` to {other}"
            )

    def dynamic_entry(self, layer: StoredLayer) -> Settings:
        """The entry of `dynamic` for this layer: an exclusion wins, and otherwise the first match."""
        matching = [
            pattern
            for pattern in self.dynamic
            if self.settings.matches("dynamic", pattern.removeprefix("+:").removeprefix("-:"), layer.name)
        ]
        if any(pattern.startswith("-:") for pattern in matching):
            raise layer.contradiction("dynamic")
        return self.dynamic[matching[0]] if matching else Settings({}, self.settings.file)


def _expand_bytes(codes: Tensor, scales: Tensor, zeros: Tensor, group_index: Tensor) -> Tensor:
    weight = torch.empty(codes.shape, dtype=torch.float32, device=codes.device)
    for rows in row_chunks(codes):
        weight[rows] = (codes[rows].float() - zeros[rows][:, group_index]) * scales[rows][:, group_index]
    return weight
