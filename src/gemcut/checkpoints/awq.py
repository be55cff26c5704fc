"""AWQ in its GEMM layout, as AutoAWQ writes it."""

import torch
from torch import Tensor

from gemcut.checkpoints.layouts import INT32, WHOLE_WORDS, fields, group_length, read_groups
from gemcut.checkpoints.reader import Reader, StoredLayer, StoredWeight
from gemcut.checkpoints.settings import Settings
from gemcut.formats import Int4Weight
from gemcut.formats.base import FLOATS
from gemcut.formats.tiles import ceil_div, join_nibbles, row_chunks
from gemcut.formats.window import Window, length, units

_KEYS = (
    "bits", "checkpoint_format", "data_type", "desc_act", "dynamic", "format", "group_size", "pack_dtype",
    "q_group_size", "sym", "version", "w_bit", "zero_point",
)  # fmt: skip


class AwqReader(Reader):
    """`modules_to_not_convert` is not consulted: a layer that is left plain has no `qweight`."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.group_size = _group_size(settings, 128)
        self.overrides = {
            pattern: _group_size(entry, self.group_size)
            for pattern, entry in settings.sections("dynamic").items()
        }
        self.has_zeros = settings.get("zero_point", bool, True)

    def is_quantized(self, layer: StoredLayer) -> bool:
        return "qweight" in layer or "qzeros" in layer

    def describe(self, layer: StoredLayer) -> StoredWeight:
        named = [self.overrides[key] for key in self.settings.dynamic_keys(layer.name)]
        return layer.describe_by_fit(
            lambda layer, size: describe_awq(layer, size, self.has_zeros),
            [*named, self.group_size],
            self.overrides.values(),
        )


def _group_size(settings: Settings, default: int) -> int:
    settings.refuse_other_keys(_KEYS)
    settings.choice("bits", (4,), settings.get("w_bit", int, 4))
    settings.choice("data_type", ("int",), "int")
    settings.choice("pack_dtype", ("int32",), "int32")
    for key in ("version", "format", "checkpoint_format"):
        settings.choice(key, ("gemm",), "gemm")
    if settings.get("backend", str, "").lower().replace("_", "-") == "llm-awq":
        settings.choice("backend", ("autoawq",))  # llm-awq has a layout of its own
    return settings.group_size(settings.get("q_group_size", int, default))


def describe_awq(layer: StoredLayer, group_size: int, has_zeros: bool) -> StoredWeight:
    words = layer.take("qweight", INT32, (None, None))
    k, n = words.shape[0], 8 * words.shape[1]
    group_size = group_length(group_size, k)
    groups = ceil_div(k, group_size)
    scales = layer.take("scales", FLOATS, (groups, n))
    zeros = layer.take("qzeros", INT32, (groups, n // 8)) if has_zeros or "qzeros" in layer else None

    def read(device: torch.device, window: Window) -> Int4Weight:
        outputs, inputs = window
        used, index = read_groups(None, group_size, k, inputs, device)
        stored = words.read(device, part=(inputs, units(outputs, 8)))
        codes = stored.new_empty(length(outputs), ceil_div(length(inputs), 2), dtype=torch.uint8)
        for rows in row_chunks(codes):
            codes[rows] = join_nibbles(_by_output(stored[:, units(rows, 8)]))
        points = _by_output(zeros.read(device, part=(used, units(outputs, 8)))) if zeros else None
        return Int4Weight.of(codes, scales.read(device, part=(used, outputs)).T, points, index, group_size)

    return layer.weight("int4", (n, k), (1, group_size), WHOLE_WORDS, read)


def _by_output(words: Tensor) -> Tensor:
    """int32 [r, c] -> uint8 [8c, r]. A word holds its four even outputs, then its four odd ones."""
    return fields(words.contiguous()).view(len(words), -1, 2, 4).permute(1, 3, 2, 0).reshape(-1, len(words))
