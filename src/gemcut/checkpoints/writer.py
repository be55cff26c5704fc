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

from gemcut.checkpoints.bitsandbytes import nf4_config, nf4_tensors
from gemcut.checkpoints.compressed import NAMES
from gemcut.errors import CheckpointError
from gemcut.formats import Fp8Weight, Mxfp4Weight, Nf4Weight, Nvfp4Weight, QuantizedWeight
from gemcut.formats.fp8 import BLOCK
from gemcut.formats.integer import GROUP_SIZES, IntegerWeight
from gemcut.formats.tiles import pad_to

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
        self.plain: list[str] = []  # whatever another reader might take for a linear layer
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
        if isinstance(weight, IntegerWeight):
            settings = self._add_integers(layer, weight)
        elif isinstance(weight, Nf4Weight):
            settings = self._add_nf4(layer, weight)
        elif isinstance(weight, Mxfp4Weight):
            settings = self._add_e2m1(layer, weight) | {"strategy": "group"}
        elif isinstance(weight, Fp8Weight):
            settings = self._add_fp8(layer, weight)
        else:
            assert isinstance(weight, Nvfp4Weight)
            settings = self._add_nvfp4(layer, weight)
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

    def _add_integers(self, layer: str, weight: IntegerWeight) -> dict[str, Any]:
        settings: dict[str, Any] = {"type": "int", "num_bits": weight.code_bits}
        settings.update(symmetric=weight.zeros is None)
        if is_per_channel(weight):
            settings.update(strategy="channel")
        else:
            settings.update(strategy="group", group_size=weight.group_size)
        self.add(f"{layer}.weight_packed", _words(weight.codes))
        self.add(f"{layer}.weight_scale", weight.scales)
        self.add(f"{layer}.weight_shape", torch.tensor(weight.shape))
        if weight.zeros is not None:
            self.add(f"{layer}.weight_zero_point", _words(weight.join(weight.zeros.T)).T)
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
        settings = self._add_e2m1(layer, weight)
        self.add(f"{layer}.weight_global_scale", divisor.reshape(1), note)
        return settings | {"strategy": "tensor_group"}

    def _add_e2m1(self, layer: str, weight: Nvfp4Weight | Mxfp4Weight) -> dict[str, Any]:
        k, (group,) = weight.in_features, weight.group_sizes
        self.add(f"{layer}.weight_packed", weight.codes, f"inputs={k}" if k % 2 else None)
        self.add(f"{layer}.weight_scale", weight.scales)
        return {"type": "float", "num_bits": 4, "group_size": group, "scale_dtype": str(weight.scales.dtype)}

    def _add_nf4(self, layer: str, weight: Nf4Weight) -> dict[str, Any]:
        k, (group,) = weight.in_features, weight.group_sizes
        for part, tensor in nf4_tensors(weight, self.dtype).items():
            self.add(f"{layer}.{part}", tensor, f"inputs={k}" if k % group and part == "weight" else None)
        return {"type": "nf4", "num_bits": 4, "strategy": "group", "group_size": group}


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
        group = {"format": NAMES[members[0].format][0], "weights": members[0].settings}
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


def is_per_channel(weight: IntegerWeight) -> bool:
    """A row that is exactly one ordinary group stays a group, like the model's other layers."""
    k, size = weight.in_features, weight.group_size
    return size > k or (size == k and size not in GROUP_SIZES)


def _words(pairs: Tensor) -> Tensor:
    """uint8 [r, c] -> int32 [r, ceil(c / 4)]."""
    return pad_to(pairs, 1, 4).reshape(-1).view(torch.int32).view(len(pairs), -1)
