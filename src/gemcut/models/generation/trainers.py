"""Recognises what trainers do to a model, such as wrapping its forward in autocast or turning on dropout."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import nn

# Wrappers that only forward a call without labels: (module, name) -> the closure variable that they call.
_PASSING_ON = {
    ("accelerate.utils.operations", "forward"): "model_forward",
    ("torch.amp.autocast_mode", "decorate_autocast"): "func",
    ("trl.trainer.utils", "_fused_forward"): "original_forward",
}
_RANDOM_SETTINGS = ("drop", "jitter")


class Wrapping(NamedTuple):
    is_plain: bool  # whether only known wrappers lie around the class's own forward
    autocast: torch.dtype | None  # the dtype of any autocast that they turn on


def unwrap_forward(module: nn.Module) -> Wrapping:
    forward: Any = vars(module).get("forward", type(module).forward)
    autocast = None
    while (forward := getattr(forward, "__func__", forward)) is not type(module).forward:
        if type(forward).__name__ == "ConvertOutputsToFp32":
            forward = forward.model_forward
            continue
        inner = None
        if inspect.isfunction(forward):
            inner = _PASSING_ON.get((forward.__globals__.get("__name__", ""), forward.__code__.co_name))
        variables = _closure(forward) if inner else {}
        if inner is None or inner not in variables:
            return Wrapping(False, None)
        if (context := variables.get("autocast_instance")) is not None and context._enabled:
            autocast = context.fast_dtype
        forward = variables[inner]
    return Wrapping(True, autocast)


def _closure(function: Any) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells}


def drops_out(module: nn.Module) -> bool:
    """Whether training mode makes this module's own work random."""
    if isinstance(module, nn.modules.dropout._DropoutNd):
        return module.p > 0
    settings = vars(module) | (vars(module.config) if hasattr(module, "generation_config") else {})
    return any(
        type(value) is float and value > 0 and any(word in name for word in _RANDOM_SETTINGS)
        for name, value in settings.items()
    )
