"""Finding and running the compilers."""

import errno
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from gemcut.core.obstacle import Obstacle
from gemcut.core.targets import Targets, Version, capability
from gemcut.errors import CoreError

FLAG_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN")  # nvcc reads these itself
INSTALL_NVCC_13 = "pip install 'gemcut[nvcc]'"
INSTALL_NVCC_12 = "conda install -c conda-forge 'cuda-nvcc=12.9'"  # pip has no nvcc 12
INSTALL_TORCH = "pip install --force-reinstall torch"
INSTALL_TORCH_12 = f"{INSTALL_TORCH} --index-url https://download.pytorch.org/whl/cu126"


def is_switched_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in ("1", "true", "yes", "on")


def run_compiler(program: Path, work: Path, *arguments: str | Path) -> str:
    """Runs it in `work`, which takes its temporary files too. Returns what it printed."""
    try:
        result = subprocess.run(
            [program, *arguments],
            cwd=work,
            env=os.environ | {"TMPDIR": "."},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
    except OSError as error:
        raise CoreError(f"{program} does not run ({error})") from error
    output = result.stdout.decode(errors="replace")
    if result.returncode == 0:
        return output
    if "No space left on device" in output or "Disk quota exceeded" in output:
        raise OSError(errno.ENOSPC, "no space left", str(work.parent))
    tail = "\n".join(output.splitlines()[-30:])
    raise CoreError(f"{program} failed with status {result.returncode}. Its output ended with:\n{tail}")


@dataclass(frozen=True)
class Nvcc:
    path: Path
    version: Version

    @property
    def home(self) -> Path:
        return self.path.resolve().parents[1]

    def run(self, work: Path, *arguments: str | Path) -> str:
        return run_compiler(self.path, work, *arguments)

    def fingerprint(self, work: Path) -> list[str]:
        """What tells this toolchain from others: the macros of nvcc, the host compiler and the C library."""
        macros = self.run(work, "-E", "-x", "cu", "-Xcompiler=-dM", os.devnull).splitlines()
        added = [os.environ.get(name, "") for name in FLAG_VARIABLES]
        return sorted(line for line in macros if line.startswith("#define")) + added

    def check(self, targets: Targets) -> None:
        """Refuses, before any compiling, what this release cannot build."""
        gpus = [capability(arch) for arch in targets.archs]
        allow_old = is_switched_on("GEMCUT_JIT_ALLOW_OLD_CUDA")
        if self.version < (12, 8) and max(gpus) >= (10, 0):
            needed = "sm_100 and later need nvcc 12.8 or later"
        elif self.version < (12, 0 if allow_old else 4):
            needed = "the core needs nvcc 12.4 or later (GEMCUT_JIT_ALLOW_OLD_CUDA=1 admits 12.0 to 12.3)"
        elif self.version >= (13, 0) and min(gpus) < (7, 5):
            needed = "GPUs before sm_75 need nvcc 12 and a CUDA 12 PyTorch"
        else:
            if not any(os.environ.get(name) for name in FLAG_VARIABLES):  # they may name another
                host_compiler()
            return
        problem = f"{self.path} is nvcc {self.version[0]}.{self.version[1]}, but {needed}"
        raise Obstacle(problem, INSTALL_NVCC_12 if self.version < (13, 0) else INSTALL_TORCH_12)


def host_compiler() -> Path:
    if not (found := shutil.which(os.environ.get("CXX") or "g++") or shutil.which("g++")):
        raise Obstacle("compiling needs g++, and there is none on PATH", "apt install g++")
    return Path(found).absolute()


def find_nvcc(major: int | None, home: Path | None = None) -> Nvcc:
    """The first nvcc of this CUDA major version; with `home`, only that toolkit's."""
    passed_over = []
    for path in [home / "bin" / "nvcc"] if home else dict.fromkeys(_candidates(major)):
        if not os.access(path, os.F_OK):
            continue
        version = _version(path)
        if version and major in (None, version[0]):
            return Nvcc(path.absolute(), version)
        passed_over.append(f"{path} is CUDA {version[0]}" if version else f"{path} gives no version")
    wanted = f"CUDA {major} nvcc" if major else "nvcc"
    where = f"in {home}" if home else "in CUDA_HOME, CUDA_PATH, NVIDIA's pip packages or PATH"
    problem = "; ".join([f"building the core needs {wanted}, and there is none {where}", *passed_over])
    raise Obstacle(problem, INSTALL_NVCC_12 if major == 12 else INSTALL_NVCC_13)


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
        text = subprocess.run([path, "--version"], capture_output=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    match = re.search(rb"release (\d+)\.(\d+)", text)
    return (int(match[1]), int(match[2])) if match else None
