"""Gives a model the defaults of `generate` that `from_pretrained` would give it."""

import copy
import warnings
from functools import partial
from typing import Any

from transformers import GenerationConfig

from gemcut.checkpoints import Checkpoint
from gemcut.checkpoints.settings import read_json
from gemcut.errors import CheckpointError

GENERATION_CONFIG = "generation_config.json"
CUSTOM_GENERATE = "custom_generate/generate.py"


def generation_config(checkpoint: Checkpoint) -> GenerationConfig:
    """From its own file, or else from config.json, where older checkpoints keep these settings."""
    source = checkpoint.source
    file = source.find(GENERATION_CONFIG)
    if source.cannot_tell(GENERATION_CONFIG):
        warnings.warn(
            f"{source.not_cached(GENERATION_CONFIG)}. If there is such a file, `generate` lacks its "
            "settings, such as further end-of-text tokens",
            stacklevel=2,
        )
    try:
        if file:
            return GenerationConfig.from_dict(read_json(file))
        return GenerationConfig.from_model_config(copy.deepcopy(checkpoint.config))
    except (TypeError, ValueError, AttributeError) as error:
        raise CheckpointError(
            f"transformers refuses the generation settings in {file or checkpoint.config_file} ({error}); "
            "correct or delete them"
        ) from error


def use_custom_generate(model: Any, checkpoint: Checkpoint) -> None:
    """For a checkpoint whose code is trusted, and that brings a `generate` of its own."""
    source = checkpoint.source
    if source.find(CUSTOM_GENERATE):
        custom = model.load_custom_generate(
            source.name, trust_remote_code=True, revision=source.revision, **source.access.options
        )
        model.generate = partial(custom, model=model)
