"""Matches a checkpoint's tensors to a model's, from headers alone. Whatever does not fit is an error."""

import warnings
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from gemcut.checkpoints import Checkpoint, Stored, StoredTensor, StoredWeight, Unreadable
from gemcut.errors import CheckpointError
from gemcut.models.compat import WeightConverter, dot_natural_key, is_conv1d, set_weight_conversions
from gemcut.models.experts import PlainStack
from gemcut.models.loading.activations import scale_activations
from gemcut.models.loading.architecture import is_computed
from gemcut.models.loading.leftovers import MISMATCH, check_left_over, holds_values, listing
from gemcut.models.loading.naming import Naming, convert
from gemcut.models.loading.unstacking import StoredExperts, match_experts


@dataclass
class Step:
    """Stored tensors, and the tensors of the model that are made of them."""

    rule: WeightConverter | None  # None where one is taken as it is
    first: str
    sources: list[tuple[str, StoredTensor | StoredWeight]] = field(default_factory=list)  # by their patterns
    targets: dict[str, list[str]] = field(default_factory=dict)  # each with all the names that share it
    experts: StoredExperts | None = None  # if it makes a block's experts, of which `sources` has the first

    @property
    def quantized(self) -> bool:
        return any(isinstance(stored, StoredWeight) for _, stored in self.sources)

    @property
    def origin(self) -> str:
        stored = self.sources[0][1]
        return f"{stored.file}: {stored.name}"


def make_plan(
    model: PreTrainedModel,
    checkpoint: Checkpoint,
    contents: dict[str, Stored],
    quiet: bool = False,
    optional: Collection[str] = (),
) -> list[Step]:
    """Returns the steps that fill the model.

    It also adds AWQ's activation scales and any unstacked experts.
    """
    contents, blocks = match_experts(model, contents)
    scale_activations(model, contents)
    naming, state = Naming(model), model.state_dict(keep_vars=True)
    steps: dict[str, Step] = {}
    left_over: dict[str, Stored] = {}
    for key in sorted(contents, key=dot_natural_key):
        name, rule, pattern = naming.resolve(key, state)
        if name not in state:
            left_over[name] = contents[key]
            continue
        if isinstance(stored := contents[key], Unreadable):
            raise CheckpointError(stored.problem)
        if name in steps and (rule is None or rule is not steps[name].rule):
            raise CheckpointError(f"{steps[name].origin} and {key} are both the model's {name}; {MISMATCH}")
        steps.setdefault(name, Step(rule, name)).sources.append((pattern, stored))

    unused = check_left_over(model, left_over, checkpoint)
    for step in steps.values():
        _check_step(model, state, step)
    plan = _share_tied(state, [*steps.values(), *(_experts_step(model, block, steps) for block in blocks)])
    _refuse_missing(model, {name: state[name] for name in state if name not in optional}, plan, checkpoint)
    if unused and not quiet:
        warnings.warn(
            f"{checkpoint.source.name}: {listing(unused)} not loaded, since {type(model).__name__} has no "
            "such part; if the model needs them, correct `architectures` in config.json",
            stacklevel=4,
        )
    # What transformers needs to give the tensors their stored names again.
    set_weight_conversions(model, [rule for rule in naming.rules if rule.was_used()])
    return plan


def _experts_step(model: PreTrainedModel, block: StoredExperts, others: dict[str, Step]) -> Step:
    names = [f"{block.module}.{key}" for key in PlainStack(model.get_submodule(block.module)).keys]
    step = Step(None, names[0], [("", block.weights[0][0])], {name: [name] for name in names}, block)
    if name := next((name for name in names if name in others), None):
        raise CheckpointError(
            f"{others[name].origin} and {step.origin} are both the model's {name}; {MISMATCH}"
        )
    return step


def _check_step(model: PreTrainedModel, state: dict[str, Tensor], step: Step) -> None:
    shapes = {step.first: step.sources[0][1].shape}
    if step.rule is not None:
        blanks = [(pattern, torch.empty(stored.shape, device="meta")) for pattern, stored in step.sources]
        try:
            shapes = {
                name: tuple(t.shape) for name, t in convert(model, step.rule, step.first, blanks).items()
            }
        except Exception as error:  # each converter fails in its own way
            raise CheckpointError(
                f"{step.origin} and its companions do not make up {step.first} ({error}); {MISMATCH}"
            ) from error

    for name, shape in shapes.items():
        if name not in state:
            raise CheckpointError(f"{step.origin} holds {name}, which the model lacks; {MISMATCH}")
        wanted = tuple(state[name].shape)
        if step.quantized and is_conv1d(model.get_submodule(name.rpartition(".")[0])):
            wanted = wanted[::-1]
        if shape != wanted:
            raise CheckpointError(
                f"{step.origin} gives {name} the shape {list(shape)}, but the model needs {list(wanted)}; "
                f"{MISMATCH}"
            )
        step.targets[name] = [name]

    for _, stored in step.sources:
        wants_values = isinstance(state[step.first], nn.Parameter) and state[step.first].is_floating_point()
        if wants_values and isinstance(stored, StoredTensor) and not holds_values(stored):
            raise CheckpointError(
                f"{stored.file}: {stored.name} is {stored.dtype}, and the config describes no quantisation "
                "of it that gemcut supports; restore its quantization_config, or use another checkpoint"
            )


def _share_tied(state: dict[str, Tensor], steps: list[Step]) -> list[Step]:
    """A tied tensor that is absent or repeated shares its partner's values. One that differs stays apart."""
    givers = {name: step for step in steps for name in step.targets}
    groups = defaultdict(list)
    for name, tensor in state.items():
        groups[id(tensor)].append(name)
    for names in groups.values():
        stored = sorted((name for name in names if name in givers), key=lambda name: givers[name].quantized)
        for name in names:
            if not stored or name == stored[0]:
                continue
            if name in givers and _repeats(givers[name], givers[stored[0]]):
                del givers.pop(name).targets[name]
            if name not in givers:
                givers[stored[0]].targets[stored[0]].append(name)
    return [step for step in steps if step.targets]


def _repeats(a: Step, b: Step) -> bool:
    x, y = a.sources[0][1], b.sources[0][1]
    if a.rule or b.rule or not isinstance(x, StoredTensor) or not isinstance(y, StoredTensor):
        return False
    return x.dtype == y.dtype and torch.equal(x.read(), y.read())


def _refuse_missing(model: Any, state: dict[str, Tensor], plan: list[Step], checkpoint: Checkpoint) -> None:
    given = {name for step in plan for names in step.targets.values() for name in names}
    missing = [name for name in state if name not in given and not is_computed(model, name, state[name])]
    if missing:
        raise CheckpointError(
            f"{checkpoint.source.folder}: {listing(missing)} missing from the safetensors files; {MISMATCH}"
        )
