"""A folder that appears whole or not at all, even if the process is killed.

The files are written to a hidden folder beside the destination, which is then renamed. Where the destination
cannot be renamed, as with a mount point, the hidden folder is inside it and the files are moved one by one.
"""

import errno
import fcntl
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from hashlib import sha256
from pathlib import Path

from safetensors import SafetensorError

from gemcut.checkpoints.source import CONFIG
from gemcut.errors import ArgumentError, CheckpointError

# The new files while they are written, the old ones on their way out, and the new ones on their way in.
_PARTIAL, _PREVIOUS, _READY = ".partial", ".previous", ".ready"
_INSIDE = "gemcut"  # stands for the destination's name in a hidden folder within it


def check_destination(folder: str | os.PathLike[str], overwrite: bool, sources: Iterable[Path] = ()) -> Path:
    """Refuses a folder that cannot be written, or that has one of `sources` within it, before any work."""
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise ArgumentError(f"the folder must be a path, not {folder!r:.80}")
    try:
        path = Path(folder).expanduser().resolve()
        _clear_up(path)
        nearest = next(one for one in (path, *path.parents) if one.exists())
        if nearest == path and not path.is_dir():
            raise CheckpointError(f"{path} is a file; name a folder")
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise CheckpointError(f"cannot write {path}: {nearest} is not a writable folder; choose another")
        if Path.cwd().is_relative_to(path):
            raise CheckpointError(
                f"{path} holds the working directory, so it cannot be replaced; name a new one"
            )
        if nearest != path or not _entries(path):
            return path
        for source in sources:
            if source != path and any(one.resolve().is_relative_to(path) for one in _with_files(source)):
                raise CheckpointError(
                    f"{path} holds files of {source}, the model's source, which would be deleted; "
                    "name another folder"
                )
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
def staged(folder: str | os.PathLike[str], overwrite: bool, sources: Iterable[Path] = ()) -> Iterator[Path]:
    """Yields an empty folder, whose files take the destination's place if the block ends well."""
    path = check_destination(folder, overwrite, sources)
    try:
        with ExitStack() as stack:
            in_place = path.exists() and not _can_be_swapped(path)
            draft = stack.enter_context(_draft(path, in_place))
            yield draft
            _finish_files(draft, path)
            check_destination(path, overwrite)  # time has passed
            if in_place:
                _move_in(path, draft)
            elif not _swap(path, draft):
                inside = stack.enter_context(_draft(path, in_place=True))
                shutil.copytree(draft, inside, dirs_exist_ok=True)
                _finish_files(inside, path)
                _move_in(path, inside)
    except (OSError, SafetensorError) as error:
        raise CheckpointError(
            f"could not write {path} ({error}); check the free space and the permissions"
        ) from error


def _can_be_swapped(path: Path) -> bool:
    """Whether a rename can replace it. Not if it is a mount point, or if its owner would change."""
    return (
        not os.path.ismount(path) and os.access(path.parent, os.W_OK) and path.stat().st_uid == os.geteuid()
    )


@contextmanager
def _draft(path: Path, in_place: bool) -> Iterator[Path]:
    home, name = (path, _INSIDE) if in_place else (path.parent, _short_name(path))
    draft = home / f".{name}.{secrets.token_hex(4)}{_PARTIAL}"
    with ExitStack() as stack:
        try:
            draft.mkdir(parents=True)
            stack.enter_context(_lock(draft))
            if path.exists():
                with suppress(OSError):  # some file systems have no owners or modes
                    os.chown(draft, -1, path.stat().st_gid)
                with suppress(OSError):
                    shutil.copystat(path, draft)  # with its access control lists
            yield draft
            _settle(path, draft)
        except BaseException:  # also Ctrl-C in the line above, which takes a while to delete old weights
            _settle(path, draft)
            raise


