"""Typed access to the process's runtime settings. Set them before starting concurrent work.

PyTorch holds the state: there is no second copy, and importing this changes nothing. Every setter
reads its value back, and raises `ControlError` if the request did not take.
"""

from gemcut.controls.devices import (
    Memory,
    device_count,
    empty_cache,
    get_device,
    get_memory_fraction,
    memory,
    set_device,
    set_memory_fraction,
    synchronize,
)
from gemcut.controls.pytorch import version
from gemcut.controls.settings import (
    Float32Precision,
    SDPBackend,
    Settings,
    get_conv_precision,
    get_cudnn_benchmark,
    get_cudnn_enabled,
    get_deterministic,
    get_matmul_precision,
    get_sdp_enabled,
    get_setting,
    override,
    set_conv_precision,
    set_cudnn_benchmark,
    set_cudnn_enabled,
    set_deterministic,
    set_matmul_precision,
    set_sdp_enabled,
    set_setting,
    snapshot,
)
from gemcut.errors import ControlError

__all__ = [
    "ControlError",
    "Float32Precision",
    "Memory",
    "SDPBackend",
    "Settings",
    "device_count",
    "empty_cache",
    "get_conv_precision",
    "get_cudnn_benchmark",
    "get_cudnn_enabled",
    "get_deterministic",
    "get_device",
    "get_matmul_precision",
    "get_memory_fraction",
    "get_sdp_enabled",
    "get_setting",
    "memory",
    "override",
    "set_conv_precision",
    "set_cudnn_benchmark",
    "set_cudnn_enabled",
    "set_deterministic",
    "set_device",
    "set_matmul_precision",
    "set_memory_fraction",
    "set_sdp_enabled",
    "set_setting",
    "snapshot",
    "synchronize",
    "version",
]
