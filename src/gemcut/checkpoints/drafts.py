"""The draft layers of multi-token prediction. Checkpoints hold them, but the model's logits use none."""

import re
from collections.abc import Collection
from typing import Any

_NAMED = re.compile(r"(^|\.)mtp(_layers?|_block)?\.")
_NUMBERED = re.compile(r"(?:(?:model|language_model)\.)*layers\.(\d{1,9})\.")
_COUNTS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers")


def drafts_among(names: Collection[str], config: dict[str, Any]) -> set[str]:
    """Qwen names them `mtp`. DeepSeek and GLM number them on from the model's last layer."""
    numbers = {name: int(match[1]) for name in names if (match := _NUMBERED.match(name))}
    # A config need not announce them, and only they have this projection.
    marked = {number for name, number in numbers.items() if ".eh_proj." in name}
    first, count = layer_counts(config)
    return {name for name in names if _NAMED.search(name)} | {
        name for name, number in numbers.items() if number in marked or first <= number < first + count
    }


def layer_counts(config: dict[str, Any]) -> tuple[int, int]:
    """How many layers the model has, and how many draft layers follow them."""
    text = config.get("text_config")
    values = config | text if isinstance(text, dict) else config
    first = values.get("num_hidden_layers")
    count = next((values[key] for key in _COUNTS if values.get(key)), 0)
    return (first, count) if isinstance(first, int) and isinstance(count, int) else (0, 0)
