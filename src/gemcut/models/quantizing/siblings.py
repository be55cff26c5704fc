"""Layers that take the same input, and that serving engines therefore fuse into one matmul."""

from collections.abc import Container

import torch
from torch import Tensor

from gemcut.formats.base import FLOATS

# As vLLM fuses them.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("q", "k", "v"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("c_fc_0", "c_fc_1"),
    ("wi_0", "wi_1"),
)
_GROUPS = {part: group for group in _FUSED for part in group}


def fused_with(name: str, among: Container[str]) -> tuple[str, ...]:
    """The layer and its siblings, in the order in which they are joined."""
    parent, dot, part = name.rpartition(".")
    siblings = (parent + dot + sibling for sibling in _GROUPS.get(part, (part,)))
    return tuple(sibling for sibling in siblings if sibling == name or sibling in among)


def peak_of(weight: Tensor) -> float:
    """The largest magnitude, or 0 for a weight that is unusable, which its own layer then reports."""
    if weight.is_meta or weight.dtype not in FLOATS:
        return 0.0
    low, high = torch.aminmax(weight.detach())
    return float(torch.maximum(high, -low).nan_to_num(0.0, 0.0))
