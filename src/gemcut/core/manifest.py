"""core.json, which says what a core was built for, and whether that fits this machine."""

import json
from dataclasses import dataclass
from pathlib import Path

from gemcut.core.abi import ABI
from gemcut.core.targets import Targets, Version, capability
from gemcut.errors import CoreError

LIBRARY = "libgemcut_core.so"
MANIFEST = "core.json"


@dataclass(frozen=True)
class Machine:
    major: int | None  # the CUDA major version that a core must have; None if any will do
    gpus: tuple[Version, ...]
    driver: Version | None


@dataclass(frozen=True)
class Manifest:
    abi: int
    cuda: Version
    targets: Targets
    sha256: str
    flags: tuple[str, ...]

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        try:
            data = json.loads((folder / MANIFEST).read_bytes())
            major, minor = map(int, data["cuda"].split(".")[:2])
            targets = Targets(tuple(data["archs"]), tuple(data.get("ptx", ())))
            for arch in targets.archs + targets.ptx:
                capability(arch)
            return cls(data["abi"], (major, minor), targets, data["sha256"], tuple(data["flags"]))
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise CoreError(f"{folder / MANIFEST} is unreadable ({error!r})") from error

    def text(self) -> str:
        fields = {
            "abi": self.abi,
            "cuda": "{}.{}".format(*self.cuda),
            "archs": self.targets.archs,
            "ptx": self.targets.ptx,
            "sha256": self.sha256,
            "flags": self.flags,
        }
        return json.dumps(fields, indent=1) + "\n"

    def misfit(self, machine: Machine) -> str | None:
        """Why the core cannot serve this machine, or None if it can."""
        if self.abi != ABI:
            return f"it has ABI {self.abi}, and this gemcut needs ABI {ABI}"
        if machine.major not in (None, self.cuda[0]):
            return f"it was built with CUDA {self.cuda[0]}, and CUDA {machine.major} is needed"
        reads_ptx = machine.driver is None or machine.driver >= self.cuda
        for gpu in machine.gpus:
            if not self.targets.has_machine_code(gpu) and not (reads_ptx and self.targets.has_ptx(gpu)):
                note = ", and the driver is too old for its PTX" if self.targets.has_ptx(gpu) else ""
                return f"the GPU is sm_{gpu[0]}{gpu[1]}, but the core has {self.targets}{note}"
        return None
