"""Which core this process uses: a named or shipped one, a cached one, or one built now."""

import os
import threading
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from gemcut.core import cache, nvidia
from gemcut.core.abi import Core
from gemcut.core.compiler import STAMP, compile_core, stamp
from gemcut.core.machine import OLDEST_DRIVERS, Machine, this_machine
from gemcut.core.manifest import LIBRARY, MANIFEST, Manifest, file_hash
from gemcut.core.nvcc import INSTALL_TORCH_12, Nvcc, find_nvcc
from gemcut.core.obstacle import Obstacle
from gemcut.core.parts import installed_versions
from gemcut.core.targets import Targets, capability
from gemcut.errors import CoreError


class NoTargetError(Obstacle):
    """There is neither a GPU nor a list of architectures to build for."""


@dataclass(frozen=True)
class Ready:
    path: Path
    origin: Literal["GEMCUT_CORE", "shipped", "cached"]
    rejection: str | None = None  # why no prebuilt core serves


@dataclass(frozen=True)
class ToBuild:
    nvcc: Nvcc
    targets: Targets
    rejection: str


def cache_folder() -> Path:
    return cache.root() / "core"


def shipped_tags() -> list[str]:
    return sorted(path.parent.name for path in nvidia.SHIPPED.glob(f"cu*/{LIBRARY}"))


def shipped_core(machine: Machine) -> Path:
    """The package's own core for this machine. Raises the reason if it has none."""
    path = nvidia.SHIPPED / f"cu{machine.major}" / LIBRARY
    if not path.is_file():
        which = f" for CUDA {machine.major}, only {' and '.join(tags)}" if (tags := shipped_tags()) else ""
        raise CoreError(f"this copy of gemcut has no prebuilt core{which}")
    manifest = _fitting(path, machine)
    try:
        if manifest.sha256 != file_hash(path):  # a file that is cut short can crash the loader
            raise CoreError(f"{path} is damaged, and reinstalling gemcut would mend it")
        built_from = path.with_name(STAMP)
        if built_from.exists() and built_from.read_bytes() != stamp(manifest.targets).encode():
            raise CoreError(f"the kernels' sources have changed since {path} was built")
    except OSError as error:
        raise CoreError(f"{path} is unreadable ({error})") from error
    return path


def _named_core(name: str, machine: Machine) -> Path:
    path = Path(os.path.realpath(os.path.expanduser(name)))  # noqa: PTH111
    if path.name != LIBRARY or not os.path.isfile(path):  # noqa: PTH113
        raise CoreError(f"GEMCUT_CORE={name} is not a file called {LIBRARY}")
    if os.path.lexists(path.with_name(MANIFEST)):
        _fitting(path, machine)
    return path


def _fitting(library: Path, machine: Machine) -> Manifest:
    manifest = Manifest.read(library.parent)
    if misfit := manifest.misfit(machine):
        raise CoreError(f"{library} does not fit: {misfit}")
    return manifest


def prebuilt(machine: Machine) -> Ready:
    """The named core if there is one, else the shipped one. Raises the reason if it does not serve."""
    if name := os.environ.get("GEMCUT_CORE"):
        return Ready(_named_core(name, machine), "GEMCUT_CORE")
    return Ready(shipped_core(machine), "shipped")


def survey(machine: Machine) -> Ready | ToBuild:
    """Finds an existing core, or else plans its build. It loads, builds and writes nothing."""
    _check_driver(machine)
    try:
        return prebuilt(machine)
    except CoreError as error:
        rejection = str(error)
    cached = Ready(cache_folder() / LIBRARY, "cached", rejection)
    manifest = None
    try:
        targets = _targets(machine)
        if (manifest := _cached(machine, targets)) and _has_parts(manifest):
            return cached
        nvcc = find_nvcc(machine.major)
        nvcc.check(targets)
    except Obstacle as obstacle:
        if manifest:  # it lacks only an optional part
            return cached
        raise type(obstacle)(f"{rejection}; {obstacle.problem}", obstacle.command) from None
    return ToBuild(nvcc, targets, rejection)


