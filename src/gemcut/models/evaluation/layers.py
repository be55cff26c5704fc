"""Which quantised layers cost most.

Let each layer's error be scaled by a factor of its own. Near the original, the KL divergence is quadratic in
those factors, so half its derivatives by them add up to it. One backward pass thus shares the divergence out
among all the layers, where trying each in turn would take a forward pass for every one.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from gemcut.backend.torch.experts import Experts
from gemcut.backend.torch.linear import Linear
from gemcut.errors import ArgumentError
from gemcut.models.evaluation.scores import divergence, log_probabilities
from gemcut.models.evaluation.texts import Texts
from gemcut.models.experts import SeparateExperts
from gemcut.models.progress import track
from gemcut.models.shadow import shadow


@dataclass(frozen=True)
class LayerLoss:
    name: str
    kl: float  # its part of the model's; negative if its error offsets those of others


def quantized_layers(model: nn.Module) -> dict[str, nn.Module]:
    """The quantised layers, in the model's order. A block's experts count as one, as for `skip`."""
    found: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        inside = bool(found) and name.startswith(f"{next(reversed(found))}.")
        if isinstance(module, Linear | Experts | SeparateExperts) and not inside:
            found[name] = module
    return found


def losses(model: Any, original: Any, texts: Texts) -> list[LayerLoss]:
    """Each quantised layer's share of the KL divergence, in the model's order."""
    layers, plain = quantized_layers(model), dict(original.named_modules())
    if not layers:
        raise ArgumentError("the model has no quantised layers to list; give a `format` (--format)")
    if stray := next((name for name in layers if name not in plain), None):
        raise ArgumentError(f"the original has no {stray}; name the model that this one was quantised from")
    factors = torch.ones(len(layers), dtype=torch.float32, device="cpu", requires_grad=True)

    def scale_error(index: int, name: str, layer: nn.Module, args: tuple, kwargs: dict, y: Tensor) -> Tensor:
        with torch.no_grad():
            args, kwargs = tree_map_only(Tensor, Tensor.detach, (args, kwargs))
            exact = shadow(plain[name], y.device)(*args, **kwargs)
            if exact.shape != y.shape:
                raise ArgumentError(
                    f"the original's {name} has another shape; name this model's own original"
                )
        return y + (factors[index] - 1).to(y) * (y.detach() - exact)

    every, total = [window for found in texts.values() for window in found], torch.zeros_like(factors)
    hooks = [
        layer.register_forward_hook(partial(scale_error, index, name), with_kwargs=True)
        for index, (name, layer) in enumerate(layers.items())
    ]
    try:
        for window in track(every, "Measuring the layers"):
            with torch.no_grad():
                theirs = log_probabilities(original, window, "the original")
            with torch.enable_grad():
                ours = log_probabilities(model, window, "the model")
                total += torch.autograd.grad(divergence(ours, theirs.to(ours.device)), factors)[0]
    finally:
        for hook in hooks:
            hook.remove()
    parts = total / (2 * sum(len(window) - 1 for window in every))
    if not parts.isfinite().all():
        raise ArgumentError(
            "the layers' gradients are not finite; if the model is float16, use --dtype bfloat16"
        )
    return [LayerLoss(name, part) for name, part in zip(layers, parts.tolist(), strict=True)]
