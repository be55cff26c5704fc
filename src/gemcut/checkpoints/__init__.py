"""Checkpoints on disk. Every producer's reader yields the same plain weight types."""

import os
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gemcut.checkpoints.adapters import base_and_adapter
from gemcut.checkpoints.autoround import AutoRoundReader
from gemcut.checkpoints.awq import AwqReader
from gemcut.checkpoints.bitsandbytes import BitsAndBytesReader
from gemcut.checkpoints.block_fp8 import BlockFp8Reader
from gemcut.checkpoints.compressed import CompressedTensorsReader
from gemcut.checkpoints.drafts import drafts_among
from gemcut.checkpoints.gpt_oss import GptOssReader
from gemcut.checkpoints.gptq import GptqReader
from gemcut.checkpoints.modelopt import ModelOptReader
from gemcut.checkpoints.reader import Reader, StoredLayer, StoredWeight
from gemcut.checkpoints.settings import Settings, read_json
from gemcut.checkpoints.shards import StoredTensor, Unreadable, open_shards
from gemcut.checkpoints.source import CONFIG, DEFAULT_ACCESS, Access, Source
from gemcut.errors import CheckpointError

__all__ = ["SIDE_CARS", "Checkpoint", "Source", "Stored", "StoredTensor", "StoredWeight", "Unreadable"]

Stored = StoredTensor | StoredWeight | Unreadable

READERS: dict[str, type[Reader]] = {
    "gptq": GptqReader,
    "awq": AwqReader,
    "compressed-tensors": CompressedTensorsReader,
    "fp8": BlockFp8Reader,
    "fbgemm_fp8": BlockFp8Reader,
    "modelopt": ModelOptReader,
    "auto-round": AutoRoundReader,
    "intel/auto-round": AutoRoundReader,
    "bitsandbytes": BitsAndBytesReader,
    "mxfp4": GptOssReader,
}
# Files that hold the settings where config.json does not, and the method that each one implies.
SIDE_CARS = {
    "quantize_config.json": "gptq",
    "hf_quant_config.json": "modelopt",
    "quant_config.json": "awq",
    "quantization_config.json": "auto-round",
}
_SECTIONS = ("quantization_config", "compression_config")


@dataclass(frozen=True)
class Checkpoint:
    source: Source
    config: dict[str, Any]  # config.json without its quantisation settings
    reader: Reader | None  # None if nothing is quantised
    adapter: Source | None = None  # what was named, if that is an adapter; `source` is then its base model

    @classmethod
    def open(
        cls,
        source: str | os.PathLike[str],
        revision: str | None = None,
        subfolder: str = "",
        access: Access = DEFAULT_ACCESS,
    ) -> "Checkpoint":
        """Reads the configs. No weights are fetched until `contents` is called."""
        return cls.of(*base_and_adapter(Source.locate(source, revision, subfolder, access)))

    @classmethod
    def of(cls, files: Source, adapter: Source | None = None) -> "Checkpoint":
        config = read_json(files.folder / CONFIG)
        reader = _choose_reader(files, _extract_settings(config, files.folder / CONFIG))
        return cls(files, config, reader, adapter)

    @property
    def config_file(self) -> Path:
        return self.source.folder / CONFIG

    def drafts(self, names: Collection[str]) -> set[str]:
        return drafts_among(names, self.config)

    def contents(self) -> dict[str, Stored]:
        """All tensors by name, with those of a quantised layer gathered into its one `weight`."""
        tensors = open_shards(self.source, self._weight_files(), self.drafts)
        if self.reader is None:
            return dict(tensors)
        readable = {name: item for name, item in tensors.items() if isinstance(item, StoredTensor)}
        layers: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
        for name, tensor in self.reader.by_layer(readable).items():
            layer, _, part = name.rpartition(".")
            layers[layer][part] = tensor
        contents: dict[str, Stored] = {}
        for name, parts in layers.items():
            contents |= _gather(self.reader, StoredLayer(name, parts, next(iter(parts.values())).file))
        return {name: item for name, item in tensors.items() if name not in readable} | contents

    def _weight_files(self) -> list[str]:
        named = Settings(self.config, self.config_file).get("transformers_weights", str, None)
        stems = self.reader.file_stems() if self.reader else ["model"]
        usual = [f"{stem}.safetensors{index}" for stem in stems for index in ("", ".index.json")]
        return [named, *usual] if named and ".safetensors" in named else usual


def _gather(reader: Reader, layer: StoredLayer) -> dict[str, Stored]:
    parts: dict[str, Stored] = {}
    if reader.is_quantized(layer):
        try:
            parts["weight"] = reader.describe(layer)
            if "weight" in layer:
                raise layer.error("is stored both quantised and plain; use another checkpoint of this model")
        except CheckpointError as error:
            return {f"{layer.name}.weight": Unreadable(f"{layer.name}.weight", layer.file, str(error))}
    return {f"{layer.name}.{part}".lstrip("."): item for part, item in (parts | layer.parts).items()}


def _extract_settings(config: dict[str, Any], file: Path) -> Settings | None:
    """Takes the settings out of the config, so that transformers builds the plain architecture."""
    found = []
    for owner, path in ((config, ""), (config.get("text_config"), "text_config.")):
        if isinstance(owner, dict):
            keys = [key for key in owner if key.lower() in _SECTIONS]
            found += [Settings({key: owner.pop(key)}, file, path).section(key, {}) for key in keys]
    return next((settings for settings in found if settings.values), None)


def _choose_reader(source: Source, settings: Settings | None) -> Reader | None:
    if settings is not None and settings.get("quant_method", str, None) is not None:
        reader = READERS[settings.choice("quant_method", READERS)](settings)
        # GPTQModel goes by this file first, and a config that transformers saved may have lost a key of it.
        if isinstance(reader, GptqReader | AwqReader) and (file := source.find("quantize_config.json")):
            Settings(read_json(file), file).refuse_known_keys()
        return reader
    for name, method in SIDE_CARS.items():
        if file := source.find(name):
            side_car = Settings(read_json(file), file)
            return READERS[side_car.choice("quant_method", READERS, method)](side_car)
    if settings is not None and any(settings.get(f"load_in_{bits}bit", bool, False) for bits in (4, 8)):
        return BitsAndBytesReader(settings)  # early releases of transformers left `quant_method` out
    if settings is not None:
        raise CheckpointError(
            f"{settings.file}: {settings.path}quant_method is missing; set it to one of {', '.join(READERS)}"
        )
    return None