def locate(machine: Machine) -> Path:
    """The library to load, built now if there is no other."""
    plan = survey(machine)
    if isinstance(plan, Ready):
        if plan.rejection and os.environ.get("GEMCUT_CORE"):
            cache.announce(f"{plan.rejection}; using the core in {plan.path.parent}")
        return plan.path

    def is_current() -> bool:
        manifest = _cached(machine, plan.targets)
        return manifest is not None and _has_parts(manifest)

    def build(folder: Path) -> None:
        cache.announce(f"{plan.rejection}. Building one for {plan.targets} in {folder}, once.")
        compile_core(plan.nvcc, plan.targets, folder, strict=False)

    return cache.build_once(cache_folder(), is_current, build) / LIBRARY


def _check_driver(machine: Machine) -> None:
    if not machine.gpus or machine.driver is None:
        return
    major = machine.major or min(OLDEST_DRIVERS)
    if machine.driver[0] < major:
        oldest = OLDEST_DRIVERS.get(major)
        needed = f"driver {oldest} or later" if oldest else "a later driver"
        supported = "{}.{}".format(*machine.driver)
        problem = f"the NVIDIA driver supports CUDA {supported}, and CUDA {major} needs {needed}"
        raise Obstacle(problem, INSTALL_TORCH_12 if machine.driver[0] == 12 else "apt install nvidia-driver")


def listed_archs() -> str:
    return os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip()


def with_listed_gpus(machine: Machine) -> Machine:
    """The machine as if it had the GPUs of TORCH_CUDA_ARCH_LIST, for building where there is no GPU."""
    if not listed_archs():
        return machine
    return replace(machine, gpus=tuple(map(capability, _targets(machine).archs)), driver=None)


def _targets(machine: Machine) -> Targets:
    here = ";".join(f"{major}.{minor}" for major, minor in machine.gpus)
    if not listed_archs() and not here:
        raise NoTargetError("there is no GPU to build for", "export TORCH_CUDA_ARCH_LIST=9.0")
    mend = "unset TORCH_CUDA_ARCH_LIST" if here else "export TORCH_CUDA_ARCH_LIST='8.0;9.0'"
    try:
        targets = Targets.parse(listed_archs() or here)
    except CoreError as error:
        raise Obstacle(f"in TORCH_CUDA_ARCH_LIST, {error}", mend) from None
    for gpu in machine.gpus:
        if not targets.has_machine_code(gpu) and not targets.has_ptx(gpu):
            raise Obstacle(
                f"TORCH_CUDA_ARCH_LIST={listed_archs()} leaves out this GPU, {gpu[0]}.{gpu[1]}", mend
            )
    return targets


def _cached(machine: Machine, targets: Targets) -> Manifest | None:
    """The cached core's manifest, if it is an undamaged build of these sources that serves this machine."""
    folder = cache_folder()
    try:
        manifest = Manifest.read(folder)
        current = (
            (not listed_archs() or manifest.targets == targets.for_cuda(manifest.cuda))
            and manifest.misfit(machine) is None
            and (folder / STAMP).read_bytes() == stamp(manifest.targets).encode()
            and manifest.sha256 == file_hash(folder / LIBRARY)
        )
    except (CoreError, OSError):
        return None
    return manifest if current else None


def _has_parts(manifest: Manifest) -> bool:
    """Whether it was built with the optional headers that are installed now."""
    return installed_versions().items() <= manifest.headers.items()


@dataclass(frozen=True)
class Failure:
    """Why there is no core. It keeps only the message, since an exception would keep its frames alive."""

    reason: str


Outcome = Core | Failure

_lock = threading.RLock()
_outcome: Outcome | None = None


def resolve(machine: Machine) -> Core:
    """The process's core, chosen now for this machine if none is loaded yet."""
    global _outcome
    with _lock:
        if not isinstance(_outcome, Core):
            try:
                _outcome = Core(locate(machine))
            except OSError as error:
                raise CoreError(f"the core could not be built ({error})") from error
        return _outcome


def load_core() -> Core:
    """The process's core, loaded or built on first use. A failure is remembered, so no build is retried."""
    global _outcome
    with _lock:
        if _outcome is None:
            try:
                _outcome = resolve(this_machine())
            except CoreError as error:
                _outcome = Failure(str(error))
        if isinstance(_outcome, Failure):
            raise CoreError(_outcome.reason)
        return _outcome


def outcome() -> Outcome | None:
    """What `load_core` found, or None if nothing has asked for the core yet."""
    return _outcome
