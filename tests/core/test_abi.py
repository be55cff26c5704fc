"""core/abi.py and core/vendor.py mirror the C headers. g++ checks what introspection finds."""

import ctypes
import enum
import re
import subprocess

import pytest

from gemcut.availability.shipped import KERNELS
from gemcut.core import abi, calibration, elementwise, experts, latent, plain, recurrent, vendor

HEADER, VENDOR_HEADER = KERNELS / "gemcut.h", KERNELS / "vendor/vendor.h"
VENDOR_FUNCTIONS = {name: (abi.Queue, *arguments) for name, arguments in vendor.ARGUMENTS.items()}
CALLED_BY_HAND = {"abi", "status_text"}  # `Core` calls these with ctypes' defaults

# A mirror's void* stands for any pointer, and const makes no difference to the layout.
PRELUDE = """
#include <cstddef>
#include <type_traits>
template <class M, class R> constexpr bool fits = std::is_same_v<M, std::remove_cv_t<R>>;
template <class M, class R> constexpr bool fits<M*, R*> = std::is_void_v<M> || fits<M, R>;
template <class M, class R, size_t n> constexpr bool fits<M[n], R[n]> = fits<M, R>;
template <class... M> struct Call {
  template <class... R> static constexpr bool suits(int (&)(R...)) {
    if constexpr (sizeof...(M) == sizeof...(R)) return (fits<M, R> && ...);
    return false;
  }
};
"""
SCALARS = {
    **{"b": "signed char", "h": "short", "i": "int", "l": "long", "q": "long long"},
    **{"B": "unsigned char", "H": "unsigned short", "I": "unsigned", "L": "unsigned long"},
    **{"?": "bool", "f": "float", "d": "double", "P": "void*", "z": "char*"},
}


def cpp(kind):
    if issubclass(kind, ctypes.Structure):
        return "gemcut" + re.sub("[A-Z]", lambda capital: f"_{capital[0].lower()}", kind.__name__)
    if issubclass(kind, ctypes.Array):
        return f"{cpp(kind._type_)}[{kind._length_}]"
    return SCALARS[kind._type_] if isinstance(kind._type_, str) else f"{cpp(kind._type_)}*"


def classes(module, base):
    found = (value for value in vars(module).values() if isinstance(value, type) and issubclass(value, base))
    return [value for value in found if value.__module__ == module.__name__]


def enumerations(module):
    """Each member of a `*_CODES` dict or an enum, as the names that it may have in C, and its value."""
    tables = {name[:-6]: table for name, table in vars(module).items() if name.endswith("_CODES")}
    tables |= {kind.__name__: kind.__members__ for kind in classes(module, enum.IntEnum)}
    return [
        ((f"{prefix}_{key}".upper(), key.upper()), int(value))
        for prefix, table in tables.items()
        for key, value in table.items()
    ]


def faults(header, module, functions):
    """What stands in `header` or in `module` and differs in the other."""
    text = re.sub(r"//.*", "", header.read_text())
    structs = dict(re.findall(r"struct (\w+) \{(.*?)\};", text, re.DOTALL))
    mirrors = {cpp(struct): struct for struct in classes(module, ctypes.Structure)}
    declared = set(re.findall(r"GEMCUT_API [^;(#]*?\bgemcut_(\w+)\(", text)) - CALLED_BY_HAND
    found = [*(structs.keys() ^ mirrors.keys()), *(declared ^ functions.keys())]
    claims = [
        f"Call<{', '.join(map(cpp, functions[name]))}>::suits(gemcut_{name})"
        for name in declared - set(found)
    ]

    for name in structs.keys() & mirrors.keys():
        struct, fields = mirrors[name], re.findall(r"(\w+)(?:\[\w+\])*\s*[;,]", structs[name])
        found += [f"{name}.{field}" for field in set(fields) ^ dict(struct._fields_).keys()]
        claims.append(f"sizeof({name}) == {ctypes.sizeof(struct)}")
        for field, kind in struct._fields_:
            claims.append(f"offsetof({name}, {field}) == {getattr(struct, field).offset}")
            claims.append(f"fits<{cpp(kind)}, decltype({name}::{field})>")

    constants = set(re.findall(r"#define GEMCUT_(\w+)", text)) - {"API"}
    for members in re.findall(r"enum[^{;]*\{(.*?)\}", text, re.DOTALL):
        # A negative member is a status, which Python only hands back to gemcut_status_text.
        constants.update(re.findall(r"GEMCUT_(\w+)\b(?!\s*=\s*-)", members))
    plain = [((name,), value) for name, value in vars(module).items() if name in constants]
    mirrored = set()
    for names, value in plain + enumerations(module):
        name = next((name for name in names if name in constants), names[0])
        mirrored.add(name)
        claims.append(f"GEMCUT_{name} == {value}")
    found += constants - mirrored

    program = f'{PRELUDE}#include "{header}"\n' + "".join(
        f'static_assert({claim}, "{claim}");\n' for claim in claims
    )
    command = ["g++", "-std=c++17", "-fsyntax-only", "-x", "c++", "-"]
    result = subprocess.run(command, input=program, capture_output=True, text=True)
    return found + (re.findall("error: (.*)", result.stderr) or [result.stderr] if result.returncode else [])


def test_the_core_is_mirrored():
    assert faults(HEADER, abi, abi._ARGUMENTS) == []


def test_the_experts_part_is_mirrored():
    assert faults(KERNELS / "experts/experts.h", experts, experts.ARGUMENTS) == []


@pytest.mark.parametrize(
    "module", [calibration, elementwise, latent, plain, recurrent], ids=lambda module: module.__name__
)
def test_the_other_parts_are_mirrored(module):
    name = module.__name__.rpartition(".")[2]
    assert faults(next(KERNELS.rglob(f"{name}.h")), module, module.ARGUMENTS) == []


def test_the_vendor_part_is_mirrored():
    assert faults(VENDOR_HEADER, vendor, VENDOR_FUNCTIONS) == []


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("int32_t zeros_offset;", "float zeros_offset;", "zeros_offset"),
        ("int32_t zeros_offset;", "int32_t zeros_offset, extra;", "gemcut_weight.extra"),
        ("int32_t format;\n  int32_t n;", "int32_t n;\n  int32_t format;", "offsetof(gemcut_weight, n)"),
        ("int64_t row_stride", "int row_stride", "gemcut_gather"),
        ("int* architecture)", "int* architecture, int more)", "gemcut_code_architecture"),
        ("GEMCUT_INT4, GEMCUT_FP8", "GEMCUT_FP8, GEMCUT_INT4", "GEMCUT_INT4"),
        ("GEMCUT_FLOAT32", "GEMCUT_FLOAT32, GEMCUT_FLOAT64", "FLOAT64"),
        ("#define GEMCUT_ABI ", "#define GEMCUT_ABI 1", "GEMCUT_ABI"),
        ("struct gemcut_queue", "struct gemcut_new {};\nstruct gemcut_queue", "gemcut_new"),
        ("int gemcut_abi();", "int gemcut_abi();\nGEMCUT_API int gemcut_new();", "new"),
    ],
)
def test_a_change_to_the_header_alone_is_noticed(tmp_path, old, new, named):
    changed = tmp_path / "gemcut.h"
    changed.write_text(HEADER.read_text().replace(old, new, 1))
    assert any(named in fault for fault in faults(changed, abi, abi._ARGUMENTS))
