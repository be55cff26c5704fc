"""Mixtures of experts. transformers stacks them in 3-D tensors; gemcut gives each its own layers."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gemcut.errors import ArgumentError
from gemcut.models import compat

# The gate, up and down projections, as checkpoints name them.
COMMON_NAMES = ("gate_proj", "up_proj", "down_proj")
MIXTRAL_NAMES = ("w1", "w3", "w2")
EXPERT_LAYERS = ".*[.]experts[.].*"


def holds_experts(module: nn.Module) -> bool:
    named_so = "expert" in type(module).__name__.lower()
    return named_so and any(parameter.dim() > 1 for parameter in module.parameters(recurse=False))


def can_unstack(module: nn.Module) -> bool:
    """Whether it follows transformers' common interface for experts, with no biases or norms."""
    if not compat.has_experts_interface(module) or getattr(module, "is_transposed", True):
        return False
    first = "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj"
    is_plain = getattr(module, "is_concatenated", True) and not getattr(module, "has_post_expert_norm", False)
    return is_plain and set(module.state_dict()) == {first, "down_proj"}


class Experts(nn.ModuleList):
    """Runs the chosen experts one after another, so it reads the router's choice back from the GPU."""

    original: Any

    def __init__(self, stacked: Any, names: tuple[str, str, str]) -> None:
        """The layers are `nn.Linear` views of the stacked weights, ready to be replaced."""
        has_gate = getattr(stacked, "has_gate", True)
        weights = (*(stacked.gate_up_proj.chunk(2, 1) if has_gate else [stacked.up_proj]), stacked.down_proj)
        self.names = names if has_gate else names[1:]
        super().__init__(
            nn.ModuleDict(dict(zip(self.names, map(_linear, expert), strict=True)))
            for expert in zip(*weights, strict=True)
        )
        self.num_experts = len(self)
        # Kept for its activation: without its weights, and not as a child among the experts.
        vars(self)["original"] = copy.copy(stacked)
        self.original._parameters = {}

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        activate = partial(compat.apply_gate, self.original) if len(self.names) == 3 else self.original.act_fn
        tokens, top_k = top_k_index.shape
        choices = top_k_index.flatten()
        counts = torch.bincount(choices, minlength=len(self)).tolist()
        outputs = hidden_states.new_zeros(tokens * top_k, hidden_states.shape[-1])
        # A router may choose an index past the last expert, to mean none.
        for expert, slots in zip(self, choices.argsort(stable=True).split(counts), strict=False):
            if len(slots):
                *inner, down = (expert.get_submodule(name) for name in self.names)
                if any(hasattr(layer, "base_layer") for layer in (*inner, down)):
                    raise ArgumentError(
                        "PEFT could not load an adapter of packed experts again, since it expects them "
                        f"stacked; leave them out with exclude_modules={EXPERT_LAYERS!r}"
                    )
                x = hidden_states[slots // top_k]
                outputs[slots] = down(activate(torch.cat([layer(x) for layer in inner], -1)))
        weighted = outputs.unflatten(0, (tokens, top_k)) * top_k_weights[..., None]
        return weighted.sum(1).to(hidden_states.dtype)


def _linear(weight: Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight.detach())
    return layer
