"""What pyproject.toml cannot say: the tag of a wheel that has cores, and the ahead-of-time shim."""

import os
import sys
from pathlib import Path

from setuptools import Distribution, Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

SOURCE = Path(__file__).resolve().parent / "src"
HAS_CORES = any(SOURCE.glob("gemcut/lib/cu*/libgemcut_core.so"))
WITH_SHIM = os.environ.get("GEMCUT_BUILD_CUDA", "").strip().lower() in ("1", "true", "yes", "on")


class MaybeBinary(Distribution):
    def has_ext_modules(self) -> bool:
        return HAS_CORES or WITH_SHIM


class Wheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        python, abi, platform = super().get_tag()
        return (python, abi, platform) if WITH_SHIM else ("py3", "none", platform)  # a core links no Python


class BuildShim(build_ext):
    def run(self) -> None:
        if not WITH_SHIM:
            return
        sys.path.insert(0, str(SOURCE))
        try:
            import torch  # noqa: F401
        except ImportError:
            sys.exit("GEMCUT_BUILD_CUDA needs the torch that it builds for; pass --no-build-isolation to pip")
        from gemcut import GemcutError
        from gemcut.build import _build_ahead_of_time

        try:
            _build_ahead_of_time(Path(self.get_ext_fullpath("gemcut._C")).parent)
        except GemcutError as error:
            sys.exit(f"gemcut: {error}")


setup(
    distclass=MaybeBinary,
    ext_modules=[Extension("gemcut._C", [])] if WITH_SHIM else [],
    cmdclass={"bdist_wheel": Wheel, "build_ext": BuildShim},
)
