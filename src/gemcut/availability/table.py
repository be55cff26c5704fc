"""DEVICES.toml, which says what GPUs can do, and MODEL.toml, which says what a model does without."""

import re
import tomllib
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from gemcut.errors import ArgumentError, GemcutError

SCHEMA_VERSION = 1
MMA_FAMILIES = ("mma_sync", "wgmma", "tcgen05")
MMA_KINDS = (
    "bf16",
    "fp16",
    "tf32",
    "fp64",
    "fp8",
    "int8",
    "fp4_block_scale",
    "mxf8f6f4",
    "fp4_fp8_unscaled",
    "fp4_fp8_nvfp4_scaled",
    "fp4_bf16",
)
PORTABLE = (8, 0)  # an architecture that the table has never heard of runs this one's PTX

_TYPES = {str: "a string", int: "a whole number", bool: "true or false", list: "a list", dict: "a table"}


class TableError(GemcutError, ValueError):
    """A DEVICES.toml or a MODEL.toml is malformed."""


class UnknownDevice(ArgumentError):
    """No GPU has that name."""


class Kernel(NamedTuple):
    module: str  # the source file's name, without its folder and suffix
    function: str


@dataclass(frozen=True)
class Guard:
    macro: str
    polarity: str  # "ifdef" or "ifndef": the test whose first branch needs the instruction
    requires: str  # an instruction kind, such as "wgmma.fp8"


class Rates(NamedTuple):
    gb_per_s: int
    tensor_tflops: int
    multiprocessors: int
    mhz: int


@dataclass(frozen=True)
class Device:
    id: str
    name: str
    cls: str
    arch: str
    compute_capability: tuple[int, int]
    native: frozenset[str]  # instruction kinds
    memory_gb: tuple[int, ...] = ()
    tested: bool = False
    rates: Rates | None = None


@dataclass(frozen=True)
class DeviceTable:
    devices: tuple[Device, ...]
    guards: tuple[Guard, ...]

    def device(self, name: str) -> Device:
        """By its id or its name, such as "RTX 4090", or by a compute capability: "8.7" or "sm_87"."""
        key = _spelling(name)
        for device in self.devices:
            if _spelling(device.id) in (key, f"rtx{key}"):
                return device
        if match := re.fullmatch(r"sm(\d{1,2})(\d)[af]?", key) or re.fullmatch(r"(\d{1,2})\.(\d)", key):
            return self.with_capability((int(match[1]), int(match[2])))
        known = ", ".join(device.id for device in self.devices)
        raise UnknownDevice(
            f"unknown GPU {name!r:.80}; choose one of {known}, or give a compute capability such as 8.7"
        )

    def with_capability(self, capability: tuple[int, int]) -> Device:
        """Any GPU, as the nearest listed one below it in its generation, or else as the portable one."""
        arch = "sm_{}{}".format(*capability)
        floor = (capability[0], 0)
        like = [device for device in self.devices if floor <= device.compute_capability <= capability] or [
            device for device in self.devices if device.compute_capability == PORTABLE < capability
        ]
        if not like:
            return Device(arch, arch, arch, arch, capability, frozenset())
        nearest = max(like, key=lambda device: device.compute_capability)
        tested = nearest.tested and nearest.compute_capability == capability
        return replace(
            nearest, id=arch, name=arch, arch=arch, compute_capability=capability, memory_gb=(), tested=tested
        )

    def holders(self, kind: str) -> str:
        """The architectures that have an instruction kind, in words."""
        ordered = sorted(self.devices, key=lambda device: device.compute_capability)
        having = list(dict.fromkeys(device.arch for device in ordered if kind in device.native))
        archs = list(dict.fromkeys(device.arch for device in ordered))
        if len(having) > 2 and having == archs[-len(having) :]:
            return f"{having[0]} or later"
        return " or ".join(having) or "no listed GPU"