def _short_name(path: Path) -> str:
    """For the hidden folder, whose name has at most 255 bytes. The hash keeps two long names apart."""
    name = os.fsencode(path.name)
    return path.name if len(name) <= 200 else f"{path.name[:40]}-{sha256(name).hexdigest()[:16]}"


@contextmanager
def _lock(folder: Path) -> Iterator[bool]:
    """Whether no other save is using it. The lock follows a rename, and ends when its process dies."""
    handle = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_free = True
        except OSError:
            is_free = False
        yield is_free
    finally:
        os.close(handle)


def _finish_files(draft: Path, path: Path) -> None:
    """Syncs each file, and gives it the old file's mode or the usual one, since safetensors uses 0600."""
    usual = (path / CONFIG if (path / CONFIG).exists() else draft / CONFIG).stat().st_mode
    for file in filter(Path.is_file, draft.rglob("*")):
        with file.open("rb") as stream:
            os.fsync(stream.fileno())
        old = path / file.relative_to(draft)
        with suppress(PermissionError):
            file.chmod((old.stat().st_mode if old.is_file() else usual) & 0o666)


def _swap(path: Path, draft: Path) -> bool:
    try:
        if path.exists():
            path.rename(draft.with_suffix(_PREVIOUS))
    except OSError as error:
        if error.errno in (errno.EBUSY, errno.EXDEV):  # a bind mount, or a folder in an overlay's lower layer
            return False
        raise
    draft.rename(path)
    return True


def _move_in(path: Path, draft: Path) -> None:
    """Replaces the files one by one. The config leaves first and arrives last, so a mix cannot be loaded."""
    previous = draft.with_suffix(_PREVIOUS)
    previous.mkdir()
    for entry in reversed(_entries(path)):
        entry.rename(previous / entry.name)
    _move_entries(draft.rename(draft.with_suffix(_READY)), path)


def _move_entries(folder: Path, path: Path) -> None:
    for entry in _entries(folder):
        entry.rename(path / entry.name)


def _settle(path: Path, draft: Path) -> None:
    """Wherever a save stopped, leaves the old checkpoint or the new one, and removes the rest."""
    previous, ready = draft.with_suffix(_PREVIOUS), draft.with_suffix(_READY)
    if ready.exists():
        _move_entries(ready, path)
    elif previous.exists() and draft.exists() and draft.parent == path:
        _move_entries(previous, path)
    elif previous.exists() and not path.exists():
        previous.rename(path)
    for leftover in (previous, ready, draft):
        shutil.rmtree(leftover, ignore_errors=True)


def _clear_up(path: Path) -> None:
    """Settles the saves to this destination that were killed."""
    for home, name in ((path.parent, _short_name(path)), (path, _INSIDE)):
        found = home.iterdir() if home.is_dir() and os.access(home, os.R_OK | os.W_OK) else ()
        for draft in {entry.with_suffix(_PARTIAL) for entry in found if _is_hidden(entry, name)}:
            with ExitStack() as stack, suppress(FileNotFoundError, PermissionError):
                live = filter(Path.exists, (draft, draft.with_suffix(_READY)))
                if all(stack.enter_context(_lock(folder)) for folder in live):
                    _settle(path, draft)


def _is_hidden(entry: Path, name: str) -> bool:
    is_named_so = re.fullmatch(rf"\.{re.escape(name)}\.[0-9a-f]{{8}}", entry.stem) is not None
    return is_named_so and entry.suffix in (_PARTIAL, _PREVIOUS, _READY) and not entry.is_symlink()


def _entries(folder: Path) -> list[Path]:
    """With the config last. A file system's `lost+found` stays where it is."""
    entries = (e for e in folder.iterdir() if e.name != "lost+found" and not _is_hidden(e, _INSIDE))
    return sorted(entries, key=lambda entry: entry.name == CONFIG)


def _with_files(source: Path) -> list[Path]:
    """The folder and its entries, since an entry may be a symbolic link into the destination."""
    return [source, *source.iterdir()] if source.is_dir() else []
