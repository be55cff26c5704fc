"""Describes torch devices to the router, and maps its methods to the functions that launch them."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from gemcut.backend.routes import describe_gpu
from gemcut.backend.torch import binding
from gemcut.backend.torch.ops import vendor
from gemcut.backend.torch.ops.native import NativeWeight
from gemcut.core import cublaslt
from gemcut.errors import CoreError
from gemcut.routing.devices import CPU, CUBLASLT, CUBLASLT_BLOCK_SCALES, Device
from gemcut.routing.policy import Policy

# By `Method.call`. The arguments are a `NativeWeight`, x and a bias; for dense layers x, a weight and a bias.
CALLS: dict[str, Callable[..., Tensor]] = {
    "decode": NativeWeight.decode,
    "tiled": NativeWeight.tiled,
    "wgmma": NativeWeight.wgmma,
    "w8a8": NativeWeight.w8a8,
    "w4a8": NativeWeight.w4a8,
    "dequantize_and_multiply": NativeWeight.dequantize_and_multiply,
    "cublaslt": vendor.cublaslt,
    "cublaslt_fp8": vendor.cublaslt_fp8,
    "cutlass_sm80": vendor.cutlass_sm80,
    "cutlass_sm90": vendor.cutlass_sm90,
    "cutlass_nvfp4_sm100": vendor.cutlass_nvfp4_sm100,
    "cutlass_nvfp4_sm120": vendor.cutlass_nvfp4_sm120,
}


@cache
def describe(place: torch.device, use_core: bool = True) -> Device:
    if place.type == "cpu":
        return CPU
    if place.type != "cuda" or torch.version.hip:
        return Device(place.type)
    gpu = torch.cuda.get_device_properties(place)
    found = describe_gpu(gpu.name, (gpu.major, gpu.minor), place.index, use_core)
    lacks = _cublaslt_lacks() if use_core else {}
    return replace(found, memory=(gpu.total_memory,), lacks=(*lacks.items(), *found.lacks))


def _cublaslt_lacks() -> dict[str, str]:
    try:
        version = cublaslt.version()
    except CoreError as error:
        return {CUBLASLT: str(error)}
    if version < cublaslt.VECTOR_SCALES_VERSION:
        found = f"{version // 10000}.{version // 100 % 100}"
        return {CUBLASLT_BLOCK_SCALES: f"FP8 block scales need cuBLAS 12.9 or later, and this is {found}"}
    return {}


def default_device() -> Device:
    """Where `load` would put a model. A core that is yet to be built is taken to be like a release's."""
    if not torch.cuda.is_available():
        return CPU
    place, state = torch.device("cuda", torch.cuda.current_device()), binding.diagnostics()
    if state["usable"] and not state["already_compiled"]:
        return replace(describe(place, False), no_core=None)
    return describe(place)


def device_for(place: torch.device, policy: Policy) -> Device:
    """`impl="eager"` must neither load the core nor build it."""
    return describe(place, False) if policy.impl == "eager" else describe(place)


@cache
def function(call: str, options: tuple[tuple[str, bool], ...] = ()) -> Callable[..., Tensor]:
    return partial(CALLS[call], **dict(options)) if options else CALLS[call]