def parse_devices(text: str, origin: str = "DEVICES.toml") -> DeviceTable:
    table = _parse(text, origin)
    if (version := _get(table, "schema_version", int, origin)) != SCHEMA_VERSION:
        raise TableError(f"{origin} has schema_version {version}, and this gemcut reads {SCHEMA_VERSION}")
    devices = tuple(_device(entry, f"{origin}: a device") for entry in _entries(table, "device", origin))
    guards = tuple(_guard(entry, f"{origin}: a guard") for entry in _entries(table, "guard", origin))
    for names in ([device.id for device in devices], [guard.macro for guard in guards]):
        if repeated := [name for name in names if names.count(name) > 1]:
            raise TableError(f"{origin} lists {repeated[0]!r} twice; delete one")
    return DeviceTable(devices, guards)


def parse_model(text: str, origin: str = "MODEL.toml") -> dict[Kernel, str]:
    """The kernels that its `[expected_absent.<module>]` tables declare absent, with the reasons."""
    modules = _get(_parse(text, origin), "expected_absent", dict, origin, {})
    absent = {}
    for module in modules:
        for function in _get(modules, module, dict, f"{origin}: expected_absent"):
            reason = _get(modules[module], function, str, f"{origin}: expected_absent.{module}")
            absent[Kernel(module, function)] = reason
    return absent


def _device(entry: dict[str, Any], where: str) -> Device:
    id = _get(entry, "id", str, where)
    where = f"{where}, {id},"
    capability = re.fullmatch(r"(\d{1,2})\.(\d)", _get(entry, "compute_capability", str, where))
    if not capability:
        raise TableError(f'{where} needs a compute_capability such as "8.6"')
    family = _one_of(_get(entry, "mma_family", str, where), MMA_FAMILIES, "family", where)
    marks = _get(entry, "native_mma", dict, where)
    marked = {_kind(f"{family}.{kind}", where): _get(marks, kind, bool, where) for kind in marks}
    older = {_kind(kind, where) for kind in _get(entry, "older_mma", list, where, [])}
    rates = _get(entry, "rates", dict, where, {})
    return Device(
        id,
        _get(entry, "name", str, where, id),
        _get(entry, "class", str, where),
        _get(entry, "arch", str, where),
        (int(capability[1]), int(capability[2])),
        frozenset({kind for kind, has in marked.items() if has} | older),
        tuple(_get(entry, "memory_gb", list, where, [])),
        _get(entry, "tested", bool, where, False),
        Rates(*(_get(rates, key, int, where) for key in Rates._fields)) if rates else None,
    )


def _guard(entry: dict[str, Any], where: str) -> Guard:
    keys = ("macro", "polarity", "requires")
    for key in entry:
        _one_of(key, keys, "key", where)
    macro, polarity, requires = (_get(entry, key, str, where) for key in keys)
    return Guard(macro, _one_of(polarity, ("ifdef", "ifndef"), "polarity", where), _kind(requires, where))


def _kind(text: object, where: str) -> str:
    family, _, kind = str(text).partition(".")
    return f"{_one_of(family, MMA_FAMILIES, 'family', where)}.{_one_of(kind, MMA_KINDS, 'kind', where)}"


def _one_of(value: str, known: Collection[str], what: str, where: str) -> str:
    if value not in known:
        raise TableError(f"{where} has the unknown {what} {value!r:.80}; choose from {', '.join(known)}")
    return value


def _parse(text: str, origin: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text.removeprefix("\ufeff"))
    except (ValueError, RecursionError) as error:  # a huge integer is no TOMLDecodeError
        raise TableError(f"{origin} is not valid TOML ({error}); repair it") from error


def _entries(table: dict[str, Any], key: str, origin: str) -> list[dict[str, Any]]:
    entries: list = _get(table, key, list, origin, [])
    if not all(isinstance(entry, dict) for entry in entries):
        raise TableError(f"{origin}: write each {key} as a [[{key}]] table")
    return entries


def _get(table: dict[str, Any], key: str, kind: type, where: str, default: Any = None) -> Any:
    value = table.get(key, default)
    if value is None:
        raise TableError(f"{where} lacks `{key}`; add it")
    if type(value) is not kind:
        raise TableError(f"{where} needs {_TYPES[kind]} as `{key}`, not {value!r:.80}")
    return value


def _spelling(name: object) -> str:
    return re.sub(r"nvidia|geforce|tesla|[\s_-]", "", str(name).lower())
