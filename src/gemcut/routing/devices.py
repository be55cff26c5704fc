"""What the rules know about a device."""

import re
import tomllib
from dataclasses import dataclass
from pathlib import Path

from gemcut.errors import ArgumentError

TESTED = (9, 0)  # the only architecture on which the kernels have run


@dataclass(frozen=True)
class Device:
    name: str
    capability: tuple[int, int] | None = None  # of the code that it runs; None if it is no CUDA GPU
    no_core: str | None = None  # why the core cannot run on this GPU
    tested: bool = True


CPU = Device("CPU")


def named_gpu(name: str) -> Device:
    """A GPU that need not be here, such as "a100" or "RTX 4090"."""
    entries = tomllib.loads((Path(__file__).parents[1] / "kernels" / "DEVICES.toml").read_text())["device"]
    for entry in entries:
        if entry["id"] == re.sub(r"[\s_-]", "", str(name)).lower():
            major, minor = map(int, entry["compute_capability"].split("."))
            return Device(entry["name"], (major, minor), tested=(major, minor) == TESTED)
    raise ArgumentError(f"unknown GPU {name!r}; choose one of {', '.join(entry['id'] for entry in entries)}")
