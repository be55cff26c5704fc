"""Writes the compressed-tensors format, or for NF4, which that lacks, bitsandbytes'."""

import json
import re
from collections import defaultdict
from collections.abc import Container, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from gemcut.checkpoints.bitsandbytes import encode_nf4, nf4_config
from gemcut.checkpoints.layouts import Encoded
from gemcut.checkpoints.storage import STORAGE
from gemcut.errors import ArgumentError, CheckpointError
from gemcut.formats import Nf4Weight, Nvfp4Weight, QuantizedWeight

SHARD_BYTES = 4 << 30  # also the most that is held in host memory at once
_EXPERT = r".*\.experts\.\d+\."  # transformers finds the experts' group by this word in its pattern
_PLAIN_STACK = re.compile(r"(.*)\.(experts\.(gate_up|down)_proj|(in|out)put_linear\.weight)")


@dataclass(frozen=True)
class Written:
    """A quantised layer as the config describes it."""

    format: str
    settings: dict[str, Any]  # its group's `weights`
    shape: tuple[int, int]
    names: tuple[str, ...]  # the stored one, and those that it has once it is loaded
    layer_scale: float | None

    @property
    def strategy(self) -> str:
        return self.settings["strategy"]

    @property
    def act_order(self) -> bool:
        return "actorder" in self.settings

    @property
    def block(self) -> tuple[int, int]:
        """The outputs x inputs that a reader expects a whole number of."""
        return self.settings.get("block_structure") or (1, self.settings["group_size"] or 1)

    @property
    def description(self) -> str:
        rows, columns = self.block
        shared = {"block": f"block of {rows} x {columns}", "channel": "row", "tensor": "layer"}
        zeros = "" if self.settings["symmetric"] else " and a zero point"
        return f"{self.format}, with a scale{zeros} for each {shared.get(self.strategy, f'{columns} inputs')}"


def is_expert(layer: str) -> bool:
    return re.match(_EXPERT, layer) is not None


