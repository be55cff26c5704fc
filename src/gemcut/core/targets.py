"""GPU architectures: which ones to compile for, and which GPUs the result serves."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from gemcut.errors import CoreError

Version = tuple[int, int]

RELEASE_TARGETS = {12: "7.0;7.5;8.0+PTX;8.9;9.0a", 13: "7.5;8.0+PTX;8.9;9.0a;10.0f;12.0f"}


@dataclass(frozen=True)
class Targets:
    archs: tuple[str, ...]  # machine code, such as "80" or "90a"
    ptx: tuple[str, ...] = ()

    @classmethod
    def parse(cls, text: str) -> "Targets":
        """Reads a list in the style of TORCH_CUDA_ARCH_LIST."""
        archs, ptx = set(), set()
        for entry in re.split(r"[;,\s]+", text.strip(";, \t")):
            match = re.fullmatch(r"(\d{1,2})\.(\d)([af]?)(\+PTX)?", entry)
            if not match:
                raise CoreError(f"{text!r} is not a list of GPU architectures; write it like '8.0;9.0+PTX'")
            plain = match[1] + match[2]
            archs.add(plain + _suffix(plain, match[3]))
            if match[4]:
                ptx.add(plain)
        return cls(_in_order(archs), _in_order(ptx))

    def for_cuda(self, version: Version) -> "Targets":
        """The targets that this nvcc can build.

        Family targets such as sm_100f need 12.9, so "a" replaces "f".
        """
        if version >= (12, 9):
            return self
        return Targets(_in_order({arch.replace("f", "a") for arch in self.archs}), self.ptx)

    def where(self, keeps: Callable[[str], bool]) -> "Targets":
        return Targets(tuple(filter(keeps, self.archs)), tuple(filter(keeps, self.ptx)))

    def flags(self) -> list[str]:
        machine = [f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in self.archs]
        return machine + [f"-gencode=arch=compute_{arch},code=compute_{arch}" for arch in self.ptx]

    def has_machine_code(self, gpu: Version) -> bool:
        return any(
            capability(arch) == gpu if arch.endswith("a") else (gpu[0], 0) <= capability(arch) <= gpu
            for arch in self.archs
        )

    def has_ptx(self, gpu: Version) -> bool:
        portable = (arch for arch in self.ptx if arch.isdigit())
        return any(capability(arch) <= gpu for arch in portable) or Targets(self.ptx).has_machine_code(gpu)

    def __bool__(self) -> bool:
        return bool(self.archs or self.ptx)

    def __str__(self) -> str:
        return ", ".join([f"sm_{arch}" for arch in self.archs] + [f"PTX {arch}" for arch in self.ptx])


def capability(arch: str) -> Version:
    return divmod(int(arch.rstrip("af")), 10)


def _suffix(plain: str, asked: str) -> str:
    """From Hopper on, "a" or "f" enables a generation's own instructions.

    The default here excludes no GPU.
    """
    if plain == "90":
        return "a"
    return asked or ("f" if capability(plain) >= (10, 0) else "")


def _in_order(archs: set[str]) -> tuple[str, ...]:
    return tuple(sorted(archs, key=lambda arch: (capability(arch), arch)))
