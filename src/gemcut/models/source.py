"""The checkpoint that `load` read a model from, where its tokenizer and its other files are."""

from typing import Any

from gemcut.checkpoints import Source

_SOURCE = "_gemcut_source"  # an attribute that `load` sets; users' pickles hold it


def source_of(model: Any) -> Source | None:
    return getattr(model, _SOURCE, None)
