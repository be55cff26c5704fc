"""The type of a model's activations: the one that was asked for, or its checkpoint's."""

from collections import Counter

import torch

from gemcut.checkpoints import Stored, StoredTensor
from gemcut.errors import ArgumentError
from gemcut.formats.base import FLOATS, dtype_name
from gemcut.models.loading.architecture import Architecture


def parse_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    if dtype is None or dtype == "auto":
        return None
    for known in FLOATS:
        if dtype in (known, dtype_name(known)):
            return known
    raise ArgumentError(f"the dtype must be bfloat16, float16 or float32, not {dtype!r:.80}")


def stored_dtype(architecture: Architecture, contents: dict[str, Stored]) -> torch.dtype:
    """The config's dtype, or else the one that most plain tensors have. With no tensors, bfloat16."""
    if architecture.config.dtype in FLOATS:
        return architecture.config.dtype
    if not contents:
        return torch.bfloat16
    found = Counter(item.dtype for item in contents.values() if isinstance(item, StoredTensor))
    return max(reversed(FLOATS), key=lambda dtype: found[dtype])
