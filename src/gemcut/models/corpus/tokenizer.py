"""The tokenizer that belongs to a model."""

from typing import Any

from transformers import AutoTokenizer

from gemcut.checkpoints import Source
from gemcut.errors import ArgumentError, GemcutError

_REMEDY = "pass gemcut.Calibration(data, tokenizer=...), or token ids"


def tokenizer_of(
    source: Source | str,
    config: Any,
    trust_remote_code: bool = False,
    remedy: str = _REMEDY,
    failure: type[GemcutError] = ArgumentError,
) -> Any:
    """`source` is the checkpoint that `load` read, or the name that `from_pretrained` was given."""
    if not source:
        raise failure(f"the model came from no checkpoint, so its tokenizer is unknown; {remedy}")
    name, options = source, {}
    if isinstance(source, Source):
        name = source.repository or str(source.folder)
        if source.repository:
            options = {"revision": source.revision, "subfolder": source.subfolder, **source.access.options}
    try:
        found = AutoTokenizer.from_pretrained(
            name, config=config, trust_remote_code=trust_remote_code, **options
        )
    except Exception as error:  # each kind of tokenizer fails in its own way
        cause = str(error).strip().partition("\n")[0].rstrip(": ")
        raise failure(f"{name} has no usable tokenizer ({cause}); {remedy}") from error
    if len(found) <= len(found.all_special_tokens) + 1:  # what some make of a folder without their files
        raise failure(f"{name} has no usable tokenizer; {remedy}")
    return found
