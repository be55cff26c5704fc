"""transformers' own modules of experts, which hold their weights in 3-D tensors."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gemcut.backend.torch.experts import NAMES
from gemcut.backend.torch.ops.experts import Activation
from gemcut.backend.torch.ops.experts.stack import FUNCTIONS
from gemcut.backend.torch.ops.experts.stacking import Gate, join_gate, split_gate
from gemcut.models import compat

# The gate, up and down projections, as checkpoints name them.
COMMON_NAMES = NAMES
MIXTRAL_NAMES = ("w1", "w3", "w2")
# Inputs on which to compare activations: fine near zero, and far beyond any clamp.
_PROBES = (0.0, 0.3, 0.8, 1.5, 2.7, 5.0, 12.0, 100.0, 1e4)
_QUICK_GELU = 1.702


def holds_experts(module: nn.Module) -> bool:
    named_so = "expert" in type(module).__name__.lower()
    is_ours = type(module).__module__.startswith("gemcut.")
    return named_so and not is_ours and any(one.dim() > 1 for one in module.parameters(recurse=False))


def is_llama4_stack(module: nn.Module) -> bool:
    """Llama 4's experts do not follow transformers' common interface: each is given every token."""
    return type(module).__name__ == "Llama4TextExperts"


def can_unstack(module: nn.Module) -> bool:
    """Whether it is Llama 4's, or follows transformers' common interface for experts with no norms."""
    has_interface = compat.has_experts_interface(module) and hasattr(module, "is_transposed")
    if not (has_interface or is_llama4_stack(module)) or getattr(module, "has_post_expert_norm", False):
        return False
    stack = PlainStack(module)
    return set(module.state_dict()) - set(stack.bias_keys) == set(stack.keys)


@dataclass(frozen=True)
class PlainStack:
    """A uniform view of a module that `can_unstack`, whichever layout it stores its weights in."""

    module: Any

    @property
    def gate(self) -> Gate:
        if not getattr(self.module, "has_gate", True):
            return None
        return "joined" if getattr(self.module, "is_concatenated", True) else "interleaved"

    @property
    def transposed(self) -> bool:
        return is_llama4_stack(self.module) or self.module.is_transposed

    @property
    def keys(self) -> tuple[str, str]:
        """The names of the module's two weights."""
        return "gate_up_proj" if self.gate else "up_proj", "down_proj"

    @property
    def bias_keys(self) -> tuple[str, ...]:
        return tuple(f"{key}_bias" for key in self.keys)

    def own_names(self, names: Sequence[str]) -> tuple[str, ...]:
        """Takes the names of gate, up and down, and drops the gate's if the experts have none."""
        return tuple(names[-3 if self.gate else -2 :])

    def matrices(self) -> list[Tensor]:
        """Views of the gate (if any), up and down, each [experts, outputs, inputs]."""
        first, down = (getattr(self.module, key).detach() for key in self.keys)
        first, down = (first.mT, down.mT) if self.transposed else (first, down)
        return [*split_gate(first, self.gate), down]

    def stored_biases(self) -> dict[str, nn.Parameter]:
        return {
            key: bias
            for key, bias in self.module._parameters.items()
            if key in self.bias_keys and bias is not None
        }

    def split_biases(self, stored: dict[str, Any]) -> list[Tensor | None]:
        """A bias or None for each of `matrices`."""
        first, down = map(stored.get, self.bias_keys)
        return [*([None] * (2 if self.gate else 1) if first is None else split_gate(first, self.gate)), down]

    def joined(self, keys: Sequence[str], parts: Sequence[Any]) -> dict[str, Tensor]:
        """The inverse of `matrices` or of `split_biases`."""
        *inner, down = parts
        found = zip(keys, (None if inner[0] is None else join_gate(inner, self.gate), down), strict=True)
        return {
            key: (tensor.mT if self.transposed and tensor.dim() == 3 else tensor).contiguous()
            for key, tensor in found
            if tensor is not None
        }

    def emptied(self) -> nn.Module:
        """A copy without weights, which still knows the layout and the activation."""
        empty = copy.copy(self.module)
        empty._parameters = {}
        return empty

    def activate(self, inner: Sequence[Tensor]) -> Tensor:
        """Applies the module's own activation to the outputs of the gate (if any) and of up."""
        if self.gate is None:
            return self.module.act_fn(inner[0])
        if is_llama4_stack(self.module):
            return self.module.act_fn(inner[0]) * inner[1]
        return compat.apply_gate(self.module, join_gate(inner, self.gate))

    def activation(self) -> Activation | None:
        """The kernels' activation that gives the module's own results, or None.

        It is found by comparing numbers. The module's attributes only suggest the candidates.
        """
        values = torch.tensor([*_PROBES, *(-value for value in _PROBES)], dtype=torch.float32, device="cpu")
        gate, up = (grid.contiguous() for grid in torch.meshgrid(values, values, indexing="ij"))
        theirs = self.activate([gate, up] if self.gate else [up])
        tolerance = 1e-5 * (1 + up.abs() + theirs.abs())
        for candidate in self._candidates():
            if ((candidate(gate if self.gate else None, up) - theirs).abs() <= tolerance).all():
                return candidate
        return None

    def _candidates(self) -> Iterator[Activation]:
        def setting(name: str, default: float) -> float:
            value = getattr(self.module, name, getattr(self.module, f"swiglu_{name}", None))
            return float(value) if isinstance(value, int | float) else default

        for limit in dict.fromkeys((math.inf, setting("limit", math.inf))):
            for offset in (0.0, 1.0):
                yield from (Activation(function, limit, offset) for function in FUNCTIONS)
                yield Activation("silu", limit, offset, setting("alpha", _QUICK_GELU))
