"""Llama 4's experts, which lie outside transformers' common interface, with layers of their own."""

from typing import Any

from torch import Tensor, nn

from gemcut.models.experts import COMMON_NAMES, Experts


def is_llama4_stack(module: nn.Module) -> bool:
    """Its weights are [expert, input, output], and all the gate's outputs come first."""
    return type(module).__name__ == "Llama4TextExperts"


class Llama4Experts(Experts):
    """Takes every token once for each expert, as zeros where the router did not choose that expert."""

    def __init__(self, stacked: Any) -> None:
        super().__init__(_OutputsFirst(stacked), COMMON_NAMES)

    def forward(self, hidden_states: Tensor) -> Tensor:  # type: ignore[override]
        rows = hidden_states.reshape(-1, hidden_states.shape[-1])
        chosen = rows.any(1).nonzero()  # an expert has no biases, so it turns zeros into zeros
        experts = chosen // max(len(rows) // len(self), 1)
        outputs = super().forward(rows[chosen[:, 0]], experts, rows.new_ones(chosen.shape))
        return rows.new_zeros(rows.shape).index_copy(0, chosen[:, 0], outputs)


class _OutputsFirst(nn.Module):
    """The stack as the common interface would have it."""

    def __init__(self, stacked: Any) -> None:
        super().__init__()
        self.gate_up_proj = nn.Parameter(stacked.gate_up_proj.detach().mT)
        self.down_proj = nn.Parameter(stacked.down_proj.detach().mT)
        self.act_fn = stacked.act_fn

    def _apply_gate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, -1)
        return self.act_fn(gate) * up
