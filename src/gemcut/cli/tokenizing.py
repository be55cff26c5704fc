"""A checkpoint's tokenizer, with errors that say what to do where it has none."""

from contextlib import suppress
from functools import partial
from typing import Any

from transformers import PreTrainedConfig

from gemcut.checkpoints import Checkpoint
from gemcut.errors import ArgumentError, CheckpointError
from gemcut.models.corpus.tokenizer import tokenizer_of
from gemcut.models.corpus.windows import Reader
from gemcut.models.loading.architecture import Architecture


def load_tokenizer(checkpoint: Checkpoint, trust_remote_code: bool) -> Any:
    adapter = checkpoint.adapter
    source = adapter if adapter and adapter.find("tokenizer_config.json") else checkpoint.source
    config: PreTrainedConfig = Architecture(checkpoint, trust_remote_code).config
    remedy = "copy the original model's tokenizer files into its folder"
    return tokenizer_of(source, config, trust_remote_code, remedy, CheckpointError)


def reader_for(checkpoint: Checkpoint, original: Checkpoint | None, trust_remote_code: bool) -> Reader:
    """Tokenises text to measure on, with the original's tokenizer if there is one. The two must agree."""

    def own(one: Checkpoint) -> Reader:
        return Reader.of(
            Architecture(one, trust_remote_code).config, partial(load_tokenizer, one, trust_remote_code)
        )

    ours = own(checkpoint)
    if original is None:
        return ours
    theirs = own(original)
    alike = ours.vocabulary == theirs.vocabulary
    with suppress(CheckpointError):  # a quantised checkpoint often comes without a tokenizer
        alike = alike and ours.tokenizer.get_vocab() == theirs.tokenizer.get_vocab()
    if not alike:
        raise ArgumentError(
            f"{checkpoint.source.name} and {original.source.name} have different vocabularies, so their "
            "predictions cannot be compared; name the model that this one was quantised from"
        )
    theirs.context = ours.fitted(theirs.context) if theirs.context else ours.context
    return theirs
