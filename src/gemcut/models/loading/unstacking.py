"""Brings a model's experts and a checkpoint's into one form."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from gemcut.checkpoints import Stored, StoredTensor, StoredWeight
from gemcut.errors import ArgumentError, CheckpointError
from gemcut.formats import FORMATS, QuantizedWeight, take_rows
from gemcut.formats.window import Window
from gemcut.models.experts import (
    COMMON_NAMES,
    MIXTRAL_NAMES,
    PlainStack,
    SeparateExperts,
    can_unstack,
    is_llama4_stack,
)
from gemcut.models.loading.naming import Naming

_EXPERT = re.compile(r"(.+)\.(\d+)\.(\w+)\.(\w+)")
_GATE_UP = "gate_up_proj"

Layers = dict[tuple[str, str], Stored]  # a block's weights, by the expert's number and the projection


@dataclass(frozen=True)
class StoredExperts:
    """A block whose every expert is stored quantised. It is read whole, with no module for each layer."""

    module: str
    names: tuple[str, ...]  # of the projections
    weights: list[list[StoredWeight]]  # by expert, then by projection


def match_experts(
    model: PreTrainedModel, contents: dict[str, Stored]
) -> tuple[dict[str, Stored], list[StoredExperts]]:
    """Takes whole blocks of quantised experts out of the contents, and gives layers to uneven ones."""
    modules = {name: module for name, module in model.named_modules() if can_unstack(module)}
    blocks: dict[str, Layers] = defaultdict(dict)
    has_more: set[str] = set()  # than weights, such as a bias for each layer
    for key, stored in contents.items():
        if modules and (parts := _EXPERT.fullmatch(key)):
            if parts[4] == "weight":
                blocks[parts[1]][parts[2], parts[3]] = stored
            else:
                has_more.add(parts[1])

    naming, state, contents = Naming(model), model.state_dict(keep_vars=True), dict(contents)
    whole, stored_count = [], len(contents)
    for block, layers in blocks.items():
        name = naming.renamed(f"{block}.down_proj", state).removesuffix(".down_proj")
        if (stack := modules.pop(name, None)) is None:
            continue
        if all(isinstance(stored, StoredTensor) for stored in layers.values()):
            if is_llama4_stack(stack):  # for the others, transformers has a converter
                _stack_for_llama4(block, layers, len(stack.down_proj), contents)
            continue
        if (count := len(stack.down_proj)) > stored_count:
            raise CheckpointError(
                f"{next(iter(layers.values())).file}: {block} lacks most of its {count} experts; "
                "correct their number in config.json"
            )
        plain = PlainStack(stack)
        names = plain.own_names(MIXTRAL_NAMES if any(p in MIXTRAL_NAMES for _, p in layers) else COMMON_NAMES)
        for expert, part in layers:
            del contents[f"{block}.{expert}.{part}.weight"]
        # Any other converter, such as one that interleaves, means that the rows are not in the model's order.
        rule = naming.resolve(f"{block}.{_GATE_UP}", state)[1]
        if plain.gate and (rule is None or all(type(op).__name__ == "Transpose" for op in rule.operations)):
            layers = _with_gates_apart(layers, names, plain.gate == "interleaved")
        if block not in has_more and (weights := _all_weights(layers, names, plain)):
            whole.append(StoredExperts(name, names, weights))
        else:
            model.set_submodule(name, SeparateExperts(stack, names).eval())
            contents |= {f"{block}.{expert}.{part}.weight": one for (expert, part), one in layers.items()}
    return contents, whole


def _all_weights(
    layers: Layers, names: tuple[str, ...], plain: PlainStack
) -> list[list[StoredWeight]] | None:
    """The weights by expert, or None unless they are exactly those that the model needs and can be packed."""
    stacks = plain.matrices()
    shapes = [tuple(stack.shape[1:]) for stack in stacks]
    weights: Any = [[layers.get((str(expert), name)) for name in names] for expert in range(len(stacks[0]))]
    fit = all(
        isinstance(stored, StoredWeight) and stored.format in FORMATS and stored.shape == shape
        for expert in weights
        for stored, shape in zip(expert, shapes, strict=True)
    )
    return weights if fit and len(layers) == len(weights) * len(names) else None


def _with_gates_apart(layers: Layers, names: tuple[str, ...], interleaved: bool) -> Layers:
    apart, split = dict(layers), _alternate_rows if interleaved else _half
    for (expert, part), stored in layers.items():
        if part == _GATE_UP and isinstance(stored, StoredWeight) and stored.shape[0] % 2 == 0:
            del apart[expert, part]
            apart |= {(expert, name): split(stored, half) for half, name in enumerate(names[:2])}
    return apart


def _alternate_rows(whole: StoredWeight, first: int) -> StoredWeight:
    def read(device: torch.device, window: Window) -> QuantizedWeight | Tensor:
        weight = whole.read(device, window._replace(rows=slice(0, whole.shape[0])))
        rows = torch.arange(2 * window.rows.start + first, 2 * window.rows.stop, 2, device=device)
        if isinstance(weight, Tensor):
            return weight[rows]
        if (taken := take_rows([weight], rows)) is None:
            raise ArgumentError(
                "its gate's rows alternate with the up projection's, and its blocks are too short to be "
                "parted; use another checkpoint of this model"
            )
        return taken

    return replace(whole, shape=(whole.shape[0] // 2, whole.shape[1]), read_aligned=read)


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
    """Joins plain experts that are stored one by one. An incomplete set is left for the plan to refuse."""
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
