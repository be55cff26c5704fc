"""The files of kernels/, and the architectures that each one is worth compiling for."""

import hashlib
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from os.path import normpath
from pathlib import Path

from gemcut.availability import device_table, guard_of, kernel_class, kernels_in
from gemcut.availability.shipped import KERNELS
from gemcut.core.parts import PARTS, Part
from gemcut.core.targets import Targets, capability

_INCLUDE = re.compile(rb'^\s*#\s*include\s*"([^"]+)"', re.MULTILINE)


@dataclass(frozen=True)
class Unit:
    """One run of the compiler."""

    source: Path
    targets: Targets
    part: Part | None = None
    defines: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.source.relative_to(KERNELS).as_posix()


def units(targets: Targets) -> list[Unit]:
    """What to compile, roughly the slowest first."""
    planned = []
    for source in sorted(KERNELS.rglob("*.cu"), key=lambda path: (-_size(path), path)):
        part = next((part for part in PARTS if source.match(part.sources)), None)
        if kept := targets.where(_keeps_a_kernel(source)).where(_fits_the_name(source)):
            planned.append(Unit(source, kept, part))
        elif part is None:
            # Its entry points must still exist. The host's pass gets the guards too, so that they refuse.
            first = targets.archs[0]
            planned.append(Unit(source, Targets((first,)), None, tuple(sorted(_defines(first)))))
    return sorted(planned, key=lambda unit: unit.part is None)


def _size(source: Path) -> int:
    return sum(path.stat().st_size for path in with_includes(source))


def _defines(arch: str) -> frozenset[str]:
    return kernel_class(f"sm_{arch}").defines


def _keeps_a_kernel(source: Path) -> Callable[[str], bool]:
    text = source.read_text("utf-8")
    guards = [guard_of(text, kernel, device_table().guards) for kernel in kernels_in(text)] or [None]
    return lambda arch: any(
        guard is None or (guard.macro in _defines(arch)) == (guard.polarity == "ifdef") for guard in guards
    )


def _fits_the_name(source: Path) -> Callable[[str], bool]:
    """A file such as dense_sm90.cu says its generation itself, since its kernels are CUTLASS's."""
    if not (named := re.search(r"_sm(\d+)$", source.stem)):
        return lambda arch: True
    oldest = capability(named[1])
    if oldest < (9, 0):
        return lambda arch: capability(arch) >= oldest
    # From Hopper on, a generation's own instructions need a suffix, and the next generation lacks them.
    return lambda arch: capability(arch)[0] == oldest[0] and arch.endswith(("a", "f"))


def every_file() -> list[Path]:
    return [path for path in KERNELS.rglob("*") if path.suffix in (".cu", ".cuh", ".h")]


def with_includes(source: Path) -> list[Path]:
    """The source and the files of kernels/ that it may include, in any branch of its #ifs."""
    found = [source]
    for path in found:
        for name in _INCLUDE.findall(path.read_bytes()):
            included = Path(normpath(path.parent / name.decode()))
            if included.is_file() and included not in found:
                found.append(included)
    return found


def digest(files: Iterable[Path], *settings: object) -> str:
    """A hash of the settings, and of these files' contents and places in kernels/."""
    result = hashlib.sha256(repr(settings).encode())
    for path in sorted(files):
        result.update(f"\0{path.relative_to(KERNELS).as_posix()}\0".encode() + path.read_bytes())
    return result.hexdigest()
