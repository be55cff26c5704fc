"""The core's kernels, called through `jax.ffi`."""

from dataclasses import replace
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from gemcut import formats, quantizers
from gemcut.backend.jax import plain
from gemcut.backend.jax.weight import Weight, from_packed
from gemcut.backend.routes import describe_gpu
from gemcut.backend.torch import selfcheck
from gemcut.backend.torch.ops.native import weight_struct
from gemcut.core import abi, xla
from gemcut.core.locate import load_core
from gemcut.errors import CoreError
from gemcut.formats.tiles import STRIP, Packed, ceil_div, fp8_row_shapes
from gemcut.routing.devices import CPU, CUBLASLT, CUTLASS, DENSE_GEMM, Device
from gemcut.routing.policy import Policy
from gemcut.routing.rules import Route

PLATFORM = "cuda"
KERNELS = ("decode", "tiled", "wgmma", "w8a8")

_TARGET = "gemcut_matmul"
_LACKS = tuple((library, "the JAX backend has no such route") for library in (CUBLASLT, CUTLASS, DENSE_GEMM))


def first_gpu() -> Any:
    try:
        return jax.local_devices(backend=PLATFORM)[0]
    except RuntimeError:
        return None


@cache
def describe(use_core: bool) -> Device:
    """JAX's first GPU, since a trace does not know where it will run. This loads the core."""
    if (gpu := first_gpu()) is None:
        return CPU if jax.default_backend() == "cpu" else Device(jax.default_backend())
    major, minor = map(int, gpu.compute_capability.split("."))
    found = describe_gpu(gpu.device_kind, (major, minor), gpu.local_hardware_id, use_core)
    if found.no_core is None:
        try:
            register(xla.matmul_handler(load_core().path))
        except CoreError as error:
            found = replace(found, no_core=str(error))
    return replace(found, lacks=_LACKS)


def register(handler: Any) -> None:
    """Call it once the backend has started: before that, a handler that XLA refuses would stop JAX."""
    try:
        platform = "CUDA" if PLATFORM == "cuda" else PLATFORM
        jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(handler), platform=platform)
    except RuntimeError as error:
        raise CoreError(
            f"JAX {jax.__version__} refuses the core's handler ({error}); build a core against this "
            "jaxlib with `python -m gemcut.build --core --out DIR`, and name it in GEMCUT_CORE"
        ) from error


def multiply(chosen: Route, x: Array, weight: Weight, bias: Array | None) -> Array:
    """x is a matrix with at least one row."""
    y = jax.eval_shape(plain.multiply, x, weight, bias)  # on a mesh, its type also says how it is sharded
    x, buffers, nothing = _arrange(x, weight), weight.buffers, np.zeros(0, np.uint8)
    (rows, columns), options = x.shape, dict(chosen.options)
    shapes: Any = {name: torch.empty(buffer.shape, device="meta") for name, buffer in buffers.items()}
    # No programmatic dependent launch: in a traced program, the kernel just before may write these weights.
    call = abi.Matmul(
        weight=weight_struct(Packed(weight.layout, **shapes)),
        m=rows,
        x_stride=columns,
        x_columns=columns,
        type=abi.TYPE_CODES[x.dtype.name],
        bias_type=0 if bias is None else abi.TYPE_CODES[bias.dtype.name],
        invariant=options.get("invariant", False),
    )
    # Scratch: x in FP8 and its scales for w8a8. A split K keeps its sums in the scales' place.
    codes, floats = fp8_row_shapes(rows, columns if chosen.kernel == "w8a8" else 0)
    if chosen.kernel == "tiled":
        call.device = first_gpu().local_hardware_id
        if (split := load_core().complete_tiling(call).split) > 1:
            floats = split * rows, ceil_div(weight.layout.n, STRIP) * STRIP
    results = y, jax.ShapeDtypeStruct(codes, jnp.uint8), jax.ShapeDtypeStruct(floats, jnp.float32)
    return jax.ffi.ffi_call(_TARGET, results)(
        x,
        buffers["codes"],
        buffers["scales"],
        buffers.get("row_scales", nothing),
        nothing if bias is None else bias,
        kernel=chosen.kernel,
        fields=np.frombuffer(bytes(call), np.uint8),
        abi=np.int32(abi.ABI),
        row_scale=options.get("row_scale", False),
    )[0]


def _arrange(x: Array, weight: Weight) -> Array:
    """x with aligned rows, and its columns in the weight's order."""
    if (order := weight.buffers.get("order")) is None:
        return jnp.pad(x, ((0, 0), (0, -x.shape[1] % 8)))
    return jnp.where(order >= 0, x[:, order], 0)


@cache
def check_kernel(chosen: Route, format: str, dtype: str) -> None:
    """Compares a kernel with the reference, before its first use on a GPU that it has never run on."""
    sample = quantizers.quantize(selfcheck.sample(), format)
    weight, run = (
        from_packed(formats.pack(sample), Policy()),
        jax.jit(partial(multiply, chosen)),
    )

    def on_gpu(x: torch.Tensor) -> torch.Tensor:
        with jax.ensure_compile_time_eval():
            return torch.from_numpy(np.array(run(jnp.asarray(x.numpy(), dtype), weight, None), np.float64))

    selfcheck.compare(chosen.kernel, format, on_gpu, sample.dequantize(), torch.float32, describe(True).name)
