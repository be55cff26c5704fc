"""Maps stored tensor names to the model's, by transformers' own rules for renaming, splitting and joining."""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from gemcut.errors import CheckpointError
from gemcut.models import compat
from gemcut.models.compat import WeightConverter, get_model_conversion_mapping, rename_source_key


class Naming:
    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.rules = get_model_conversion_mapping(model)
        self.converters = [rule for rule in self.rules if isinstance(rule, WeightConverter)]
        self.renamings = [rule for rule in self.rules if not isinstance(rule, WeightConverter)]

    def renamed(self, key: str, state: dict[str, Any]) -> str:
        """Where a stored tensor belongs in the model if it is taken as it is."""
        name: str = rename_source_key(key, self.renamings, [], self.model.base_model_prefix, state)[0]
        if name not in state and key in state:
            return key
        return name

    def resolve(self, key: str, state: dict[str, Any]) -> tuple[str, WeightConverter | None, str]:
        """The first model tensor that a stored one goes into, its converter, and the matching pattern."""
        prefix = self.model.base_model_prefix
        name, pattern = rename_source_key(key, self.renamings, self.converters, prefix, state)
        if pattern is None or name not in state:
            return self.renamed(key, state), None, key
        renamed = rename_source_key(key, self.renamings, [])[0]
        return name, next(rule for rule in self.converters if rule.rename_source_key(renamed)[1]), pattern


def convert(
    model: PreTrainedModel, rule: WeightConverter, first: str, inputs: list[tuple[str, Tensor]]
) -> dict[str, Tensor]:
    """Runs a converter on (pattern, tensor) pairs. `first` is the name of its first result."""
    rule = copy.deepcopy(rule)
    for pattern, tensor in inputs:
        rule.add_tensor(first, pattern, pattern, tensor)
    with torch.no_grad():
        results = rule.convert(first, model=model, config=model.config)
    return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}


def moves_whole_rows(rule: WeightConverter) -> bool:
    """Whether it only splits, joins or reorders outputs, which a quantised weight survives."""
    known = ("Chunk", "Split", "Concatenate", "Interleave", "PermuteForRope")
    return all(type(op).__name__ in known and getattr(op, "dim", 0) == 0 for op in rule.operations)


def as_stored(
    model: PreTrainedModel, tensors: dict[str, Tensor], packed: list[str]
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Undoes what loading did: gives the plain tensors as they are stored, and each layer's stored name.

    Packed layers are renamed but never joined or split, so each keeps its own scales.
    """
    naming = Naming(model)
    rules = compat.weight_conversions(model)
    if rules is None:
        rules = get_model_conversion_mapping(model, add_legacy=False)
        rules = [rule for rule in rules if type(rule).__name__ != "PrefixChange"]

    def makes_packed_layer(rule: WeightConverter) -> bool:
        reverse = rule.reverse_transform()
        return any(reverse.rename_source_key(f"{layer}.weight")[1] for layer in packed)

    layers = {*packed, *(name.removesuffix(".weight") for name in tensors if name.endswith(".weight"))}
    marks = {f"{layer}.weight": torch.empty(0) for layer in layers}
    renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]
    reverted = compat.revert_conversions(model, renamings, marks)
    renamed = {id(mark): name.removesuffix(".weight") for name, mark in reverted.items()}
    names = {layer: renamed.get(id(marks[f"{layer}.weight"]), layer) for layer in layers}

    for layer in packed:
        state = {f"{layer}.weight": True, f"{layer}.weight_scale": True}
        for name in (names[layer], layer):
            if all(naming.resolve(key.replace(layer, name, 1), state)[:2] == (key, None) for key in state):
                names[layer] = name
                break
        else:
            raise CheckpointError(
                f"transformers rearranges {layer} whenever it loads this architecture, so gemcut cannot save "
                "it quantised; leave it plain with `skip`"
            )
    kept = [rule for rule in rules if rule in renamings or not makes_packed_layer(rule)]
    if len(kept) > len(renamings):  # converters make copies, for which the GPU may have no room
        tensors = {name: tensor.detach().cpu() for name, tensor in tensors.items()}
    return compat.revert_conversions(model, kept, tensors), names
