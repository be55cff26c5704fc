"""Whether a device can run a kernel, and whether a build agrees with the device that it is for."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from gemcut.availability.coverage import Rule
from gemcut.availability.scanner import guard_of, names_word
from gemcut.availability.table import Device, Guard, Kernel
from gemcut.errors import CoreError


@dataclass(frozen=True)
class KernelClass:
    """A set of kernels as it is compiled. Several devices may share one."""

    name: str
    modules: frozenset[str]
    defines: frozenset[str]  # macros, as -D gives them: NAME or NAME=VALUE

    def is_defined(self, macro: str) -> bool:
        return any(define.removeprefix("-D").partition("=")[0] == macro for define in self.defines)


@dataclass(frozen=True)
class Sources:
    modules: Mapping[str, str]  # the text of each
    expected_absent: Mapping[Kernel, str] = field(default_factory=dict)  # from `parse_model`


class Absence(ABC):
    @abstractmethod
    def describe(self) -> str: ...


@dataclass(frozen=True)
class NotCompiled(Absence):
    def describe(self) -> str:
        return "this class of the core does not build it"


@dataclass(frozen=True)
class ExpectedAbsent(Absence):
    reason: str

    def describe(self) -> str:
        return f"MODEL.toml declares it absent: {self.reason}"


@dataclass(frozen=True)
class CompiledOut(Absence):
    macro_name: str
    requires: str

    def describe(self) -> str:
        return f"it is compiled out by -D{self.macro_name}, since it needs {self.requires}"


@dataclass(frozen=True)
class NotNative(Absence):
    requires: str

    def describe(self) -> str:
        return f"the GPU lacks {self.requires}"


@dataclass(frozen=True)
class Availability:
    """Every part is sorted."""

    kernels: tuple[Kernel, ...]  # those that can run
    absent: dict[Kernel, Absence]
    requires: dict[Kernel, str]  # the instruction kind of each guarded kernel, whether or not it can run
    caps: tuple[str, ...]


class BuildContradictsDevice(CoreError):
    """A class leaves out code that its device can run, or keeps code that it cannot."""

    def __init__(self, device: str, cls: str, macro: str, kind: str, defined: bool) -> None:
        super().__init__(device, cls, macro, kind, defined)
        self.device, self.cls, self.macro, self.kind, self.defined = device, cls, macro, kind, defined

    def __str__(self) -> str:
        if self.defined:
            fault = (
                f"defines {self.macro}, which compiles out code for {self.kind} that {self.device} can run"
            )
        else:
            fault = (
                f"does not define {self.macro}, so it keeps code for {self.kind}, which {self.device} lacks"
            )
        return f"the class {self.cls} {fault}; correct guards.cuh or DEVICES.toml"


def kernel_status(
    device: Device, cls: KernelClass, sources: Sources, guards: Iterable[Guard], kernel: Kernel
) -> tuple[Absence | None, str | None]:
    """Why the kernel cannot run, if it cannot, and the instruction kind that its guard requires."""
    module, function = kernel
    text = sources.modules.get(module, "")
    if module not in cls.modules or not names_word(text, function):
        return NotCompiled(), None
    if kernel in sources.expected_absent:
        return ExpectedAbsent(sources.expected_absent[kernel]), None
    guard = guard_of(text, function, guards)
    if guard is None:
        return None, None
    if guard.polarity == "ifndef" and cls.is_defined(guard.macro):
        return CompiledOut(guard.macro, guard.requires), guard.requires
    return None if guard.requires in device.native else NotNative(guard.requires), guard.requires


def availability(
    device: Device, cls: KernelClass, sources: Sources, rules: Iterable[Rule], guards: Iterable[Guard]
) -> Availability:
    rules, guards = tuple(rules), tuple(guards)
    mentioned = sorted({Kernel(*kernel) for rule in rules for kernel in rule.kernels})
    found = {kernel: kernel_status(device, cls, sources, guards, kernel) for kernel in mentioned}
    return Availability(
        tuple(kernel for kernel, (absence, _) in found.items() if absence is None),
        {kernel: absence for kernel, (absence, _) in found.items() if absence is not None},
        {kernel: kind for kernel, (_, kind) in found.items() if kind is not None},
        tuple(sorted({cap for rule in rules for cap in rule.caps})),
    )


def check_build(device: Device, cls: KernelClass, guards: Iterable[Guard]) -> None:
    for guard in guards:
        defined = cls.is_defined(guard.macro)
        if guard.polarity == "ifndef" and defined == (guard.requires in device.native):
            raise BuildContradictsDevice(device.id, cls.name, guard.macro, guard.requires, defined)
