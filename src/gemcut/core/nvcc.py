"""Finding an nvcc that can build the core."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from gemcut.core.targets import Targets, Version, capability
from gemcut.errors import CoreError


@dataclass(frozen=True)
class Nvcc:
    path: Path
    version: Version

    def check(self, targets: Targets) -> None:
        """Refuses, before any compiling, what this release cannot build."""
        gpus = [capability(arch) for arch in targets.archs]
        allow_old = os.environ.get("GEMCUT_JIT_ALLOW_OLD_CUDA", "").strip().lower() in (
            "1",
            "true",
            "yes",
            "on",
        )
        if self.version < (12, 8) and max(gpus) >= (10, 0):
            needed = "sm_100 and later need nvcc 12.8 or later"
        elif self.version < (12, 0 if allow_old else 4):
            needed = "the core needs nvcc 12.4 or later (GEMCUT_JIT_ALLOW_OLD_CUDA=1 admits 12.0 to 12.3)"
        elif self.version >= (13, 0) and min(gpus) < (7, 5):
            needed = "GPUs before sm_75 need nvcc 12 and a CUDA 12 PyTorch"
        else:
            return
        raise CoreError(f"{self.path} is nvcc {self.version[0]}.{self.version[1]}, but {needed}")


def find_nvcc(major: int | None, home: Path | None = None) -> Nvcc:
    """The first nvcc of this CUDA major version; with `home`, only that toolkit's."""
    passed_over = []
    for path in [home / "bin" / "nvcc"] if home else dict.fromkeys(_candidates(major)):
        if not path.is_file():
            continue
        version = _version(path)
        if version and major in (None, version[0]):
            return Nvcc(path, version)
        passed_over.append(f"{path} is CUDA {version[0]}" if version else f"{path} gives no version")
    wanted = f"CUDA {major} nvcc" if major else "nvcc"
    where = f"in {home}" if home else "in CUDA_HOME, CUDA_PATH, NVIDIA's pip packages or PATH"
    remedy = "install the CUDA toolkit and set CUDA_HOME"
    if major in (None, 13):
        remedy = "install gemcut's `nvcc` extra, or " + remedy
    raise CoreError(
        "; ".join([f"building the core needs {wanted}, and there is none {where}", *passed_over, remedy])
    )


def _candidates(major: int | None) -> Iterator[Path]:
    for name in ("CUDA_HOME", "CUDA_PATH"):
        if home := os.environ.get(name):
            yield Path(home, "bin", "nvcc")
    spec = find_spec("nvidia")
    for root in map(Path, (spec and spec.submodule_search_locations) or ()):
        for package in (
            root / f"cu{major}",
            root / "cuda_nvcc",
            *sorted(root.glob("cu[0-9]*"), reverse=True),
        ):
            yield package / "bin" / "nvcc"
    if on_path := shutil.which("nvcc"):
        yield Path(on_path)


def _version(path: Path) -> Version | None:
    try:
        text = subprocess.run([path, "--version"], capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    match = re.search(r"release (\d+)\.(\d+)", text)
    return (int(match[1]), int(match[2])) if match else None
