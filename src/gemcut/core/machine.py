"""What a core has to fit: the GPUs, their driver and the CUDA major version. Imports no framework."""

import ctypes
from dataclasses import dataclass

from gemcut.core import nvidia
from gemcut.core.abi import driver_version
from gemcut.core.targets import Version

OLDEST_DRIVERS = {12: 525, 13: 580}

_CAPABILITY_ATTRIBUTES = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR


@dataclass(frozen=True)
class Machine:
    major: int | None  # the CUDA major version that a core must have; None if any will do
    gpus: tuple[Version, ...]
    driver: Version | None  # the newest CUDA that it supports


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: Version


def this_machine() -> Machine:
    capabilities = {gpu.capability for gpu in visible_gpus()}
    major, driver = nvidia.wanted_major(), driver_version()
    if not nvidia.torch_cuda_version() and not nvidia.SHIPPED.is_dir() and major == max(nvidia.MAJORS):
        major = None  # neither torch, a shipped core nor the driver rules out any nvcc
    return Machine(major, tuple(sorted(capabilities)), driver)


def visible_gpus() -> list[Gpu]:
    """Asks the driver, and not torch, since JAX may have a GPU where torch has none. Creates no context."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count = ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    gpus = []
    for index in range(count.value):
        device, name = ctypes.c_int(), ctypes.create_string_buffer(256)
        major, minor = ctypes.c_int(), ctypes.c_int()
        driver.cuDeviceGet(ctypes.byref(device), index)
        driver.cuDeviceGetName(name, len(name), device)
        for value, attribute in zip((major, minor), _CAPABILITY_ATTRIBUTES, strict=True):
            driver.cuDeviceGetAttribute(ctypes.byref(value), attribute, device)
        gpus.append(Gpu(name.value.decode(errors="replace"), (major.value, minor.value)))
    return gpus
