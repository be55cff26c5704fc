"""Which kernels a GPU can run, read from the CUDA sources and DEVICES.toml. Pure: it needs no GPU.

table.py     DEVICES.toml and MODEL.toml
scanner.py   the kernels of a CUDA source, and the guards around them
status.py    one kernel on one device, and whether a build agrees with that device
coverage.py  which NVFP4 products have no FP4 kernel
shipped.py   all of that for gemcut's own sources
"""

from gemcut.availability.coverage import Family, Node, Pattern, Rule, without_fp4_kernel
from gemcut.availability.scanner import guard_of, kernels_in, names_word
from gemcut.availability.shipped import check_targets, device_table, kernel_class, kernel_sources
from gemcut.availability.status import (
    Absence,
    Availability,
    BuildContradictsDevice,
    CompiledOut,
    ExpectedAbsent,
    KernelClass,
    NotCompiled,
    NotNative,
    Sources,
    availability,
    check_build,
    kernel_status,
)
from gemcut.availability.table import (
    Device,
    DeviceTable,
    Guard,
    Kernel,
    TableError,
    UnknownDevice,
    parse_devices,
    parse_model,
)

__all__ = [
    "Absence",
    "Availability",
    "BuildContradictsDevice",
    "CompiledOut",
    "Device",
    "DeviceTable",
    "ExpectedAbsent",
    "Family",
    "Guard",
    "Kernel",
    "KernelClass",
    "Node",
    "NotCompiled",
    "NotNative",
    "Pattern",
    "Rule",
    "Sources",
    "TableError",
    "UnknownDevice",
    "availability",
    "check_build",
    "check_targets",
    "device_table",
    "guard_of",
    "kernel_class",
    "kernel_sources",
    "kernel_status",
    "kernels_in",
    "names_word",
    "parse_devices",
    "parse_model",
    "without_fp4_kernel",
]
