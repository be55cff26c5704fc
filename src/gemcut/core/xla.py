"""The core's handler for XLA, which is kernels/jax/ffi.cu."""

import ctypes
from contextlib import suppress
from pathlib import Path

from gemcut.core.manifest import Manifest
from gemcut.errors import CoreError


def matmul_handler(core: Path) -> "ctypes._NamedFuncPointer":
    with suppress(AttributeError):
        return ctypes.CDLL(str(core)).gemcut_xla_matmul
    manifest = Manifest.beside(core)
    reason = manifest.left_out.get("jax") if manifest else None
    raise CoreError(f"{core} has no handler for JAX: {reason or 'build it again with jaxlib installed'}")