class Writer:
    def __init__(self, folder: Path, dtype: torch.dtype = torch.bfloat16) -> None:
        self.folder, self.dtype = folder, dtype  # the model's
        self.shards: list[list[str]] = []
        self.total_bytes = 0
        self.layers: dict[str, Written] = {}
        self.plain: list[str] = []  # unquantised layers, which the config must tell other libraries to ignore
        self._plain_stacks: list[str] = []
        self._tensors: dict[str, Tensor] = {}
        self._notes: dict[str, str] = {}
        self._held_bytes = 0

    @property
    def is_bitsandbytes(self) -> bool:
        first = next(iter(self.layers.values()), None)
        return first is not None and first.format == Nf4Weight.format

    def add_plain(self, name: str, tensor: Tensor) -> None:
        self.add(name, tensor)
        if tensor.dim() == 2 and name.endswith(".weight"):  # a router, too, is a linear layer to vLLM
            self.plain.append(name.removesuffix(".weight"))
        elif tensor.dim() == 3 and (stack := _PLAIN_STACK.fullmatch(name)):
            self._plain_stacks.append(f"{stack[1]}.experts")

    def add(self, name: str, tensor: Tensor, note: str | None = None) -> None:
        if self._tensors and self._held_bytes + tensor.nbytes > SHARD_BYTES:
            self._write_shard()
        self._tensors[name] = tensor.detach().to("cpu", copy=True).contiguous()
        self._held_bytes += tensor.nbytes
        if note is not None:
            self._notes[name] = note

    def add_weight(self, layer: str, weight: QuantizedWeight, aliases: Iterable[str] = ()) -> None:
        """`aliases` are other names that the layer has once it is loaded."""
        first = next(iter(self.layers), None)
        if first and isinstance(weight, Nf4Weight) != self.is_bitsandbytes:
            raise CheckpointError(
                f"nothing was saved: {first} is {self.layers[first].format} and {layer} is {weight.format}, "
                "but no checkpoint holds NF4 beside another format; use one format, or save the state_dict()"
            )
        try:
            settings, tensors, notes = self._encode(weight)
        except ArgumentError as error:
            raise CheckpointError(f"nothing was saved, because of {layer}: {error}") from None
        for part, tensor in tensors.items():
            self.add(f"{layer}.{part}", tensor, notes.get(part))
        weights = {"symmetric": True, "dynamic": False, "group_size": None, **settings}
        scale = float(weight.global_scale) if isinstance(weight, Nvfp4Weight) else None
        names = tuple(dict.fromkeys([layer, *aliases]))
        self.layers[layer] = Written(weight.format, weights, weight.shape, names, scale)

    def finish(self, plain_layers: Iterable[str], heads: Container[str] = ()) -> dict[str, Any]:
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

        plain = list(dict.fromkeys([*plain_layers, *self.plain]))
        if self.is_bitsandbytes:
            return nf4_config(plain, self.dtype)
        groups = _config_groups(self.layers, heads)
        formats = {group["format"] for group in groups}
        # vLLM asks for each expert by name, however they are stored.
        stacks = [rf"re:{re.escape(stack)}(\.|$)" for stack in self._plain_stacks]
        return {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
            "ignore": [*plain, *dict.fromkeys(stacks)],
            "kv_cache_scheme": None,
        }

    def _write_shard(self) -> None:
        self.shards.append(list(self._tensors))
        save_file(self._tensors, self.folder / f"{len(self.shards)}.shard", {"format": "pt", **self._notes})
        self.total_bytes += self._held_bytes
        self._tensors, self._notes, self._held_bytes = {}, {}, 0

    def _encode(self, weight: QuantizedWeight) -> Encoded:
        if isinstance(weight, Nf4Weight):
            return encode_nf4(weight, self.dtype)
        if weight.format not in STORAGE:
            raise ArgumentError(f"no checkpoint layout holds {weight.format}; save the state_dict()")
        return STORAGE[weight.format].encode(weight)


def _config_groups(layers: dict[str, Written], heads: Container[str]) -> list[dict[str, Any]]:
    by_scheme: dict[str, list[Written]] = defaultdict(list)
    for layer in layers.values():
        by_scheme[json.dumps(layer.settings)].append(layer)
    experts = [key for key, members in by_scheme.items() if any(is_expert(m.names[0]) for m in members)]
    others = [key for key, members in by_scheme.items() if not all(is_expert(m.names[0]) for m in members)]

    groups = []
    for key, members in by_scheme.items():
        targets: list[str] = []
        for layer in members:
            if is_expert(layer.names[0]) and len(by_scheme) > 1:
                targets += layer.names if experts[1:] else [f"re:{_EXPERT}"]
            elif others[1:]:
                targets += layer.names
            else:  # to vLLM, a head is no `Linear`
                targets += ["Linear", *(layer.names if layer.names[-1] in heads else ())]
        group = {"format": STORAGE[members[0].format].names[0], "weights": members[0].settings}
        activations = _fp8_activations(members, key in experts) if members[0].format == "fp8" else None
        groups.append(group | {"input_activations": activations, "targets": list(dict.fromkeys(targets))})
    return groups


def _fp8_activations(layers: list[Written], has_experts: bool) -> dict[str, Any] | None:
    """vLLM has no kernel for block FP8, or for FP8 experts, unless the activations are FP8 too."""
    dynamic = {"type": "float", "num_bits": 8, "symmetric": True, "dynamic": True}
    strategy, columns = layers[0].strategy, layers[0].block[1]
    if strategy == "block" and not any(layer.shape[1] % columns for layer in layers):
        return dynamic | {"strategy": "group", "group_size": columns}
    return dynamic | {"strategy": "tensor" if strategy == "tensor" else "token"} if has_experts else None


def write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2, sort_keys=True) + "\n", encoding="utf-8")
