"""core.json, which says what a core was built for, and whether that fits this machine."""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path

from gemcut.core.abi import ABI
from gemcut.core.machine import Machine
from gemcut.core.targets import Targets, Version, capability
from gemcut.errors import CoreError

LIBRARY = "libgemcut_core.so"
MANIFEST = "core.json"


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class Manifest:
    abi: int
    cuda: Version
    targets: Targets
    sha256: str
    flags: tuple[str, ...]
    headers: dict[str, str] = field(default_factory=dict)  # their version, for each part that had them
    left_out: dict[str, str] = field(default_factory=dict)  # the reason, for each part that the core lacks

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        try:
            data = json.loads((folder / MANIFEST).read_bytes())
            major, minor = map(int, data["cuda"].split(".")[:2])
            archs, ptx = data["archs"], data.get("ptx", [])
            if not isinstance(archs, list) or not isinstance(ptx, list):
                raise TypeError("archs and ptx must be lists")
            targets = Targets(tuple(archs), tuple(ptx))
            for arch in targets.archs + targets.ptx:
                capability(arch)
            parts = dict(data.get("headers", {})), dict(data.get("left_out", {}))
            return cls(data["abi"], (major, minor), targets, data["sha256"], tuple(data["flags"]), *parts)
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise CoreError(f"{folder / MANIFEST} is unreadable ({error!r})") from error

    @classmethod
    def beside(cls, core: Path) -> "Manifest | None":
        """None if it cannot be read: a custom core need not have one."""
        try:
            return cls.read(core.parent)
        except CoreError:
            return None

    def text(self) -> str:
        fields = {
            "abi": self.abi,
            "cuda": "{}.{}".format(*self.cuda),
            "archs": self.targets.archs,
            "ptx": self.targets.ptx,
            "sha256": self.sha256,
            "flags": self.flags,
            "headers": self.headers,
            "left_out": self.left_out,
        }
        return json.dumps(fields, indent=1) + "\n"

    def misfit(self, machine: Machine) -> str | None:
        """Why the core cannot serve this machine, or None if it can."""
        if self.abi != ABI:
            return f"it has ABI {self.abi!r}, and this gemcut needs ABI {ABI}"
        if machine.major not in (None, self.cuda[0]):
            return f"it was built with CUDA {self.cuda[0]}, and CUDA {machine.major} is needed"
        reads_ptx = machine.driver is None or machine.driver >= self.cuda
        for gpu in machine.gpus:
            if not self.targets.has_machine_code(gpu) and not (reads_ptx and self.targets.has_ptx(gpu)):
                note = ", and the driver is too old for its PTX" if self.targets.has_ptx(gpu) else ""
                return f"the GPU is sm_{gpu[0]}{gpu[1]}, but the core has {self.targets}{note}"
        return None
