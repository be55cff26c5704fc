"""What `gemcut doctor` finds. It loads a core that is ready, and builds nothing."""

import os
import platform
import shlex
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement

import gemcut
from gemcut.backend.torch import binding, shim
from gemcut.core import cache, locate, nvidia
from gemcut.core.machine import Machine, this_machine, visible_gpus
from gemcut.core.manifest import MANIFEST, Manifest
from gemcut.core.nvcc import find_nvcc
from gemcut.core.obstacle import Obstacle
from gemcut.core.parts import PARTS
from gemcut.errors import CoreError

BUILD = "python -m gemcut.build"
PACKAGES = ("torch", "transformers", "jax", "peft")
SETTINGS = (
    "GEMCUT_",
    "TORCH_CUDA_ARCH_LIST",
    "TORCH_EXTENSIONS_DIR",
    "CUDA_HOME",
    "CUDA_PATH",
    "CUDA_VISIBLE",
)


def examine() -> dict[str, Any]:
    """The facts, then `problems` and `notes`: each a `text`, and the `command` that deals with it."""
    return _Checkup(this_machine()).report()


class _Checkup:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.problems: list[dict[str, str]] = []
        self.notes: list[dict[str, str]] = []

    def report(self) -> dict[str, Any]:
        machine = self.machine
        facts = {
            "gemcut": gemcut.__version__,
            "python": platform.python_version(),
            "packages": self._packages(),
            "cuda": machine.major,
            "driver": machine.driver and _dotted(machine.driver),
            "gpus": [{"name": gpu.name, "capability": _dotted(gpu.capability)} for gpu in visible_gpus()],
            "core": self._core(),
            "binding": self._binding(),
            "cublas": self._cublas(),
            "nvcc": self._nvcc(),
            "cache": str(cache.root()),
            "settings": {name: os.environ[name] for name in sorted(os.environ) if name.startswith(SETTINGS)},
        }
        return {"ok": not self.problems, **facts, "problems": self.problems, "notes": self.notes}

    def _add(self, text: str, command: str, serious: bool) -> None:
        finding, findings = {"text": text, "command": command}, self.problems if serious else self.notes
        if finding not in findings:
            findings.append(finding)

    def _add_error(self, error: Exception, command: str, serious: bool = True) -> None:
        if isinstance(error, Obstacle):
            self._add(error.problem, error.command, serious)
        else:
            self._add(str(error), command, serious)

    def _packages(self) -> dict[str, str | None]:
        with suppress(metadata.PackageNotFoundError):  # a clone on PYTHONPATH states no requirements
            for wanted in map(Requirement, metadata.requires("gemcut") or ()):
                version = _version(wanted.name)
                if not wanted.marker and not (
                    version and wanted.specifier.contains(version, prereleases=True)
                ):
                    text = f"gemcut needs {wanted}, and found {version or 'none'}"
                    self._add(text, f"pip install '{wanted}'", serious=True)
        return {name: _version(name) for name in PACKAGES}

    def _binding(self) -> dict[str, Any]:
        obstacle, report = binding.obstacle(), binding.diagnostics()
        if isinstance(obstacle, binding.NoGpuError):
            self._add(f"{obstacle.problem}, so layers run on the CPU", obstacle.command, serious=False)
        elif obstacle and not self.problems:  # else it follows from one of those
            self._add_error(obstacle, BUILD)
        if shim.PREBUILT.exists() and not report["prebuilt"]:
            self._add(f"{shim.PREBUILT} is not for this torch, so it is unused", shim.REBUILD, serious=False)
        return report

    def _core(self) -> dict[str, Any] | None:
        has_gpu = bool(self.machine.gpus)
        if os.environ.get("GEMCUT_CORE"):
            try:
                locate.prebuilt(self.machine)
            except CoreError as error:
                self._add_error(error, "unset GEMCUT_CORE")
        try:
            plan = locate.survey(self.machine)
        except CoreError as error:
            if has_gpu:
                self._add_error(error, BUILD)
            return None
        if isinstance(plan, locate.ToBuild):
            text = f"{plan.rejection}, so the first layer on a GPU will wait for a build for {plan.targets}"
            self._add(text, BUILD if has_gpu else f"{BUILD} --no-gpu-required", serious=False)
            return None
        report: dict[str, Any] = {"path": str(plan.path), "origin": plan.origin, "rejection": plan.rejection}
        report |= self._contents(plan.path)
        try:
            core = locate.load_core()
            report["runs"] = [f"sm_{core.architecture(index)}" for index in range(len(visible_gpus()))]
        except CoreError as error:
            commands = {
                "GEMCUT_CORE": "unset GEMCUT_CORE",
                "shipped": f"export GEMCUT_CORE=$({BUILD} --core --out ~/gemcut-core)",
                "cached": f"rm -r {shlex.quote(str(plan.path.parent))}",
            }
            self._add_error(error, commands[plan.origin])
        return report

    def _contents(self, library: Path) -> dict[str, Any]:
        if not library.with_name(MANIFEST).exists():
            return {}
        manifest = Manifest.read(library.parent)
        for part in PARTS:
            if reason := manifest.left_out.get(part.name):
                self._add(
                    f"the core lacks its optional {part.name} part: {reason}", part.install, serious=False
                )
        targets = manifest.targets
        return {"cuda": _dotted(manifest.cuda), "archs": list(targets.archs), "ptx": list(targets.ptx)}

    def _cublas(self) -> str | None:
        major = self.machine.major or nvidia.wanted_major()
        if not self.machine.gpus or major is None:
            return None
        try:
            nvidia.open_library("cublas", major)
        except CoreError:
            text = f"cuBLAS {major} does not open, and gemcut.blas and the cuBLASLt routes need it"
            self._add(text, f"pip install 'gemcut[cuda{major}]'", serious=True)
            return None
        return str(next(iter(nvidia.find_library("cublas", major)), nvidia.soname("cublas", major)))

    def _nvcc(self) -> dict[str, str] | None:
        try:
            nvcc = find_nvcc(self.machine.major)
        except CoreError:
            return None
        return {"path": str(nvcc.path), "version": _dotted(nvcc.version)}


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _dotted(version: tuple[int, int]) -> str:
    return "{}.{}".format(*version)
