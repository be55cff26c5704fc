"""gemcut's own devices, sources and classes, as kernels/ states them."""

import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from gemcut.availability.scanner import logical_lines
from gemcut.availability.status import KernelClass, Sources, check_build
from gemcut.availability.table import DeviceTable, parse_devices
from gemcut.errors import ArgumentError, CoreError

KERNELS = Path(__file__).parents[1] / "kernels"

_OPERATORS = {"&&": " and ", "||": " or ", "!": " not ", "/": "//"}


@cache
def device_table() -> DeviceTable:
    return parse_devices((KERNELS / "DEVICES.toml").read_text("utf-8"))


@cache
def kernel_sources() -> Sources:
    return Sources({path.stem: path.read_text("utf-8") for path in sorted(KERNELS.rglob("*.cu"))})


@cache
def kernel_class(name: str) -> KernelClass:
    """The code that nvcc makes for a target such as "sm_90a". guards.cuh decides its defines."""
    defines = _defined_by((KERNELS / "common/guards.cuh").read_text("utf-8"), _predefined(name))
    return KernelClass(name, frozenset(kernel_sources().modules), defines)


def check_targets(archs: Iterable[str]) -> None:
    """Checks that each build target, such as "90a", keeps exactly the kernels that its GPUs can run."""
    table = device_table()
    for arch in archs:
        cls = kernel_class(f"sm_{arch}")
        devices = [device for device in table.devices if device.cls == cls.name]
        own = table.device(cls.name)
        # Without the suffix that its GPU's class has, a target asks for the portable kernels alone.
        if arch[-1].isalpha() or not own.cls[-1].isalpha():
            devices.append(own)
        for device in devices:
            check_build(device, cls, table.guards)


def _predefined(target: str) -> dict[str, int]:
    """The macros by which nvcc tells device code what it is compiled for."""
    if not (parts := re.fullmatch(r"sm_(\d{2,3})([af]?)", target)):
        raise ArgumentError(f"{target!r:.80} is not a target of nvcc's; write it like 'sm_80' or 'sm_90a'")
    number = int(parts[1]) * 10
    macros = {"__CUDA_ARCH__": number}
    if parts[2]:
        macros["__CUDA_ARCH_FAMILY_SPECIFIC__"] = number
    if parts[2] == "a":
        macros |= {"__CUDA_ARCH_SPECIFIC__": number, f"__CUDA_ARCH_FEAT_SM{parts[1]}_ALL": 1}
    return macros


def _defined_by(header: str, predefined: dict[str, int]) -> frozenset[str]:
    macros, taken = dict(predefined), []
    for directive, rest, _ in logical_lines(header):
        if directive == "if":
            taken.append(_holds(rest, macros))
        elif directive in ("ifdef", "ifndef"):
            taken.append((rest in macros) == (directive == "ifdef"))
        elif directive == "endif":
            taken.pop()
        elif directive == "define":
            macros |= {rest: 1} if all(taken) else {}
        elif directive not in (None, "pragma"):
            raise CoreError(f"guards.cuh may hold only #if, #ifdef, #ifndef and #define, not #{directive}")
    return frozenset(macros.keys() - predefined.keys())


def _holds(condition: str, macros: dict[str, int]) -> bool:
    text = re.sub(r"defined\((\w+)\)", lambda test: str(int(test[1] in macros)), condition)
    text = re.sub(r"[A-Za-z_]\w*", lambda name: str(macros.get(name[0], 0)), text)
    # No name is left, only numbers and operators.
    return bool(eval(re.sub(r"&&|\|\||!(?!=)|/", lambda operator: _OPERATORS[operator[0]], text)))
