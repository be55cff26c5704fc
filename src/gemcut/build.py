"""Builds the native core: `python -m gemcut.build`."""

import argparse
import sys
from pathlib import Path

from gemcut.backend.torch import binding, shim
from gemcut.core import locate, nvidia
from gemcut.core.compiler import compile_core
from gemcut.core.machine import this_machine
from gemcut.core.nvcc import find_nvcc
from gemcut.core.targets import RELEASE_TARGETS, Targets
from gemcut.errors import CoreError, GemcutError

__all__ = ["precompile"]


def precompile(require_gpu: bool = True) -> Path:
    """Finds or builds the core now, instead of at the first call on a GPU. Returns where it is."""
    machine = this_machine()
    if require_gpu and not machine.gpus:
        raise CoreError(
            "no GPU is visible. The CPU path needs no core; to build for another machine, set "
            "TORCH_CUDA_ARCH_LIST and run `python -m gemcut.build --no-gpu-required`"
        )
    core = locate.resolve(machine if machine.gpus else locate.with_listed_gpus(machine))
    binding.load_shim()
    return core.path


def _build_release(archs: str | None, out: Path | None, cuda_home: Path | None) -> Path:
    nvcc = find_nvcc(None, cuda_home)
    major = nvcc.version[0]
    targets = Targets.parse(RELEASE_TARGETS.get(major, "") if archs is None else archs)
    return compile_core(nvcc, targets, out or nvidia.SHIPPED / f"cu{major}")


def _build_ahead_of_time(package: Path) -> None:
    """For setup.py: puts a core and the compiled shim into this copy of the package."""
    if not locate.listed_archs():
        raise CoreError("GEMCUT_BUILD_CUDA needs TORCH_CUDA_ARCH_LIST; set it, say to 9.0")
    nvcc = find_nvcc(this_machine().major)
    compile_core(nvcc, Targets.parse(locate.listed_archs()), package / "lib" / f"cu{nvcc.version[0]}")
    shim.compile_shim(package)


def _main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m gemcut.build", description="Build gemcut's native core.")
    parser.add_argument("--no-gpu-required", action="store_true", help="build for TORCH_CUDA_ARCH_LIST")
    parser.add_argument("--core", action="store_true", help="build a core to carry to other machines")
    parser.add_argument("--archs", help="with --core: such as '8.0;9.0' (default: every supported GPU)")
    parser.add_argument("--out", type=Path, help="with --core: the folder (default: inside the package)")
    parser.add_argument("--cuda-home", type=Path, help="with --core: the CUDA toolkit to use")
    options = parser.parse_args(arguments)
    release = options.archs, options.out, options.cuda_home
    if not options.core and any(option is not None for option in release):
        parser.error("--archs, --out and --cuda-home go with --core")
    try:
        print(_build_release(*release) if options.core else precompile(not options.no_gpu_required))
    except (GemcutError, OSError) as error:
        print(f"gemcut: {error}", file=sys.stderr)
        return 2 if isinstance(error, locate.NoTargetError) else 1
    return 0


if __name__ == "__main__":
    sys.exit(_main())
