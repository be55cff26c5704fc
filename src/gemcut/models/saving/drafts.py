"""Copies the source's multi-token prediction layers, which other engines use for speculative decoding."""

import warnings
from collections.abc import Container
from typing import Any

import torch

from gemcut.checkpoints import Checkpoint, Source, StoredTensor, StoredWeight
from gemcut.checkpoints.drafts import layer_counts
from gemcut.checkpoints.layouts import ACTIVATION_SCALES, CACHE_SCALES
from gemcut.checkpoints.settings import read_json
from gemcut.checkpoints.source import CONFIG, WEIGHT_FILES
from gemcut.checkpoints.writer import Writer
from gemcut.errors import CheckpointError, GemcutError
from gemcut.formats import QuantizedWeight


def add_drafts(writer: Writer, source: Source, config: dict[str, Any], own: Container[str]) -> None:
    """Writes them as they are stored, plain or quantised. `own` are the names of the model's own weights."""
    try:
        tensors = _read(source, config, own)
    except GemcutError as error:
        warnings.warn(
            f"the draft layers of {source.name} are not saved ({error}); the model's results do not need "
            "them, but speculative decoding with them will fail",
            stacklevel=4,
        )
        return
    for name, value in tensors.items():
        if isinstance(value, QuantizedWeight):
            writer.add_weight(name.removesuffix(".weight"), value)
        else:
            writer.add_plain(name, value)


def _read(source: Source, config: dict[str, Any], own: Container[str]) -> dict[str, Any]:
    """Reads them all before any is written, so that a fault never leaves only some in the folder."""
    is_stored = any(source.folder.glob("*.safetensors")) and any(map(source.find, WEIGHT_FILES))
    if not is_stored:
        return {}  # the model came from a pickle, or from the config alone
    # By the names first, since a source without drafts may well be in a format that gemcut does not read.
    bare = Checkpoint(source, read_json(source.folder / CONFIG), None)
    if not bare.drafts(bare.contents()):
        return {}
    checkpoint = Checkpoint.of(source)
    contents, tensors = checkpoint.contents(), dict[str, Any]()
    names = [name for name in sorted(checkpoint.drafts(contents)) if name not in own]
    if names and layer_counts(checkpoint.config) != layer_counts(config):
        raise CheckpointError("the model no longer has as many layers as its source")
    for name in names:
        stored = contents[name]
        if isinstance(stored, StoredWeight):
            tensors[name] = stored.read(torch.device("cpu"))
        elif not isinstance(stored, StoredTensor):
            raise CheckpointError(stored.problem.partition(";")[0])
        elif name.rpartition(".")[2] not in (*ACTIVATION_SCALES, *CACHE_SCALES):
            tensors[name] = stored.handle.get_tensor(stored.name)  # mapped, not yet in memory
    return tensors
