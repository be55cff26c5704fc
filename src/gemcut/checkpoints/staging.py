"""A folder that appears whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from gemcut.checkpoints.source import CONFIG
from gemcut.errors import ArgumentError, CheckpointError


def check_destination(folder: str | os.PathLike[str], overwrite: bool) -> Path:
    """Refuses a folder that cannot be written, so that callers can ask before any work."""
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise ArgumentError(f"the folder must be a path, not {folder!r:.80}")
    try:
        path = Path(folder).expanduser().resolve()
        parent = next(parent for parent in (*path.parents, path) if parent.exists())
        if not parent.is_dir() or not os.access(parent, os.W_OK):
            raise CheckpointError(f"cannot write {path}: {parent} is not a writable folder; choose another")
        if path.exists() and not path.is_dir():
            raise CheckpointError(f"{path} is a file; name a folder")
        if Path.cwd().is_relative_to(path):
            raise CheckpointError(
                f"{path} holds the working directory, so it cannot be replaced; name a new one"
            )
        if not path.exists() or not any(path.iterdir()):
            return path
        is_checkpoint = (path / CONFIG).is_file() and any(path.glob("*.safetensors"))
    except (OSError, RuntimeError, ValueError) as error:
        raise CheckpointError(f"cannot write {folder} ({error}); choose another folder") from error
    if not is_checkpoint:
        raise CheckpointError(f"{path} holds files and is not a checkpoint; name a new or empty folder")
    if not overwrite:
        raise CheckpointError(
            f"{path} already holds a checkpoint; name a new folder, or replace this one and everything "
            "in it with `overwrite=True` (--overwrite)"
        )
    return path


@contextmanager
def staged(folder: str | os.PathLike[str], overwrite: bool) -> Iterator[Path]:
    """Yields an empty folder beside the destination, which takes its place if the block ends well."""
    path = check_destination(folder, overwrite)
    draft = path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.partial")
    try:
        draft.mkdir(parents=True)
        yield draft
        for file in draft.iterdir():
            file.chmod(draft.stat().st_mode & 0o666)  # safetensors makes its files private
            with file.open("r+b") as stream:
                os.fsync(stream.fileno())
        check_destination(path, overwrite)  # time has passed
        _replace(path, draft)
    except (OSError, SafetensorError) as error:
        raise CheckpointError(
            f"could not write {path} ({error}), so it is as it was; check the free space and the permissions"
        ) from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _replace(path: Path, draft: Path) -> None:
    previous = draft.with_suffix(".previous")
    try:
        if path.exists():
            path.rename(previous)
        draft.rename(path)
    finally:
        if previous.exists() and not path.exists():
            previous.rename(path)
        shutil.rmtree(previous, ignore_errors=True)
