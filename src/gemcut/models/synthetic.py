"""A model with random weights, for timing an architecture without fetching it."""

import os

import torch
from torch import nn
from transformers import PreTrainedModel

from gemcut.checkpoints import Checkpoint
from gemcut.models.architecture import Architecture
from gemcut.models.layers import is_linear, record, survey
from gemcut.models.progress import track
from gemcut.models.swap import Recipe, settle


def random_model(
    source: str | os.PathLike[str], recipe: Recipe | None, device: torch.device, dtype: torch.dtype
) -> PreTrainedModel:
    """Reads only the config. Like `load`, it never holds the whole 16-bit model."""
    model = Architecture(Checkpoint.open(source)).without_weights(dtype)
    reasons = survey(model, head=False, skip=())
    generator = torch.Generator(device).manual_seed(0)
    made: dict[nn.Parameter, nn.Parameter] = {}  # tied weights stay tied

    for name, module in track(list(model.named_modules()), "Making random weights"):
        chosen = recipe and is_linear(module) and reasons.get(name, "") is None
        for part, blank in list(module.named_parameters(recurse=False)):
            if blank.is_meta and blank not in made:
                values = torch.empty_like(blank, device=device)
                is_gain = blank.dim() == 1 and part == "weight"
                made[blank] = nn.Parameter(values.normal_(float(is_gain), 0.02, generator=generator))
            setattr(module, part, made.get(blank, blank))
            if chosen:
                made.pop(blank, None)
        if recipe and chosen:
            model.set_submodule(name, recipe.apply(module, module.weight, name))
            module.weight = None
    if recipe:
        record(model, {name: reason for name, reason in reasons.items() if reason})
        settle(model)
    return model.to(device)
