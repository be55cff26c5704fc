"""Puts a checkpoint's PEFT adapter on its base model, as `from_pretrained` does."""

import importlib.util
import warnings
from typing import Any

import torch

from gemcut.checkpoints import Checkpoint, Source
from gemcut.errors import CheckpointError, GemcutError

WEIGHTS = "adapter_model.safetensors"


def fetch_adapter(checkpoint: Checkpoint) -> Source | None:
    """The adapter to load, if any. Whatever stands in its way is found before the base model is read."""
    if (adapter := checkpoint.adapter) is None:
        return None
    if importlib.util.find_spec("peft") is None:
        problem = f"{adapter.name} holds an adapter, which needs PEFT; run `pip install peft`"
    elif adapter.find(WEIGHTS):
        return adapter
    elif adapter.cannot_tell(WEIGHTS):
        raise adapter.not_cached(WEIGHTS)
    else:
        problem = (
            f"{adapter.name} has an adapter's config but no {WEIGHTS}; gemcut opens no pickle, so load it "
            "with PEFT if you trust it, and `save_pretrained` it again"
        )
    if adapter != checkpoint.source:
        raise CheckpointError(problem)
    warnings.warn(f"{problem}. The model is loaded without it", stacklevel=4)
    return None


def attach_adapter(model: Any, adapter: Source) -> None:
    remedy = "check its `base_model_name_or_path`, or merge it into the unquantised base and load that"
    try:
        report = model.load_adapter(str(adapter.folder))
    except (GemcutError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # PEFT and transformers refuse an adapter in many ways
        cause = " ".join(str(error).split())[:300]
        raise CheckpointError(f"the adapter {adapter.name} does not load ({cause}); {remedy}") from error
    # transformers only logs these, and leaves the adapter partly random or partly unused.
    if report and (strays := sorted({*report.missing_keys, *report.unexpected_keys})):
        raise CheckpointError(f"the adapter {adapter.name} does not fit the model at {strays[0]}; {remedy}")
