"""Brings a model's experts and a checkpoint's into one form: layers if quantised, and else stacks."""

import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from gemcut.checkpoints import Stored, StoredTensor, StoredWeight
from gemcut.errors import ArgumentError, CheckpointError
from gemcut.formats import QuantizedWeight
from gemcut.formats.window import Window
from gemcut.models.experts import COMMON_NAMES, MIXTRAL_NAMES, Experts, can_unstack
from gemcut.models.llama4_experts import Llama4Experts, is_llama4_stack
from gemcut.models.loading.naming import Naming

_EXPERT = re.compile(r"(.+)\.(\d+)\.(\w+)\.weight")
_GATE_UP = "gate_up_proj"

Layers = dict[tuple[str, str], Stored]  # a block's weights, by the expert's number and the projection


def match_experts(model: PreTrainedModel, contents: dict[str, Stored]) -> dict[str, Stored]:
    """Gives layers to the experts that are stored quantised. Returns the contents under names that fit."""
    modules = {name: m for name, m in model.named_modules() if can_unstack(m) or is_llama4_stack(m)}
    blocks: dict[str, Layers] = defaultdict(dict)
    for key, stored in contents.items():
        if modules and (parts := _EXPERT.fullmatch(key)):
            blocks[parts[1]][parts[2], parts[3]] = stored

    naming, state, contents = Naming(model), model.state_dict(keep_vars=True), dict(contents)
    for block, layers in blocks.items():
        name = naming.renamed(f"{block}.down_proj", state).removesuffix(".down_proj")
        if (stack := modules.pop(name, None)) is None:
            continue
        if all(isinstance(stored, StoredTensor) for stored in layers.values()):
            if is_llama4_stack(stack):  # for the others, transformers has a converter
                _stack_for_llama4(block, layers, len(stack.down_proj), contents)
            continue
        if (count := len(stack.down_proj)) > len(contents):
            raise CheckpointError(
                f"{next(iter(layers.values())).file}: {block} lacks most of its {count} experts; "
                "correct their number in config.json"
            )
        names = MIXTRAL_NAMES if any(part in MIXTRAL_NAMES for _, part in layers) else COMMON_NAMES
        experts = Llama4Experts(stack) if is_llama4_stack(stack) else Experts(stack, names)
        model.set_submodule(name, experts.eval())
        # Any other converter, such as one that interleaves, means that the gate is not the first half.
        rule = naming.resolve(f"{block}.{_GATE_UP}", state)[1]
        if rule is None or all(type(op).__name__ == "Transpose" for op in rule.operations):
            _split_gate_and_up(block, layers, names, contents)
    return contents


def _split_gate_and_up(
    block: str, layers: Layers, names: tuple[str, str, str], contents: dict[str, Stored]
) -> None:
    for (expert, part), stored in layers.items():
        if part == _GATE_UP and isinstance(stored, StoredWeight) and stored.shape[0] % 2 == 0:
            del contents[f"{block}.{expert}.{part}.weight"]
            for half, name in enumerate(names[:2]):
                contents[f"{block}.{expert}.{name}.weight"] = _half(stored, half)


def _half(whole: StoredWeight, half: int) -> StoredWeight:
    n, k = whole.shape[0] // 2, whole.shape[1]

    def read(device: torch.device, window: Window) -> QuantizedWeight | Tensor:
        rows = slice(half * n + window.rows.start, half * n + window.rows.stop)
        weight = whole.read(device, window._replace(rows=rows))
        if weight.shape[0] > window.rows.stop:  # `cut` had to start within the gate
            raise ArgumentError(
                f"its gate has {n} outputs, which is no multiple of 16, so its blocks cannot be parted from "
                "the up projection's; use another checkpoint of this model"
            )
        return weight

    return replace(whole, shape=(n, k), read_aligned=read)


def _stack_for_llama4(block: str, layers: dict[Any, Any], count: int, contents: dict[str, Stored]) -> None:
    """Whatever is incomplete stays as it is, for the plan to refuse."""
    for stack, names in ((_GATE_UP, COMMON_NAMES[:2]), ("down_proj", COMMON_NAMES[2:])):
        keys = [(str(expert), name) for expert in range(min(count, len(layers) + 1)) for name in names]
        if not all(key in layers for key in keys) or len({layers[key].shape for key in keys}) != 1:
            continue
        if len(layers[keys[0]].shape) == 2:
            parts = [contents.pop(f"{block}.{expert}.{name}.weight") for expert, name in keys]
            contents[f"{block}.{stack}"] = _transposed_stack(parts, count)


def _transposed_stack(parts: list[Any], count: int) -> StoredTensor:
    n, k = parts[0].shape
    return parts[0].derived(
        (count, k, n * len(parts) // count),
        lambda: torch.cat([part.read() for part in parts]).view(count, -1, k).mT,
    )
