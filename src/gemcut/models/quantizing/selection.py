"""Which modules are linear layers that gemcut can stand in for, and which are better left alone."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from gemcut.backend.torch.experts import Experts
from gemcut.backend.torch.linear import Linear
from gemcut.errors import ArgumentError, SlowPathWarning
from gemcut.models.compat import is_conv1d, is_pretrained_model
from gemcut.models.experts import can_unstack, holds_experts

_PLAIN_FORWARDS = (
    "torch.nn.modules.linear.Linear.forward",
    "gemcut.backend.torch.dense.Routed.forward",
    "transformers.pytorch_utils.Conv1D.forward",
    "transformers.models.falcon.modeling_falcon.FalconLinear.forward",
)
_LEFT_ALONE = "_gemcut_left_alone"  # users' pickles hold it, as a pair
_RESCALED = (("RwkvSelfAttention", "output"), ("RwkvFeedForward", "value"))


@dataclass(frozen=True)
class Reason:
    """Why a module is not packed. The user is warned of one that is not expected."""

    text: str
    expected: bool = True


def is_linear(module: nn.Module) -> bool:
    """Whether it is a plain linear layer, which a packed one could replace."""
    return (isinstance(module, nn.Linear) and not isinstance(module, Linear)) or is_conv1d(module)


def matrix_of(layer: Any) -> Tensor:
    """A plain linear layer's weight as outputs x inputs. GPT-2's Conv1D stores it transposed."""
    return layer.weight.T if is_conv1d(layer) else layer.weight


def is_peft(module: nn.Module) -> bool:
    return type(module).__module__.startswith("peft.")


def pretrained_models(root: nn.Module) -> list[Any]:
    return list(filter(is_pretrained_model, root.modules()))


def obstacle(root: nn.Module, name: str) -> str | None:
    """What would be lost if this module were replaced with a quantised layer, if anything."""
    module, parent = root.get_submodule(name), root.get_submodule(name.rpartition(".")[0])
    if not is_linear(module):
        return f"{type(module).__name__} is not a linear layer"
    if isinstance(parent, nn.MultiheadAttention) or (
        isinstance(parent, nn.TransformerEncoderLayer) and parent.self_attn.batch_first
    ):
        return f"{type(parent).__name__} uses the weight without calling the layer"
    if (type(parent).__name__, name.rpartition(".")[2]) in _RESCALED:
        return f"{type(parent).__name__} rescales the weight in place"
    forward = type(module).forward
    if f"{forward.__module__}.{forward.__qualname__}" not in _PLAIN_FORWARDS:
        return f"{type(module).__name__} has a forward of its own"
    if "weight" not in module._parameters or set(module.state_dict()) - {"weight", "bias"}:
        return "it is parametrised, or holds more than a weight and a bias"
    if (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or "forward" in vars(module)
    ):
        return "it has hooks"
    if isinstance(module.weight, nn.UninitializedParameter) or 0 in module.get_parameter("weight").shape:
        return "it has no weights"
    return None


def survey(root: nn.Module, head: bool, skip: Iterable[str]) -> dict[str, Reason | None]:
    """Every plain linear layer and stack of experts by name, with the reason to leave it alone, if any."""
    modules = dict(root.named_modules(remove_duplicate=False))
    names = [name for name, module in modules.items() if is_linear(module) or holds_experts(module)]
    skipped = {modules[name] for name in _matching(skip, modules, names)}
    heads = heads_of(root)
    dtype = root.dtype if root in pretrained_models(root) else torch.float32

    def judge(name: str) -> Reason | None:
        module = modules[name]
        if module in skipped:
            return Reason("it is listed in `skip`")
        if module in heads and not head:
            return Reason("it is the head; `head=True` quantises it")
        if not is_linear(module):
            unknown = Reason(f"gemcut does not know how {type(module).__name__} lays out its experts", False)
            return None if can_unstack(module) else unknown
        if _is_adapter(name, modules):
            return Reason("it belongs to an adapter")
        if _is_router(name, modules):
            return Reason("it routes tokens to experts, where a small error changes the choice")
        if name.endswith(".dt_proj"):
            return Reason("the state-space scan uses its weight without calling the layer")
        if cause := obstacle(root, name):
            return Reason(cause, expected=False)
        if module.weight.dtype == torch.float32 != dtype:
            return Reason("the architecture keeps it in float32")
        return None

    reasons = {name: judge(name) for name in names}
    # A module with several names is left alone under all of them or under none.
    left = {modules[name]: reason for name, reason in reasons.items() if reason}
    return {name: left.get(modules[name]) for name in names}


def replaceable(root: nn.Module) -> list[str]:
    """The plain layers and stacks of experts that gemcut can stand in for, the head included."""
    return [name for name, reason in survey(root, head=True, skip=()).items() if reason is None]


def stored_plain(root: nn.Module, among_quantized: bool) -> dict[str, Reason]:
    """The reason for each plain layer of a checkpoint that is loaded as it is stored."""
    reason = Reason("the checkpoint stores it unquantised")
    if not among_quantized:
        reason = Reason("the checkpoint is not quantised, and no `format` was given", expected=False)
    return dict.fromkeys(survey(root, head=True, skip=()), reason)


def record(root: nn.Module, reasons: Mapping[str, Reason | None]) -> None:
    """Notes on each module why it keeps its own weights, for `explain`. None takes the note off."""
    for name, reason in reasons.items():
        attributes = vars(root.get_submodule(name))
        if reason:
            attributes[_LEFT_ALONE] = reason.text, reason.expected
        else:
            attributes.pop(_LEFT_ALONE, None)


def recorded(module: nn.Module) -> Reason | None:
    note = vars(module).get(_LEFT_ALONE)
    return Reason(*note) if note else None


def warn(reasons: dict[str, Reason], stacklevel: int = 3) -> None:
    names = [name for name, reason in reasons.items() if not reason.expected]
    if names:
        others = f" and {len(names) - 1} more are" if names[1:] else " is"
        warnings.warn(
            f"{names[0]}{others} not packed: {reasons[names[0]].text}. `gemcut.explain` lists every layer.",
            SlowPathWarning,
            stacklevel=stacklevel,
        )


def _matching(patterns: Iterable[str], modules: dict[str, nn.Module], names: list[str]) -> set[str]:
    known = [*names, *(name for name, module in modules.items() if isinstance(module, Linear | Experts))]
    found: set[str] = set()
    for pattern in patterns:
        matches = {name for name in known if fnmatchcase(f".{name}.", f"*.{pattern}.*")}
        if not matches:
            raise ArgumentError(
                f"`skip` has {pattern!r}, which names no linear layer; they begin {known[:4]}"
            )
        found |= matches
    return found


def heads_of(root: nn.Module) -> set[nn.Module | None]:
    tables = {id(module.weight) for module in root.modules() if isinstance(module, nn.Embedding)}
    heads: set[nn.Module | None] = {
        module
        for name, module in root.named_modules(remove_duplicate=False)
        if name.rpartition(".")[2] == "lm_head" or (is_linear(module) and id(module.weight) in tables)
    }
    for model in pretrained_models(root):
        heads.add(model.get_output_embeddings())
        heads.update(getattr(model, name, None) for name in ("score", "classifier", "qa_outputs"))
    return heads


def _is_adapter(name: str, modules: dict[str, nn.Module]) -> bool:
    """Whether it is one of PEFT's own layers, such as `lora_A.default`, and not the layer that it wraps."""
    holder, owner = (modules[".".join(name.split(".")[:-up])] for up in (1, 2))
    return isinstance(holder, nn.ModuleDict) and is_peft(owner)


def _is_router(name: str, modules: dict[str, nn.Module]) -> bool:
    parts = name.split(".")
    if "gate" in parts:
        block = modules[".".join(parts[: parts.index("gate")])]
        return any("expert" in child for child, _ in block.named_children())
    return "router" in parts or parts[-1] == "shared_expert_gate"
