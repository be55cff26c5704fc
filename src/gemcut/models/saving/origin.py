"""The checkpoint that a model was loaded from, whose other files and draft layers `save` carries over."""

import filecmp
import os
import warnings
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants
from torch import Tensor

from gemcut.checkpoints import Checkpoint, Source, StoredTensor
from gemcut.errors import GemcutError
from gemcut.models import compat
from gemcut.models.saving.companions import companions
from gemcut.models.source import source_of

_WEIGHTS = ("*.safetensors", "pytorch_model*.bin")
_COMPARED = 8  # tensors, to tell one commit's weights from another's


def folders_of(model: Any) -> list[Path]:
    """Where the model's weights lie on this machine, as far as that is known."""
    source = source_of(model)
    is_folder = model.name_or_path and os.path.isdir(model.name_or_path)  # noqa: PTH112
    return [source.folder] if source else [Path(model.name_or_path).resolve()] if is_folder else []


def origin_of(model: Any, tensors: dict[str, Tensor]) -> Source | None:
    """The model's source, if it can be found. `tensors` are its plain ones, under their stored names."""
    source = source_of(model)
    name = source.name if source else model.name_or_path
    try:
        if source and not source.repository:
            return Source.locate(source.folder)
        if source:  # the hub may have come or gone since
            return Source.locate(name, source.revision, source.subfolder, source.access)
        if not name or os.path.isdir(name):  # noqa: PTH112
            return Source.locate(name) if name else None
        commit = compat.commit_of(model.config)
        return Source.locate(name, commit) if commit else _from_the_cache(name, tensors)
    except GemcutError as error:
        warnings.warn(
            f"the source's tokenizer, other files and draft layers are not saved ({error}); "
            "pass `tokenizer=` to save one",
            stacklevel=4,
        )
        return None


def _from_the_cache(repository: str, tensors: dict[str, Tensor]) -> Source:
    """Guesses the commit that `from_pretrained` read, by whose weights are in the Hugging Face cache."""
    snapshots = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}", "snapshots")
    cached = [folder for folder in snapshots.glob("*") if any(any(folder.glob(one)) for one in _WEIGHTS)]
    cached.sort(key=lambda folder: folder.stat().st_mtime, reverse=True)
    if len(cached) > 1:
        cached = [folder for folder in cached if _holds(folder, tensors)] or cached
    sources = [Source.locate(repository, folder.name) for folder in cached]
    first, *others = sources or [Source.locate(repository)]
    if not cached or not all(_have_the_same_files(first, other) for other in others):
        warnings.warn(
            f"transformers does not record which revision of {repository} it loaded, so the tokenizer and "
            f"the other files are those of commit {first.revision}; if that is wrong, pass `tokenizer=`, or "
            "use gemcut.load",
            stacklevel=5,
        )
    return first


def _holds(folder: Path, tensors: dict[str, Tensor]) -> bool:
    with suppress(GemcutError):
        stored = Checkpoint.of(Source(folder)).contents()
        pairs: Iterable[tuple[Any, Tensor]] = (
            (stored[name], tensor)
            for name, tensor in tensors.items()
            if isinstance(stored.get(name), StoredTensor) and tensor.dim()
        )
        return all(
            torch.equal(theirs.read(ours.device, ours.dtype, part=(slice(64),)), ours[:64])
            for theirs, ours in islice(pairs, _COMPARED)
        )
    return False


def _have_the_same_files(a: Source, b: Source) -> bool:
    ours, theirs = companions(a).files, companions(b).files
    return ours.keys() == theirs.keys() and all(filecmp.cmp(ours[n], theirs[n], shallow=False) for n in ours)
