"""Stored tensors that have no place in the model: which are harmless, and which mean that it is wrong."""

import re
from typing import Any

from gemcut.checkpoints import Checkpoint, Stored, StoredTensor, Unreadable
from gemcut.checkpoints.layouts import CACHE_SCALES
from gemcut.errors import CheckpointError
from gemcut.models import compat
from gemcut.models.quantizing.selection import is_linear

MISMATCH = (
    "config.json does not describe these weights, so correct its sizes and `architectures`, "
    "or upgrade transformers"
)
# Masks and tables that older releases of transformers saved, and that models now compute.
_OBSOLETE = (
    r"\.rotary_emb\.inv_freq$",
    r"(^|\.)position_ids$",
    r"\.(attn|attention|crossattention)\.(masked_bias|bias|causal_mask)$",
)


def check_left_over(model: Any, left_over: dict[str, Stored], checkpoint: Checkpoint) -> list[str]:
    """Refuses those within the model's own layers. Returns those of other modules, such as a value head."""
    ignored = [*_OBSOLETE, *compat.unexpected_patterns(model)]
    drafts = checkpoint.drafts([stored.name for stored in left_over.values()])
    computed = {name for name, _ in model.named_buffers(remove_duplicate=False)}
    modules, prefix = dict(model.named_modules(remove_duplicate=False)), f"{model.base_model_prefix}."

    def spellings(name: str) -> list[str]:
        return [one for one in (name, prefix + name, name.removeprefix(prefix)) if one in modules]

    def is_harmless(name: str, stored: Stored) -> bool:
        if name in computed or stored.name in drafts:
            return True
        if any(re.search(pattern, name) or re.search(pattern, stored.name) for pattern in ignored):
            return True
        layer, _, part = name.rpartition(".")
        if part in CACHE_SCALES:
            return checkpoint.reader is not None
        # AutoGPTQ gives a bias of zeros to layers that have none.
        if part == "bias" and isinstance(stored, StoredTensor) and holds_values(stored):
            return any(is_linear(modules[one]) for one in spellings(layer)) and not stored.read().any()
        return False

    def is_foreign(name: str) -> bool:
        parts = name.split(".")
        owners = (one for end in range(1, len(parts)) for one in spellings(".".join(parts[:end])))
        return all(compat.is_pretrained_model(modules[owner]) for owner in owners)

    unknown = {name: stored for name, stored in left_over.items() if not is_harmless(name, stored)}
    if extra := [stored for name, stored in unknown.items() if not is_foreign(name)]:
        raise CheckpointError(_refusal(model, extra, checkpoint))
    return [stored.name for stored in unknown.values()]


def holds_values(stored: StoredTensor) -> bool:
    return stored.dtype.is_floating_point and stored.dtype.itemsize > 1


def listing(names: list[str]) -> str:
    if len(names) > 3:
        return f"{', '.join(names[:3])} and {len(names) - 3} more are"
    return f"{', '.join(names)} {'are' if names[1:] else 'is'}"


def _refusal(model: Any, extra: list[Stored], checkpoint: Checkpoint) -> str:
    if unreadable := next((item for item in extra if isinstance(item, Unreadable)), None):
        return unreadable.problem
    remedy = MISMATCH
    if checkpoint.reader is None and any(re.search("qweight|_packed|_scale", item.name) for item in extra):
        remedy = "the weights look quantised, so restore the quantization_config in config.json"
    elif checkpoint.reader is not None and re.search("expert|scale|zero", extra[0].name):
        remedy = "gemcut does not read this layout, so quantise the original model with `gemcut quantize`"
    return (
        f"{extra[0].file}: {listing([item.name for item in extra])} left over, with no place in "
        f"{type(model).__name__}; {remedy}"
    )
