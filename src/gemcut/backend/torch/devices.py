"""A torch device, as the rules see it."""

from dataclasses import replace
from functools import cache

import torch

from gemcut.core import cublaslt, vendor
from gemcut.core.abi import Core
from gemcut.core.locate import load_core
from gemcut.core.manifest import Manifest
from gemcut.errors import CoreError
from gemcut.routing.devices import CPU, CUBLASLT, CUBLASLT_BLOCK_SCALES, CUTLASS, Device, present_gpu
from gemcut.routing.methods import METHODS


@cache
def describe(device: torch.device, use_core: bool = True) -> Device:
    """For a GPU this loads the core, and builds it if need be, unless `use_core` is false."""
    if device.type == "cpu":
        return CPU
    if device.type != "cuda" or torch.version.hip:
        return Device(device.type)
    gpu = torch.cuda.get_device_properties(device)
    name, capability, lacks = gpu.name, (gpu.major, gpu.minor), _cublaslt_lacks()
    try:
        if not use_core:
            raise CoreError("the core is not in use")
        core = load_core()
        found = present_gpu(name, capability, core.architecture(device.index), _archs(core))
        lacks |= _cutlass_lacks(core)
    except CoreError as error:
        found = present_gpu(name, capability, str(error))
    return replace(found, lacks=tuple(lacks.items()), memory=(gpu.total_memory,))


def _archs(core: Core) -> tuple[str, ...]:
    try:
        return Manifest.read(core.path.parent).targets.archs
    except CoreError:  # a custom core need not have a manifest
        return ()


def _cublaslt_lacks() -> dict[str, str]:
    try:
        version = cublaslt.version()
    except CoreError as error:
        return {CUBLASLT: str(error)}
    if version < cublaslt.VECTOR_SCALES_VERSION:
        found = f"{version // 10000}.{version // 100 % 100}"
        return {CUBLASLT_BLOCK_SCALES: f"FP8 block scales need cuBLAS 12.9 or later, and this is {found}"}
    return {}


def _cutlass_lacks(core: Core) -> dict[str, str]:
    modules = (method.needs.kernels[0].module for method in METHODS if CUTLASS in method.needs.caps)
    if any(vendor.compiled(core, module) for module in modules):
        return {}
    return {CUTLASS: "the core was built without CUTLASS; install nvidia-cutlass and rebuild it"}
