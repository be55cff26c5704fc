"""Checkpoints on disk. Every producer's reader yields the same plain weight types."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gemcut.checkpoints.awq import AwqReader
from gemcut.checkpoints.block_fp8 import BlockFp8Reader
from gemcut.checkpoints.compressed import CompressedTensorsReader
from gemcut.checkpoints.gptq import GptqReader
from gemcut.checkpoints.modelopt import ModelOptReader
from gemcut.checkpoints.reader import Reader, StoredLayer, StoredWeight
from gemcut.checkpoints.settings import Settings, read_json
from gemcut.checkpoints.shards import StoredTensor, open_shards
from gemcut.checkpoints.source import CONFIG, Source
from gemcut.errors import CheckpointError

__all__ = ["Checkpoint", "Source", "Stored", "StoredTensor", "StoredWeight"]

Stored = StoredTensor | StoredWeight

READERS: dict[str, type[Reader]] = {
    "gptq": GptqReader,
    "awq": AwqReader,
    "compressed-tensors": CompressedTensorsReader,
    "fp8": BlockFp8Reader,
    "modelopt": ModelOptReader,
}
# Files that hold the settings where config.json does not, and the method that each one implies.
SIDE_CARS = {"quantize_config.json": "gptq", "hf_quant_config.json": "modelopt", "quant_config.json": "awq"}
_SECTIONS = ("quantization_config", "compression_config")


@dataclass(frozen=True)
class Checkpoint:
    source: Source
    config: dict[str, Any]  # config.json without its quantisation settings
    reader: Reader | None  # None if nothing is quantised

    @classmethod
    def open(cls, source: str | os.PathLike[str], revision: str | None = None) -> "Checkpoint":
        """Reads the configs. No weights are fetched until `contents` is called."""
        files = Source.locate(source, revision)
        config = read_json(files.folder / CONFIG)
        return cls(files, config, _choose_reader(files, _extract_settings(config, files.folder / CONFIG)))

    @property
    def config_file(self) -> Path:
        return self.source.folder / CONFIG

    def contents(self) -> dict[str, Stored]:
        """All tensors by name, with those of a quantised layer gathered into its one `weight`."""
        if self.reader is None:
            return dict(open_shards(self.source, ["model"]))
        tensors = open_shards(self.source, self.reader.file_stems())
        weights = []
        for name, file in {name.rpartition(".")[0]: tensors[name].file for name in tensors}.items():
            layer = StoredLayer(name, tensors, file)
            if self.reader.is_quantized(layer):
                weights.append(self.reader.describe(layer))
                if "weight" in layer:
                    raise layer.error("is stored both quantised and plain; fetch the checkpoint again")
        return {**tensors, **{weight.name: weight for weight in weights}}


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
        return READERS[settings.choice("quant_method", READERS)](settings)
    for name, method in SIDE_CARS.items():
        if file := source.find(name):
            side_car = Settings(read_json(file), file)
            return READERS[side_car.choice("quant_method", READERS, method)](side_car)
    if settings is not None:
        raise CheckpointError(
            f"{settings.file}: {settings.path}quant_method is missing; set it to one of {', '.join(READERS)}"
        )
    return None
