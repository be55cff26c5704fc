"""Compiling kernels/ into a core."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

from gemcut.availability import check_targets
from gemcut.core import cache, sources
from gemcut.core.abi import ABI
from gemcut.core.cache import announce
from gemcut.core.manifest import LIBRARY, MANIFEST, Manifest, file_hash
from gemcut.core.nvcc import Nvcc
from gemcut.core.parts import PARTS
from gemcut.core.sources import Unit
from gemcut.core.targets import Targets
from gemcut.errors import CoreError

STAMP = "sources.sha256"
FLAGS = ("-std=c++17", "-O3", "-Xcompiler=-fPIC,-fvisibility=hidden", "-Xfatbin=-compress-all")
LINK_FLAGS = ("-shared", "-cudart=static", "--no-device-link", "-Xlinker=-z,defs,--strip-all")
# The linker's version script. It hides the static CUDA runtime, which could clash with the framework's.
EXPORTS = "{ global: gemcut_*; local: *; };"
SLOW_CODE = "Potential Performance Loss"  # how ptxas says that it has serialised wgmma instructions


def stamp(targets: Targets) -> str:
    """A hash of everything in gemcut that decides what a build contains."""
    part_flags = [part.flags for part in PARTS]
    return sources.digest(sources.every_file(), ABI, FLAGS, LINK_FLAGS, EXPORTS, part_flags, targets.flags())


def compile_core(nvcc: Nvcc, targets: Targets, folder: Path, strict: bool = True) -> Path:
    """Writes the library, its manifest and, last, its stamp. Each appears whole or not at all.

    Unless `strict`, an optional part that does not compile is left out, and the manifest says why.
    """
    targets = targets.for_cuda(nvcc.version)
    nvcc.check(targets)
    check_targets(targets.archs)
    built_from = stamp(targets)
    with cache.workshop(folder) as work:
        build = _Build(nvcc, targets, work, strict)
        library = build.link(build.compile())
        versions = {name: headers.version for name, headers in build.headers.items()}
        manifest = Manifest(ABI, nvcc.version, targets, file_hash(library), FLAGS, versions, build.left_out)
        (work / MANIFEST).write_text(manifest.text())
        (work / STAMP).write_text(built_from)
        (folder / STAMP).unlink(missing_ok=True)
        for product in (LIBRARY, MANIFEST, STAMP):
            (work / product).replace(folder / product)
    for name, reason in build.left_out.items():
        announce(f"the core is without its optional {name} part: {reason}")
    return folder / LIBRARY


class _Build:
    def __init__(self, nvcc: Nvcc, targets: Targets, work: Path, strict: bool) -> None:
        self.nvcc, self.targets, self.work, self.strict = nvcc, targets, work, strict
        self.headers = {part.name: headers for part in PARTS if (headers := part.headers())}
        self.left_out = {
            part.name: f"it was built without the headers of {part.package} (`{part.install}`)"
            for part in PARTS
            if part.name not in self.headers
        }
        self.toolchain = nvcc.fingerprint(work)

    def compile(self) -> list[Path]:
        units = [unit for unit in sources.units(self.targets) if self._is_wanted(unit)]
        missing = [unit for unit in units if not cache.fetch_object(self._key(unit), self._object(unit))]
        self.total, self.finished = len(units), count(len(units) - len(missing) + 1)
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            list(pool.map(self._compile_one, missing))
        return [self._object(unit) for unit in units if self._is_wanted(unit)]

    def link(self, objects: list[Path]) -> Path:
        (self.work / "exports").write_text(EXPORTS)
        # NVIDIA's pip packages keep the runtime in lib, where nvcc does not look.
        flags = f"-L{self.nvcc.home / 'lib'}", "-Xlinker=--version-script=exports", *self.targets.flags()
        self.nvcc.run(self.work, *LINK_FLAGS, *flags, *(path.name for path in objects), "-o", LIBRARY)
        return self.work / LIBRARY

    def _is_wanted(self, unit: Unit) -> bool:
        return unit.part is None or unit.part.name not in self.left_out

    def _object(self, unit: Unit) -> Path:
        return self.work / f"{unit.name.replace('/', '-')}.o"

    def _flags(self, unit: Unit) -> list[str]:
        extra = unit.part.flags if unit.part else ()
        return [*FLAGS, *unit.targets.flags(), *extra, *(f"-D{macro}=" for macro in unit.defines)]

    def _key(self, unit: Unit) -> str:
        headers = unit.part and self.headers[unit.part.name].version
        files = sources.with_includes(unit.source)
        return sources.digest(files, unit.name, self._flags(unit), self.toolchain, headers)

    def _compile_one(self, unit: Unit) -> None:
        key, output, start = self._key(unit), self._object(unit), time.monotonic()
        includes = ("-isystem", self.headers[unit.part.name].folder) if unit.part else ()
        try:
            said = self.nvcc.run(
                self.work, *self._flags(unit), *includes, "-c", unit.source, "-o", output.name
            )
        except CoreError as error:
            if self.strict or unit.part is None:
                raise
            self.left_out[unit.part.name] = str(error)
            return
        if losses := [line for line in said.splitlines() if SLOW_CODE in line]:
            # The object is not kept, so that every build with it says so.
            announce(f"warning: this nvcc makes slow code of {unit.name}; try a later one. {losses[0]}")
        elif key == self._key(unit):  # else a file was edited meanwhile
            cache.keep_object(key, output)
        seconds = time.monotonic() - start
        announce(f"[{next(self.finished)}/{self.total}] compiled {unit.name} in {seconds:.0f} s")
