"""Predicts how a checkpoint stores each layer from its config alone, so that `explain` needs no weights."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch

from gemcut.checkpoints.autoround import AutoRoundReader
from gemcut.checkpoints.awq import AwqReader
from gemcut.checkpoints.bitsandbytes import BitsAndBytesReader
from gemcut.checkpoints.block_fp8 import BlockFp8Reader
from gemcut.checkpoints.compressed import CompressedTensorsReader
from gemcut.checkpoints.gpt_oss import GptOssReader
from gemcut.checkpoints.gptq import HEADS, GptqReader, GptqScheme
from gemcut.checkpoints.layouts import group_length
from gemcut.checkpoints.modelopt import ALGORITHMS, FP8_BLOCKS, ModelOptReader
from gemcut.checkpoints.reader import Reader
from gemcut.checkpoints.storage import Scheme
from gemcut.formats import Fp8Weight, QuantizedWeight, kind_of
from gemcut.formats.fp8 import E4M3
from gemcut.formats.integer import IntegerWeight
from gemcut.formats.tiles import STRIP, ceil_div

# GPTQ and AWQ calibrate on text, so they leave these plain without saying so.
OTHER_MODALITIES = re.compile(r"vision|visual|audio|projector")


@dataclass(frozen=True)
class Forecast:
    scheme: Scheme
    scale_dtype: torch.dtype

    def sample(self, n: int, k: int) -> QuantizedWeight:
        """One strip of a weight that is stored this way. Its values mean nothing."""
        scheme, kind = self.scheme, kind_of(self.scheme.format)
        if kind is Fp8Weight:
            block = scheme.block
            rows, columns = {"tensor": (n, k), "channel": (1, k)}[block] if isinstance(block, str) else block
            scales = torch.ones(ceil_div(STRIP, rows), ceil_div(k, columns), dtype=self.scale_dtype)
            return Fp8Weight(torch.zeros(STRIP, k, dtype=E4M3), scales, rows, columns)
        if not issubclass(kind, IntegerWeight):
            return kind.random(STRIP, k, None, True, self.scale_dtype, torch.Generator())
        size = group_length(scheme.group_size, k)
        scales = torch.ones(STRIP, ceil_div(k, size), dtype=self.scale_dtype)
        zeros = None if scheme.symmetric else torch.zeros_like(scales, dtype=torch.uint8)
        index = (torch.arange(k).flip(0) // size).int() if scheme.act_order else None
        return kind(torch.zeros(STRIP, kind.code_bytes(k), dtype=torch.uint8), scales, k, size, zeros, index)


def forecast(reader: Reader, names: Sequence[str], dtype: torch.dtype) -> Forecast | None:
    """None for a layer that is not packed. `names` are all that the config may know it by."""
    if isinstance(reader, CompressedTensorsReader):
        scheme = _compressed_scheme(reader, names)
        return None if scheme is None else Forecast(scheme, dtype)
    if isinstance(reader, BitsAndBytesReader):
        scheme = _bitsandbytes_scheme(reader, names)
        return None if scheme is None else Forecast(scheme, torch.float32)
    scheme = _scheme(reader, names)
    return None if scheme is None else Forecast(scheme, torch.float16)


def _compressed_scheme(reader: CompressedTensorsReader, names: Sequence[str]) -> Scheme | None:
    # Older transformers had one more level in the names of a vision tower.
    older = [name.replace("vision_tower.", "vision_tower.vision_model.") for name in names]
    if any(map(reader.ignores, {*names, *older})):
        return None
    # Targets may also go by a subclass.
    named = [scheme for name in names for scheme in reader.schemes_for(name)]
    return next(iter(named or (reader.schemes if len(set(reader.schemes)) == 1 else ())), None)


def _bitsandbytes_scheme(reader: BitsAndBytesReader, names: Sequence[str]) -> Scheme | None:
    left = [*reader.settings.names("llm_int8_skip_modules"), *HEADS]
    return None if reader.format == "fp4" or _is_listed(left, names) else Scheme(reader.format)


def _is_listed(parts: Sequence[str], names: Sequence[str]) -> bool:
    return any(f".{part}." in f".{name}." for part in parts for name in names)


def _scheme(reader: Reader, names: Sequence[str]) -> Scheme | None:
    settings, name = reader.settings, names[0]
    if isinstance(reader, ModelOptReader):
        return _modelopt_scheme(reader, names)
    left = [*settings.names("modules_to_not_convert"), *settings.names("ignored_layers")]
    if _is_listed(left, names):
        return None
    if isinstance(reader, GptOssReader):
        return Scheme("mxfp4") if ".experts." in f"{name}." else None
    if name.rpartition(".")[2] in HEADS:
        if not isinstance(reader, GptqReader) or not settings.get("lm_head", bool, False):
            return None
        return _gptq_scheme(reader.entries(name), reader.head_scheme)
    if isinstance(reader, BlockFp8Reader):
        return Scheme("fp8", block=reader.block)
    if OTHER_MODALITIES.search(name):
        return None
    if isinstance(reader, AwqReader):
        return Scheme("int4", reader.group_size, not reader.has_zeros)
    assert isinstance(reader, GptqReader | AutoRoundReader)
    return _gptq_scheme(reader.entries(name), reader.scheme)


def _gptq_scheme(entries: list[GptqScheme | None], default: GptqScheme) -> Scheme | None:
    own = None if None in entries else next(iter(entries), default)
    return Scheme(f"int{own.bits}", own.group_size, own.symmetric, own.act_order) if own else None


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
