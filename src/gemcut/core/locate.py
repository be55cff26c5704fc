"""Which core this process uses: a named or shipped one, a cached one, or one built now."""

import atexit
import os
import shutil
import sys
import tempfile
import threading
from pathlib import Path

from filelock import FileLock

from gemcut.core.abi import Core, driver_version
from gemcut.core.compiler import STAMP, compile_core, file_hash, stamp
from gemcut.core.manifest import LIBRARY, MANIFEST, Machine, Manifest
from gemcut.core.nvcc import find_nvcc
from gemcut.core.targets import Targets
from gemcut.errors import CoreError

SHIPPED = Path(__file__).parents[1] / "lib"


class NoTargetError(CoreError):
    """There is neither a GPU nor a list of architectures to build for."""


def this_machine() -> Machine:
    import torch

    driver = driver_version()
    gpus = {torch.cuda.get_device_capability(index) for index in range(torch.cuda.device_count())}
    if torch.version.cuda:
        major: int | None = int(torch.version.cuda.split(".")[0])
    else:
        shipped = (int(folder.name[2:]) for folder in SHIPPED.glob("cu[0-9][0-9]"))
        major = max((major for major in shipped if driver is None or major <= driver[0]), default=None)
    return Machine(major, tuple(sorted(gpus)), driver)


def cache_folder() -> Path:
    if not (root := os.environ.get("TORCH_EXTENSIONS_DIR")):
        import torch

        cuda = "cu" + torch.version.cuda.replace(".", "") if torch.version.cuda else "cpu"
        caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        root = f"{caches}/torch_extensions/py{sys.version_info.major}{sys.version_info.minor}_{cuda}"
    return Path(root).expanduser() / "gemcut_C" / "core"


def locate(machine: Machine) -> Path:
    """The library to load, built now if there is no other."""
    try:
        return _prebuilt(machine)
    except CoreError as rejection:
        reason = str(rejection)
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip()
    if not listed and not machine.gpus:
        raise NoTargetError(
            f"{reason}, and there is no GPU to build for; set TORCH_CUDA_ARCH_LIST, say to 9.0"
        )
    targets = Targets.parse(listed or ";".join(f"{major}.{minor}" for major, minor in machine.gpus))
    for gpu in machine.gpus:
        if not targets.has_machine_code(gpu) and not targets.has_ptx(gpu):
            raise CoreError(
                f"TORCH_CUDA_ARCH_LIST={listed} leaves out this GPU; add {gpu[0]}.{gpu[1]} or unset it"
            )

    folder, required = cache_folder(), targets if listed else None
    if _is_current(folder, machine, required):
        if os.environ.get("GEMCUT_CORE"):
            print(f"gemcut: {reason}; using the core in {folder}", file=sys.stderr)
        return folder / LIBRARY
    try:
        nvcc = find_nvcc(machine.major)
    except CoreError as error:
        raise CoreError(f"{reason}; {error}") from None
    folder = _writable(folder)
    with FileLock(folder / "build.lock"):
        if _is_current(folder, machine, required):  # another process got there first
            return folder / LIBRARY
        for abandoned in folder.glob(".building-*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        print(f"gemcut: {reason}. Building one for {targets} in {folder}, once.", file=sys.stderr, flush=True)
        return compile_core(nvcc, targets, folder)


def _prebuilt(machine: Machine) -> Path:
    if named := os.environ.get("GEMCUT_CORE"):
        path = Path(named).expanduser().resolve()
        if path.name != LIBRARY or not path.is_file():
            raise CoreError(f"GEMCUT_CORE={named} is not a file called {LIBRARY}")
        if not (path.parent / MANIFEST).exists():
            return path
    else:
        path = SHIPPED / f"cu{machine.major}" / LIBRARY
        if not path.is_file():
            raise CoreError("this copy of gemcut has no prebuilt core")
    manifest = Manifest.read(path.parent)
    if misfit := manifest.misfit(machine):
        raise CoreError(f"{path} does not fit: {misfit}")
    built_from = path.parent / STAMP
    if not named and built_from.exists() and built_from.read_bytes() != stamp(manifest.targets).encode():
        raise CoreError(f"the kernels' sources have changed since {path} was built")
    return path


def _is_current(folder: Path, machine: Machine, targets: Targets | None) -> bool:
    """Whether the folder has an undamaged build of these sources that serves this machine."""
    try:
        manifest = Manifest.read(folder)
        return (
            (folder / STAMP).read_bytes() == stamp(targets or manifest.targets).encode()
            and manifest.misfit(machine) is None
            and manifest.sha256 == file_hash(folder / LIBRARY)
        )
    except (CoreError, OSError):
        return False


def _writable(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        return folder
    except OSError as error:
        print(f"gemcut: {error}; set TORCH_EXTENSIONS_DIR to keep the build", file=sys.stderr)
        temporary = tempfile.mkdtemp(prefix="gemcut-")
        atexit.register(shutil.rmtree, temporary, ignore_errors=True)
        return Path(temporary)


_lock = threading.Lock()
_outcome: Core | str | None = None


def load_core() -> Core:
    """The process's core. A failure is remembered too, so that it costs its time once."""
    global _outcome
    with _lock:
        if _outcome is None:
            try:
                _outcome = Core(locate(this_machine()))
            except (CoreError, OSError) as error:
                _outcome = str(error)
        if isinstance(_outcome, str):
            raise CoreError(_outcome)
        return _outcome
