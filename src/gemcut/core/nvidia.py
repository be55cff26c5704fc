"""NVIDIA's libraries, opened at run time. Nothing here imports torch.

Each is asked for by its versioned name, so another CUDA major's is never taken in its place.
"""

import ctypes
import os
import runpy
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from gemcut.core.abi import driver_version
from gemcut.errors import CoreError

Name = Literal["cudart", "cublas", "cublasLt"]

MAJORS = (12, 13)
SHIPPED = Path(__file__).parents[1] / "lib"
SYSTEM_TOOLKITS = Path("/usr/local")

# CUDA 12 has a pip folder for each library; from 13 on they share one.
_CUDA_12_FOLDERS = {"cudart": "cuda_runtime", "cublas": "cublas", "cublasLt": "cublas"}


def torch_cuda_version() -> str | None:
    """`torch.version.cuda`, read without importing torch. None for no torch, or one without CUDA."""
    if loaded := sys.modules.get("torch.version"):
        return loaded.cuda
    with suppress(ImportError, OSError, ValueError):
        if (spec := find_spec("torch")) and spec.origin:
            return runpy.run_path(str(Path(spec.origin).with_name("version.py"))).get("cuda")
    return None


def wanted_major() -> int | None:
    """PyTorch's CUDA major; failing that, the highest shipped one that the driver supports.

    A copy of gemcut that ships no core chooses among all the majors that it can build.
    """
    if version := torch_cuda_version():
        return int(version.split(".")[0])
    driver = driver_version()
    shipped = [int(folder.name[2:]) for folder in SHIPPED.glob("cu[0-9][0-9]")]
    return max((major for major in shipped or MAJORS if driver is None or major <= driver[0]), default=None)


def soname(name: Name, major: int) -> str:
    return f"lib{name}.so.{major}"


def find_library(name: Name, major: int) -> list[Path]:
    """The copies in NVIDIA's pip packages, then those in toolkits. Opens nothing."""
    paths = (folder / soname(name, major) for folder in _folders(name, major))
    return [path for path in dict.fromkeys(paths) if os.access(path, os.R_OK)]


def open_library(name: Name, major: int | None = None) -> ctypes.CDLL:
    """The copy that the process already has, else pip's, else a toolkit's, else the system loader's.

    It stays loaded, so native code gets the same copy from `dlopen` of its versioned name.
    """
    if (major := major or wanted_major()) is None:
        raise CoreError(f"the NVIDIA driver is too old for CUDA {MAJORS[0]}; install driver 525 or later")
    file = soname(name, major)
    with suppress(OSError):
        return ctypes.CDLL(file, mode=os.RTLD_NOLOAD)
    if name == "cublas":
        open_library("cublasLt", major)  # its dependency, which the system loader may not see
    failures = []
    for candidate in (*find_library(name, major), file):
        try:
            return ctypes.CDLL(str(candidate))
        except OSError as error:
            failures.append(str(error))
    raise CoreError(
        f"{file} does not open from NVIDIA's pip packages, a CUDA toolkit or the system's libraries "
        f"({'; '.join(failures)}); run `pip install 'gemcut[cuda{major}]'`"
    )


def _folders(name: Name, major: int) -> Iterator[Path]:
    for entry in sys.path:
        for package in (f"cu{major}", _CUDA_12_FOLDERS[name]):
            yield Path(entry, "nvidia", package, "lib")
    toolkits = [Path(home) for key in ("CUDA_HOME", "CUDA_PATH") if (home := os.environ.get(key))]
    toolkits.append(Path(sys.prefix))  # a conda environment
    if nvcc := shutil.which("nvcc"):
        toolkits.append(Path(nvcc).resolve().parents[1])
    toolkits += [SYSTEM_TOOLKITS / "cuda", *sorted(SYSTEM_TOOLKITS.glob(f"cuda-{major}*"), reverse=True)]
    for toolkit in toolkits:
        yield from (toolkit / "lib64", toolkit / "lib")
