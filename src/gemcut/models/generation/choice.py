"""Which loop a model takes on a device. `explain` and `generate` both ask here, and no GPU is needed."""

from dataclasses import dataclass
from typing import Any

import torch

from gemcut.engine.parts import Unsupported
from gemcut.models.generation import obstacles, probe
from gemcut.models.generation.trainers import unwrap_forward
from gemcut.routing.devices import Device


@dataclass(frozen=True)
class Loop:
    """How `generate` decodes: "fused" (the engine), "graph" (the model's forward, captured) or "stock"."""

    kind: str
    reason: str


FUSED = Loop("fused", "gemcut's engine runs the prompt and each token, over a paged KV cache and CUDA graphs")


def autocast_dtype(model: Any, device_type: str = "cuda") -> torch.dtype | None:
    """The autocast dtype that a trainer's wrapper turns on, or else the caller's; None without autocast."""
    is_on = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    ambient = torch.get_autocast_dtype(device_type) if is_on else None
    return unwrap_forward(model).autocast or ambient


def why_not_fused(model: Any, stock_class: type, dtype: torch.dtype, device: Device) -> str | None:
    try:
        obstacles.check_for_engine(model, dtype, device)
        probe.check(model, stock_class)
    except Unsupported as reason:
        return str(reason)
    return None


def stock_loop(model: Any, stock_class: type, dtype: torch.dtype, device: Device) -> Loop | None:
    """The stock loop with its reason, if no CUDA graph can serve the model; else None."""
    try:
        obstacles.check_for_any_graph(model, stock_class, dtype, device)
    except Unsupported as reason:
        return Loop("stock", str(reason))
    return None


def fast_loop(model: Any, unfused: str | None) -> Loop:
    """The loop for a model that `stock_loop` has passed. `unfused` is the result of `why_not_fused`."""
    if unfused is None:
        return FUSED
    try:
        obstacles.check_for_capture(model)
    except Unsupported as reason:
        return Loop("stock", f"{reason}; and it is not fused because {unfused}")
    return Loop("graph", f"one CUDA graph a token, not fused because {unfused}")
