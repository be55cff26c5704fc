"""Compiling kernels/ into a core."""

import hashlib
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gemcut.core.abi import ABI
from gemcut.core.manifest import LIBRARY, MANIFEST, Manifest
from gemcut.core.nvcc import Nvcc
from gemcut.core.targets import Targets
from gemcut.errors import CoreError

SOURCES = Path(__file__).parents[1] / "kernels"
STAMP = "sources.sha256"
FLAGS = ("-std=c++17", "-O3", "-Xcompiler=-fPIC,-fvisibility=hidden", "-Xfatbin=-compress-all")
# The CUDA runtime is linked in and kept private, so it cannot clash with the framework's.
LINK_FLAGS = ("-shared", "-cudart=static", "-Xlinker=--exclude-libs,ALL")


def stamp(targets: Targets) -> str:
    """A hash of everything that decides what a build contains."""
    digest = hashlib.sha256(repr((FLAGS, LINK_FLAGS, targets.flags())).encode())
    for path in sorted(SOURCES.rglob("*")):
        if path.suffix in (".cu", ".cuh", ".h"):
            digest.update(f"\0{path.relative_to(SOURCES).as_posix()}\0".encode() + path.read_bytes())
    return digest.hexdigest()


def file_hash(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def compile_core(nvcc: Nvcc, targets: Targets, folder: Path) -> Path:
    """Writes the library, its manifest and, last, its stamp. Each appears whole or not at all."""
    nvcc.check(targets)
    folder.mkdir(parents=True, exist_ok=True)
    sources, built_from = sorted(SOURCES.glob("*.cu")), stamp(targets)

    with tempfile.TemporaryDirectory(dir=folder, prefix=".building-") as name:
        work = Path(name)

        def compile_one(source: Path) -> Path:
            output = work / f"{source.stem}.o"
            _run(nvcc, *FLAGS, *targets.flags(), "-c", source, "-o", output)
            print(f"gemcut: compiled {source.name}", file=sys.stderr, flush=True)
            return output

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            objects = list(pool.map(compile_one, sources))
        # NVIDIA's pip packages keep the runtime in lib, where nvcc does not look.
        libraries = f"-L{nvcc.path.resolve().parents[1] / 'lib'}"
        _run(nvcc, *LINK_FLAGS, *targets.flags(), libraries, *objects, "-o", work / LIBRARY)

        manifest = Manifest(ABI, nvcc.version, targets, file_hash(work / LIBRARY), FLAGS)
        (work / MANIFEST).write_text(manifest.text())
        (work / STAMP).write_text(built_from)
        (folder / STAMP).unlink(missing_ok=True)
        for product in (LIBRARY, MANIFEST, STAMP):
            (work / product).replace(folder / product)
    return folder / LIBRARY


def _run(nvcc: Nvcc, *arguments: str | Path) -> None:
    result = subprocess.run([nvcc.path, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    if result.returncode:
        tail = "\n".join(result.stdout.decode(errors="replace").splitlines()[-30:])
        raise CoreError(f"{nvcc.path} could not build the core (it needs g++ too). It ended with:\n{tail}")
