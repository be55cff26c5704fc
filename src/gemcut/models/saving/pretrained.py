"""`save_pretrained` for a quantised model: what `save` writes, into a folder that keeps its other files."""

import os
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from gemcut.checkpoints.source import CONFIG
from gemcut.errors import ArgumentError, CheckpointError
from gemcut.models.loading.generation_settings import GENERATION_CONFIG
from gemcut.models.saving.save import save

_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_CONFIGS = (CONFIG, GENERATION_CONFIG)
# Arguments that cannot be honoured: the value that asks for nothing, and the remedy for any other.
_FIXED = {
    "push_to_hub": (False, "call model.push_to_hub(name) instead"),
    "variant": (None, "save each variant to a folder of its own"),
    "save_original_format": (True, "leave it out"),
    "distributed_checkpoint": (False, "leave it out"),
    "safe_serialization": (True, "leave it out"),
}
_NO_TOKENIZER = SimpleNamespace(save_pretrained=lambda folder: None)


@dataclass(frozen=True)
class _Alias:
    """A scratch path that `save`'s warnings print as the user's own folder."""

    path: Path
    shown: Path

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.shown)


def save_pretrained(
    model: PreTrainedModel,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    state_dict: dict[str, Tensor] | None = None,
    push_to_hub: bool = False,
    **options: Any,
) -> None:
    """Replaces only weights and configs, since a trainer's folder also holds checkpoints and a tokenizer."""
    options["push_to_hub"] = push_to_hub
    for name, (usual, remedy) in _FIXED.items():
        if options.get(name) not in (None, usual):
            raise ArgumentError(
                f"a quantised model's save_pretrained takes no {name}={options[name]!r}; {remedy}"
            )
    if not isinstance(save_directory, str | os.PathLike) or not os.fspath(save_directory):
        raise ArgumentError(f"the folder must be a path, not {save_directory!r:.80}")
    if not is_main_process:
        return
    if state_dict is not None:
        _check_is_own(model, state_dict)

    folder = Path(os.path.expanduser(save_directory))  # noqa: PTH111 (pathlib's raises for an unknown user)
    try:
        if not folder.is_dir() or not (any(folder.iterdir()) or folder.samefile(".")):
            save(model, folder)
            return
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as scratch:
            has_tokenizer = (folder / "tokenizer_config.json").exists()
            draft = Path(scratch, "model")
            save(model, _Alias(draft, folder), tokenizer=_NO_TOKENIZER if has_tokenizer else None)
            _move_in(draft, folder)
    except OSError as error:
        raise CheckpointError(
            f"could not write {folder} ({error}); check the free space and the permissions"
        ) from error


def _check_is_own(model: PreTrainedModel, state_dict: dict[str, Tensor]) -> None:
    for name, own in model.state_dict().items():
        given = state_dict.get(name)
        if given is None or not torch.equal(given.to(own.device).float(), own.float()):
            raise ArgumentError(
                f"a quantised model saves its own weights, and the `state_dict` differs from them at {name}; "
                "call load_state_dict first"
            )


def _move_in(draft: Path, folder: Path) -> None:
    written = sorted(file.relative_to(draft) for file in draft.rglob("*") if file.is_file())
    for name in written:
        if str(name) in _CONFIGS or _WEIGHTS.fullmatch(str(name)) or not (folder / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).replace(folder / name)
    for old in list(folder.iterdir()):  # an earlier save's shards would be read in place of these
        if _WEIGHTS.fullmatch(old.name) and Path(old.name) not in written:
            old.unlink(missing_ok=True)
