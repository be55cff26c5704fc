"""Matches a checkpoint's tensors to a model's, from headers alone. Whatever does not fit is an error."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from gemcut.checkpoints import Checkpoint, Stored, StoredTensor, StoredWeight
from gemcut.checkpoints.layouts import CACHE_SCALES
from gemcut.errors import CheckpointError
from gemcut.models import compat
from gemcut.models.compat import WeightConverter, dot_natural_key, is_conv1d
from gemcut.models.experts import COMMON_NAMES, MIXTRAL_NAMES, Experts, can_unstack
from gemcut.models.loading.architecture import is_computed
from gemcut.models.loading.naming import Naming, convert
from gemcut.models.quantizing.selection import is_linear

# Masks and tables that older releases of transformers saved, and that models now compute.
_OBSOLETE = (
    r"\.rotary_emb\.inv_freq$",
    r"(^|\.)position_ids$",
    r"\.(attn|attention|crossattention)\.(masked_bias|bias|causal_mask)$",
)
_EXPERT = re.compile(r"(.+)\.\d+\.(\w+)\.weight")
_MISMATCH = "config.json and the weights do not belong together, so fetch the checkpoint again"


@dataclass
class Step:
    """Stored tensors, and the tensors of the model that are made of them."""

    rule: WeightConverter | None  # None where one is taken as it is
    first: str
    sources: list[tuple[str, Stored]] = field(default_factory=list)  # with the rule's pattern for each
    targets: dict[str, list[str]] = field(default_factory=dict)  # each with all the names that share it

    @property
    def quantized(self) -> bool:
        return any(isinstance(stored, StoredWeight) for _, stored in self.sources)

    @property
    def origin(self) -> str:
        stored = self.sources[0][1]
        return f"{stored.file}: {stored.name}"


def make_plan(model: PreTrainedModel, checkpoint: Checkpoint, contents: dict[str, Stored]) -> list[Step]:
    """Also unstacks the experts that are stored quantised, so that each has layers to be replaced."""
    _unstack_experts(model, contents)
    naming, state = Naming(model), model.state_dict(keep_vars=True)
    steps: dict[str, Step] = {}
    left_over: dict[str, Stored] = {}
    for key in sorted(contents, key=dot_natural_key):
        name, rule, pattern = naming.resolve(key, state)
        if name not in state:
            left_over[name] = contents[key]
            continue
        if name in steps and (rule is None or rule is not steps[name].rule):
            raise CheckpointError(f"{steps[name].origin} and {key} are both the model's {name}; {_MISMATCH}")
        steps.setdefault(name, Step(rule, name)).sources.append((pattern, contents[key]))

    _refuse_left_over(model, state, left_over, checkpoint)
    for step in steps.values():
        _check_step(model, state, step)
    plan = _share_tied(state, list(steps.values()))
    _refuse_missing(model, state, plan, checkpoint)
    # What transformers needs to give the tensors their stored names again.
    compat.set_weight_conversions(model, [rule for rule in naming.rules if rule.was_used()])
    return plan


def _unstack_experts(model: PreTrainedModel, contents: dict[str, Stored]) -> None:
    stacks = {f"{name}.down_proj": module for name, module in model.named_modules() if can_unstack(module)}
    naming = Naming(model)
    for key, stored in contents.items():
        if stacks and isinstance(stored, StoredWeight) and (parts := _EXPERT.fullmatch(key)):
            stack = naming.renamed(f"{parts[1]}.down_proj", stacks)
            if stack in stacks:
                if (count := len(stacks[stack].get_parameter("down_proj"))) > len(contents):
                    raise CheckpointError(
                        f"{stored.file}: {parts[1]} lacks most of its {count} experts; {_MISMATCH}"
                    )
                names = MIXTRAL_NAMES if parts[2] in MIXTRAL_NAMES else COMMON_NAMES
                model.set_submodule(
                    stack.removesuffix(".down_proj"), Experts(stacks.pop(stack), names).eval()
                )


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
                f"{step.origin} and its companions do not make up {step.first} ({error}); {_MISMATCH}"
            ) from error

    for name, shape in shapes.items():
        if name not in state:
            raise CheckpointError(f"{step.origin} holds {name}, which the model lacks; {_MISMATCH}")
        wanted = tuple(state[name].shape)
        if step.quantized and is_conv1d(model.get_submodule(name.rpartition(".")[0])):
            wanted = wanted[::-1]
        if shape != wanted:
            raise CheckpointError(
                f"{step.origin} gives {name} the shape {list(shape)}, but the model needs {list(wanted)}; "
                f"{_MISMATCH}"
            )
        step.targets[name] = [name]

    for _, stored in step.sources:
        wants_values = isinstance(state[step.first], nn.Parameter) and state[step.first].is_floating_point()
        if wants_values and isinstance(stored, StoredTensor) and not _holds_values(stored):
            raise CheckpointError(
                f"{stored.file}: {stored.name} is {stored.dtype}, and the config describes no quantisation "
                "of it that gemcut supports; restore its quantization_config, or use another checkpoint"
            )


def _holds_values(stored: StoredTensor) -> bool:
    return stored.dtype.is_floating_point and stored.dtype.itemsize > 1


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


def _refuse_left_over(
    model: Any, state: dict[str, Tensor], left_over: dict[str, Stored], checkpoint: Checkpoint
) -> None:
    ignored = [*_OBSOLETE, *compat.unexpected_patterns(model)]
    computed = {name for name, _ in model.named_buffers(remove_duplicate=False)}
    linear = {name for name, module in model.named_modules() if is_linear(module)}

    def harmless(name: str, stored: Stored) -> bool:
        if name in computed or any(re.search(p, name) or re.search(p, stored.name) for p in ignored):
            return True
        layer, _, part = name.rpartition(".")
        if part in CACHE_SCALES:
            return checkpoint.reader is not None
        # AutoGPTQ gives a bias of zeros to layers that have none.
        if part == "bias" and isinstance(stored, StoredTensor) and _holds_values(stored):
            return bool({layer, f"{model.base_model_prefix}.{layer}"} & linear) and not stored.read().any()
        return False

    extra = [stored for name, stored in left_over.items() if not harmless(name, stored)]
    if not extra:
        return
    remedy = _MISMATCH
    if checkpoint.reader is None and any(re.search("qweight|_packed|_scale", item.name) for item in extra):
        remedy = "the weights look quantised, so restore the quantization_config in config.json"
    elif checkpoint.reader is not None and "expert" in extra[0].name:
        remedy = "if these are quantised experts, gemcut reads them only with one set of tensors per expert"
    raise CheckpointError(
        f"{extra[0].file}: {_listing([item.name for item in extra])} left over, with no place in "
        f"{type(model).__name__}; {remedy}"
    )


def _refuse_missing(model: Any, state: dict[str, Tensor], plan: list[Step], checkpoint: Checkpoint) -> None:
    given = {name for step in plan for names in step.targets.values() for name in names}
    missing = [name for name in state if name not in given and not is_computed(model, name, state[name])]
    if missing:
        raise CheckpointError(
            f"{checkpoint.source.folder}: {_listing(missing)} missing from the safetensors files; {_MISMATCH}"
        )


def _listing(names: list[str]) -> str:
    if len(names) > 3:
        return f"{', '.join(names[:3])} and {len(names) - 3} more are"
    return f"{', '.join(names)} {'are' if names[1:] else 'is'}"
