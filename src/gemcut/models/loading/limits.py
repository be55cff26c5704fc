"""Limits on the sizes that a config claims, so that a corrupt one fails early and does not exhaust memory."""

import re
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from gemcut.checkpoints import Checkpoint
from gemcut.errors import CheckpointError
from gemcut.models.experts import COMMON_NAMES, can_unstack

MAX_LAYERS = 1024
MAX_COUNT = 1 << 20  # of heads, experts or labels
MAX_TRUSTED_COUNT = 1 << 16  # a greater count is slow to build, so a stored tensor must confirm it
MAX_PARAMETER_TENSORS = 1 << 18
MAX_TABLE_BYTES = 4 << 30  # buffers that are computed, such as masks and position tables

_LAYERS = re.compile(r"(^|_)(n|num)_(\w+_)?layers?$|(en|de)coder_layers$|^depth$")
_COUNTS = re.compile(r"(^|_)(n|num)_(\w+_)?(heads?|experts?|labels)$")


def absurd(checkpoint: Checkpoint, claim: str) -> CheckpointError:
    return CheckpointError(f"{checkpoint.config_file} {claim}; correct it")


def check_counts(checkpoint: Checkpoint, values: dict[str, Any]) -> None:
    """`values` is the checkpoint's config, or an object within it."""
    for key, value in values.items():
        limit = MAX_LAYERS if _LAYERS.search(key) else MAX_COUNT if _COUNTS.search(key) else None
        if isinstance(value, dict):
            check_counts(checkpoint, value)
        elif limit and isinstance(value, int | float):
            if value > limit:
                raise absurd(checkpoint, f"gives {key} as {value}, which is over the limit of {limit}")
            if value > MAX_TRUSTED_COUNT and not _is_borne_out(checkpoint, values, value):
                raise absurd(checkpoint, f"gives {key} as {value}, but no stored tensor is of that size")


def most_parameters(stored_tensors: int | None) -> int:
    """How many parameters a model may register. Generous, since a stored tensor may be split or tied."""
    if stored_tensors is None:
        return MAX_PARAMETER_TENSORS
    return min(MAX_PARAMETER_TENSORS, 4096 + 16 * stored_tensors)


def check_outline(checkpoint: Checkpoint, model: nn.Module, tables: Iterable[Tensor]) -> None:
    """Limits what is free on the meta device but not later: computed tables, and the number of experts."""
    if sum(table.nbytes for table in tables) > MAX_TABLE_BYTES:
        raise absurd(checkpoint, f"calls for over {MAX_TABLE_BYTES >> 30} GiB of masks and position tables")
    experts = sum(len(stack.get_parameter("down_proj")) for stack in model.modules() if can_unstack(stack))
    if experts * len(COMMON_NAMES) > MAX_PARAMETER_TENSORS:
        raise absurd(checkpoint, f"calls for over {MAX_PARAMETER_TENSORS} weight tensors")


def _is_borne_out(checkpoint: Checkpoint, values: dict[str, Any], count: float) -> bool:
    labels = values.get("id2label")
    if isinstance(labels, dict) and len(labels) == count:
        return True
    return any(count in stored.shape for stored in checkpoint.contents().values())
