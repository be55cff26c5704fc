"""The build cache on disk. Any file in it may be damaged, half-written, read-only or in use by others."""

import atexit
import hashlib
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from gemcut.core.nvidia import torch_cuda_version

OBJECT_BYTES = 1 << 28  # beyond this, the objects used longest ago go

_SEAL_BYTES = hashlib.sha256().digest_size


def root() -> Path:
    if not (extensions := os.environ.get("TORCH_EXTENSIONS_DIR")):
        cuda = "cu" + version.replace(".", "") if (version := torch_cuda_version()) else "cpu"
        caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        extensions = f"{caches}/torch_extensions/py{sys.version_info.major}{sys.version_info.minor}_{cuda}"
    # Path.expanduser raises for a user with no home, as in many containers.
    return Path(os.path.expanduser(extensions), "gemcut_C").absolute()  # noqa: PTH111


def announce(news: str) -> None:
    print(f"gemcut: {news}", file=sys.stderr, flush=True)


def build_once(folder: Path, is_current: Callable[[], bool], build: Callable[[Path], object]) -> Path:
    """Has one process build in the folder while the rest wait. Returns the folder that has the result."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _locked(folder / "build.lock"):
            if not is_current():
                for abandoned in folder.glob(".building-*"):
                    shutil.rmtree(abandoned, ignore_errors=True)
                build(folder)
        return folder
    except (OSError, NotImplementedError) as error:  # the second is a file system without locks
        announce(f"cannot keep a build in {folder} ({error}); set TORCH_EXTENSIONS_DIR to a folder that can")
    temporary = Path(tempfile.mkdtemp(prefix="gemcut-"))
    atexit.register(shutil.rmtree, temporary, ignore_errors=True)
    build(temporary)
    return temporary


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    lock = FileLock(path)  # the system releases it if its holder is killed
    try:
        lock.acquire(blocking=False)
    except Timeout:
        announce(f"waiting for another process to finish its build in {path.parent}")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextmanager
def workshop(folder: Path) -> Iterator[Path]:
    """A scratch folder from which finished files can be renamed into `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".building-", ignore_cleanup_errors=True) as name:
        yield Path(name).absolute()


def seal(path: Path, key: str) -> None:
    """Appends a checksum of the key and the contents. Linkers and loaders ignore trailing bytes."""
    digest = hashlib.sha256(key.encode() + path.read_bytes()).digest()
    with path.open("ab") as file:
        file.write(digest)


def read_sealed(path: Path, key: str) -> bytes | None:
    """The file, if it is whole and was sealed with this key."""
    try:
        data = path.read_bytes()
    except OSError:
        return None
    digest = hashlib.sha256(key.encode() + data[:-_SEAL_BYTES]).digest()
    return data if data.endswith(digest) else None


def fetch_object(key: str, output: Path) -> bool:
    """Copies the object file that was kept under this key, if there is one."""
    kept = root() / "objects" / f"{key}.o"
    if (data := read_sealed(kept, key)) is None:
        return False
    output.write_bytes(data)
    with suppress(OSError):
        kept.touch()
    return True


def keep_object(key: str, built: Path) -> None:
    seal(built, key)
    folder = root() / "objects"
    with suppress(OSError):
        with workshop(folder) as work:
            Path(shutil.copy(built, work)).replace(folder / f"{key}.o")
        room = OBJECT_BYTES
        for kept in sorted(folder.glob("*.o"), key=lambda path: path.stat().st_mtime, reverse=True):
            if (room := room - kept.stat().st_size) < 0:
                kept.unlink()
