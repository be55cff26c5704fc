"""How torch reaches the core: through ctypes, or through the compiled shim. And whether it can at all."""

import copy
import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

from gemcut.backend.torch import shim
from gemcut.core import locate, nvidia
from gemcut.core.abi import Core, Matmul
from gemcut.core.machine import this_machine
from gemcut.core.nvcc import INSTALL_TORCH, find_nvcc
from gemcut.core.obstacle import Obstacle
from gemcut.errors import CoreError, SlowPathWarning

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["diagnostics", "is_torch_binding_available"]


class NoGpuError(Obstacle):
    """No GPU is visible, which unlike the other obstacles may be what the user intends."""


@cache
def load_shim() -> ModuleType | None:
    path = shim.locate()
    if path is None and shim.PREBUILT.exists():
        message = f"{shim.PREBUILT} is damaged or was built for another torch, so gemcut uses ctypes"
        warnings.warn(f"{message}; in a clone, run `{shim.REBUILD}`", SlowPathWarning, stacklevel=2)
    return None if path is None else shim.load(path)


@cache
def bound_core() -> Core:
    """The process's core. If there is a compiled shim, the matmuls are called through it."""
    core = locate.load_core()
    if module := load_shim():
        core = copy.copy(core)
        for name, address in core.matmul_addresses.items():
            setattr(core, name, module.function(address))
    return core


def compiled_shortcut(
    kernel: str, call: Matmul, shape: tuple[int, ...]
) -> Callable[["Tensor"], "Tensor | None"] | None:
    """The shim's form of `NativeWeight.shortcut`, for the matmul of this name. None without a shim."""
    if (module := load_shim()) is None:
        return None
    core = locate.load_core()
    fail = partial(core.fail, doing=f"the {kernel} kernel")
    return module.shortcut(core.matmul_addresses[kernel], call, shape, fail)


def is_torch_binding_available() -> bool:
    """Whether torch can run gemcut's kernels here, if need be after a build. Loads and builds nothing."""
    return obstacle() is None


def diagnostics() -> dict[str, Any]:
    """Why the kernels can or cannot run; keys are in docs/reference/api.md. Never raises, loads or builds."""
    found, machine = obstacle(), this_machine()
    major = machine.major or nvidia.wanted_major()
    report: dict[str, Any] = {
        "usable": found is None,
        "reason": "ok" if found is None else str(found),
        "shim": "ctypes",
        "cuda_home": None,
        "already_compiled": False,
        "prebuilt": False,
        "shipped_core": {
            "path": None,
            "reason": "ok",
            "tag": major and f"cu{major}",
            "available": locate.shipped_tags(),
        },
    }
    try:
        report["shipped_core"]["path"] = str(locate.prebuilt(machine).path)
    except (CoreError, OSError) as error:
        report["shipped_core"]["reason"] = str(error)
    with suppress(Exception):  # whatever fails here that matters is in the reason already
        report["cuda_home"] = str(find_nvcc(machine.major).home)
    with suppress(Exception):
        report["prebuilt"] = shim.is_current(shim.PREBUILT)
    if report["prebuilt"] or shim.is_asked_for():
        report["shim"] = "pybind"
    with suppress(Exception):
        has_core = isinstance(locate.outcome(), Core) or isinstance(locate.survey(machine), locate.Ready)
        report["already_compiled"] = has_core and not _needs_a_shim_built()
    return report


def obstacle() -> Exception | None:
    """The first thing that keeps torch from running the kernels."""
    try:
        _check()
    except Exception as error:  # even from a broken installation
        return error
    return None


def _check() -> None:
    try:
        import torch
    except Exception as error:
        raise Obstacle(f"PyTorch does not import ({error})", INSTALL_TORCH) from error
    machine = this_machine()
    if not machine.gpus:
        if machine.driver and "CUDA_VISIBLE_DEVICES" in os.environ:
            raise NoGpuError("CUDA_VISIBLE_DEVICES leaves no GPU visible", "unset CUDA_VISIBLE_DEVICES")
        raise NoGpuError(
            "no NVIDIA GPU is visible" if machine.driver else "there is no NVIDIA driver", "nvidia-smi"
        )
    if not torch.version.cuda:
        raise Obstacle(f"PyTorch {torch.__version__} was built without CUDA", INSTALL_TORCH)
    if not isinstance(outcome := locate.outcome(), Core):
        locate.survey(machine)
        if outcome is not None:
            raise CoreError(outcome.reason)
    if not torch.cuda.is_available():
        raise Obstacle("PyTorch cannot start CUDA", "python -c 'import torch; torch.cuda.init()'")
    if _needs_a_shim_built():
        shim.check_tools()


def _needs_a_shim_built() -> bool:
    return shim.is_asked_for() and not shim.is_current(shim.PREBUILT) and not shim.is_current(shim.cached())
