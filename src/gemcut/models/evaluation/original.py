"""Loading the unquantised model beside the quantised one, for which the GPU may have no room."""

import os
import warnings
from typing import Any

import torch

from gemcut.checkpoints import Checkpoint
from gemcut.errors import ArgumentError, SlowPathWarning
from gemcut.models.arguments import is_causal_lm
from gemcut.models.loading.load import load
from gemcut.models.shadow import free_bytes, shadow, size_of, streamed

_SPARE_BYTES = 4 << 30  # for a window's logits and activations


def require_language_model(model: Any) -> None:
    if not is_causal_lm(model):
        raise ArgumentError(f"{type(model).__name__} is no causal language model, so it has no perplexity")


def fits_in_memory(checkpoint: Checkpoint) -> bool:
    """Whether the original would leave a quarter of the machine's memory."""
    size = sum(file.stat().st_size for file in checkpoint.source.folder.glob("model*.safetensors"))
    return not hasattr(os, "sysconf") or size < 0.75 * os.sysconf("SC_PHYS_PAGES") * os.sysconf(
        "SC_PAGE_SIZE"
    )


def load_original(source: str, model: Any, **options: Any) -> Any:
    """Loads it in the dtype of `model`, and on the same device if there is room."""
    original = load(source, device="cpu", dtype=model.dtype, fast_generate=False, **options)
    require_language_model(original)
    if model.device.type == "cpu":
        return original
    if size_of(original) + _SPARE_BYTES < free_bytes(model.device):
        return shadow(original, model.device)
    warnings.warn(
        "the GPU has no room for the original too, so its blocks are copied there in turn, which is slow",
        SlowPathWarning,
        stacklevel=2,
    )
    return streamed(original, torch.device(model.device))
