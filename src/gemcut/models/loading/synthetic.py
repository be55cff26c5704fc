"""A model with random weights, for timing an architecture without fetching it."""

import os

import torch
from torch import nn
from transformers import GenerationMixin, PreTrainedModel

from gemcut.backend.torch.dense import DENSE
from gemcut.checkpoints import Checkpoint
from gemcut.formats.base import FLOATS
from gemcut.models.generation.switch import set_fast_generate
from gemcut.models.loading.architecture import Architecture
from gemcut.models.loading.dtypes import parse_dtype
from gemcut.models.parallel.placement import choose_device
from gemcut.models.progress import track
from gemcut.models.quantizing.policies import assign
from gemcut.models.quantizing.selection import is_linear, record, survey
from gemcut.models.quantizing.swap import Recipe, settle
from gemcut.routing.policy import Policy


def random_model(
    source: str | os.PathLike[str],
    format: str | None = None,
    *,
    device: str | None = None,
    dtype: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> PreTrainedModel:
    """As `load`, but it reads only the config. It too never holds the whole 16-bit model."""
    place, recipe = choose_device(device), None if format is None else Recipe.make(format, None, None)
    architecture = Architecture(Checkpoint.open(source, revision), trust_remote_code)
    stored = architecture.config.dtype if architecture.config.dtype in FLOATS else torch.bfloat16
    model = architecture.without_weights(parse_dtype(dtype) or stored)
    reasons = survey(model, head=format == DENSE, skip=())
    generator = torch.Generator(place).manual_seed(0)
    made: dict[nn.Parameter, nn.Parameter] = {}  # tied weights stay tied

    for name, module in track(list(model.named_modules()), "Making random weights"):
        chosen = recipe and reasons.get(name, "") is None
        for part, blank in list(module.named_parameters(recurse=False)):
            if blank.is_meta and blank not in made:
                values = torch.empty_like(blank, device=place)
                is_gain = blank.dim() == 1 and part == "weight"
                made[blank] = nn.Parameter(values.normal_(float(is_gain), 0.02, generator=generator))
            setattr(module, part, made.get(blank, blank))
            if chosen:
                made.pop(blank, None)
        if recipe and chosen:
            if is_linear(module):
                model.set_submodule(name, recipe.apply(module, module.weight, name))
                module.weight = None
            else:
                model.set_submodule(name, recipe.apply_to_experts(model, name))
                module.to("meta")  # frees the stack
    if recipe:
        record(model, reasons)
        settle(model)
    assign(model, Policy.make(), reasons if format == DENSE else ())
    model.to(place)
    if isinstance(model, GenerationMixin):
        set_fast_generate(model)
    return model
