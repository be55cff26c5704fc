"""Writes the compressed-tensors format."""

import json
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from gemcut.checkpoints.compressed import NAMES
from gemcut.errors import CheckpointError
from gemcut.formats import Fp8Weight, Int4Weight, Nvfp4Weight, QuantizedWeight
from gemcut.formats.fp8 import BLOCK
from gemcut.formats.int4 import GROUP_SIZES
from gemcut.formats.nvfp4 import GROUP
from gemcut.formats.tiles import join_nibbles, pad_to

SHARD_BYTES = 4 << 30  # also the most that is held in host memory at once


class Writer:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.shards: list[list[str]] = []
        self.total_bytes = 0
        self.targets: dict[str, list[str]] = defaultdict(list)  # by their config group, as JSON
        self._tensors: dict[str, Tensor] = {}
        self._notes: dict[str, str] = {}
        self._held_bytes = 0

    def add(self, name: str, tensor: Tensor, note: str | None = None) -> None:
        if self._tensors and self._held_bytes + tensor.nbytes > SHARD_BYTES:
            self._write_shard()
        self._tensors[name] = tensor.detach().to("cpu", copy=True).contiguous()
        self._held_bytes += tensor.nbytes
        if note is not None:
            self._notes[name] = note

    def add_weight(self, layer: str, weight: QuantizedWeight, aliases: Iterable[str] = ()) -> None:
        """`aliases` are other names that the layer has once it is loaded."""
        if isinstance(weight, Int4Weight):
            settings = self._add_int4(layer, weight)
        elif isinstance(weight, Fp8Weight):
            settings = self._add_fp8(layer, weight)
        else:
            assert isinstance(weight, Nvfp4Weight)
            settings = self._add_nvfp4(layer, weight)
        weights = {"symmetric": True, "dynamic": False, "group_size": None, **settings}
        group = {"format": NAMES[weight.format], "weights": weights, "input_activations": None}
        self.targets[json.dumps(group)] += dict.fromkeys([layer, *aliases])

    def finish(self, plain_layers: Iterable[str]) -> dict[str, Any]:
        """Writes what is still held, and returns the `quantization_config`."""
        self._write_shard()
        count, places = len(self.shards), {}
        for number, names in enumerate(self.shards, 1):
            file = "model.safetensors" if count == 1 else f"model-{number:05}-of-{count:05}.safetensors"
            (self.folder / f"{number}.shard").rename(self.folder / file)
            places.update(dict.fromkeys(names, file))
        if count > 1:
            index = {"metadata": {"total_size": self.total_bytes}, "weight_map": places}
            write_json(self.folder / "model.safetensors.index.json", index)

        groups = [
            {**json.loads(group), "targets": names if len(self.targets) > 1 else ["Linear"]}
            for group, names in self.targets.items()
        ]
        formats = {group["format"] for group in groups}
        return {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
            "ignore": list(dict.fromkeys(plain_layers)),
            "kv_cache_scheme": None,
        }

    def _write_shard(self) -> None:
        self.shards.append(list(self._tensors))
        save_file(self._tensors, self.folder / f"{len(self.shards)}.shard", {"format": "pt", **self._notes})
        self.total_bytes += self._held_bytes
        self._tensors, self._notes, self._held_bytes = {}, {}, 0

    def _add_int4(self, layer: str, weight: Int4Weight) -> dict[str, Any]:
        settings: dict[str, Any] = {"type": "int", "num_bits": 4, "symmetric": weight.zeros is None}
        if is_per_channel(weight):
            settings.update(strategy="channel")
        else:
            settings.update(strategy="group", group_size=weight.group_size)
        self.add(f"{layer}.weight_packed", _words(weight.codes))
        self.add(f"{layer}.weight_scale", weight.scales)
        self.add(f"{layer}.weight_shape", torch.tensor(weight.shape))
        if weight.zeros is not None:
            self.add(f"{layer}.weight_zero_point", _words(join_nibbles(weight.zeros.T)).T)
        if weight.group_index is not None:
            self.add(f"{layer}.weight_g_idx", weight.group_index)
            settings.update(actorder="group")
        return settings

    def _add_fp8(self, layer: str, weight: Fp8Weight) -> dict[str, Any]:
        block, scales = (weight.block_rows, weight.block_columns), weight.scales
        settings: dict[str, Any] = {"strategy": "block", "block_structure": block}
        if block == weight.shape != (BLOCK, BLOCK):
            settings, scales = {"strategy": "tensor"}, scales.reshape(1)
        elif block == (1, weight.shape[1]):
            settings = {"strategy": "channel"}
        self.add(f"{layer}.weight", weight.codes)
        self.add(f"{layer}.weight_scale", scales)
        return {"type": "float", "num_bits": 8, **settings}

    def _add_nvfp4(self, layer: str, weight: Nvfp4Weight) -> dict[str, Any]:
        divisor, note = weight.global_scale, None
        if not weight.divides:
            divisor, note = divisor.cpu().reciprocal(), f"multiplier={divisor.item()!r}"
            if not divisor.isfinite() and weight.global_scale != 0:
                raise CheckpointError(f"the scale of {layer} is too small to be stored as a divisor")
        k = weight.in_features
        self.add(f"{layer}.weight_packed", weight.codes, f"inputs={k}" if k % 2 else None)
        self.add(f"{layer}.weight_scale", weight.scales)
        self.add(f"{layer}.weight_global_scale", divisor.reshape(1), note)
        layout = {"strategy": "tensor_group", "group_size": GROUP, "scale_dtype": str(weight.scales.dtype)}
        return {"type": "float", "num_bits": 4, **layout}


def write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def is_per_channel(weight: Int4Weight) -> bool:
    """A row that is exactly one ordinary group stays a group, like the model's other layers."""
    k, size = weight.in_features, weight.group_size
    return size > k or (size == k and size not in GROUP_SIZES)


def _words(pairs: Tensor) -> Tensor:
    """uint8 [r, c] -> int32 [r, ceil(c / 4)]."""
    return pad_to(pairs, 1, 4).reshape(-1).view(torch.int32).view(len(pairs), -1)
