"""How a checkpoint stores each layer, going by its config alone. The readers go by its tensors."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch

from gemcut.checkpoints.autoround import AutoRoundReader
from gemcut.checkpoints.awq import AwqReader
from gemcut.checkpoints.block_fp8 import BlockFp8Reader
from gemcut.checkpoints.compressed import CompressedTensorsReader, Scheme
from gemcut.checkpoints.gptq import HEADS, GptqReader
from gemcut.checkpoints.layouts import group_length
from gemcut.checkpoints.modelopt import ALGORITHMS, FP8_BLOCKS, ModelOptReader
from gemcut.checkpoints.reader import Reader
from gemcut.formats import Fp8Weight, Int4Weight, Nvfp4Weight, QuantizedWeight
from gemcut.formats.fp8 import E4M3
from gemcut.formats.tiles import STRIP, ceil_div

# GPTQ and AWQ calibrate on text, so they leave these plain without saying so.
OTHER_MODALITIES = re.compile(r"vision|visual|audio|projector")


@dataclass(frozen=True)
class Forecast:
    scheme: Scheme
    scale_dtype: torch.dtype

    def sample(self, n: int, k: int) -> QuantizedWeight:
        """One strip of a weight that is stored this way. Its values mean nothing."""
        scheme, pairs = self.scheme, torch.zeros(STRIP, ceil_div(k, 2), dtype=torch.uint8)
        if scheme.format == "nvfp4":
            return Nvfp4Weight.random(STRIP, k, None, True, self.scale_dtype, torch.Generator())
        if scheme.format == "fp8":
            block = scheme.block
            rows, columns = {"tensor": (n, k), "channel": (1, k)}[block] if isinstance(block, str) else block
            scales = torch.ones(ceil_div(STRIP, rows), ceil_div(k, columns), dtype=self.scale_dtype)
            return Fp8Weight(torch.zeros(STRIP, k, dtype=E4M3), scales, rows, columns)
        size = group_length(scheme.group_size, k)
        scales = torch.ones(STRIP, ceil_div(k, size), dtype=self.scale_dtype)
        zeros = None if scheme.symmetric else torch.zeros_like(scales, dtype=torch.uint8)
        index = (torch.arange(k).flip(0) // size).int() if scheme.act_order else None
        return Int4Weight(pairs, scales, k, size, zeros, index)


def forecast(reader: Reader, names: Sequence[str], dtype: torch.dtype) -> Forecast | None:
    """None for a layer that is not packed. `names` are all that the config may know it by."""
    if isinstance(reader, CompressedTensorsReader):
        scheme = _compressed_scheme(reader, names)
        return None if scheme is None else Forecast(scheme, dtype)
    scheme = _scheme(reader, names)
    return None if scheme is None else Forecast(scheme, torch.float16)


def _compressed_scheme(reader: CompressedTensorsReader, names: Sequence[str]) -> Scheme | None:
    older = [
        name.replace("vision_tower.", "vision_tower.vision_model.") for name in names
    ]  # as older towers are named
    if any(map(reader.ignores, {*names, *older})):
        return None
    # Targets may also go by a subclass.
    named = [scheme for name in names for scheme in reader.schemes_for(name)]
    return next(iter(named or (reader.schemes if len(set(reader.schemes)) == 1 else ())), None)


def _scheme(reader: Reader, names: Sequence[str]) -> Scheme | None:
    settings, name = reader.settings, names[0]
    if isinstance(reader, ModelOptReader):
        return _modelopt_scheme(reader, names)
    left = [*settings.names("modules_to_not_convert"), *settings.names("ignored_layers")]
    if any(f".{part}." in f".{alias}." for part in left for alias in names):
        return None
    if name.rpartition(".")[2] in HEADS:
        return None  # GPTQ's head, if it is quantised, has 8 bits and is expanded
    if isinstance(reader, BlockFp8Reader):
        return Scheme("fp8", block=reader.block)
    if OTHER_MODALITIES.search(name):
        return None
    if isinstance(reader, AwqReader):
        return Scheme("int4", reader.group_size, not reader.has_zeros)
    assert isinstance(reader, GptqReader | AutoRoundReader)
    entries = reader.entries(name)
    own = None if None in entries else next(iter(entries), reader.scheme)
    return Scheme("int4", own.group_size, own.symmetric, own.act_order) if own and own.bits == 4 else None


def _modelopt_scheme(reader: Reader, names: Sequence[str]) -> Scheme | None:
    settings = reader.settings
    left = [*settings.names("exclude_modules"), *settings.names("ignore")]
    if any(fnmatchcase(name, pattern) for pattern in left for name in names):
        return None
    if "mixed" in settings.get("quant_algo", str).lower():
        layers = settings.section("quantized_layers", {})
        block = re.sub(r"(?<=\.experts)\.\d+\.\w+$", "", names[0])  # one entry covers all its experts
        settings = layers.section(names[0] if names[0] in layers.values else block, {})
        if not settings.values:
            return None
    algorithm = settings.choice("quant_algo", ALGORITHMS)
    return Scheme("fp8", block=FP8_BLOCKS[algorithm]) if algorithm in FP8_BLOCKS else Scheme("nvfp4")
