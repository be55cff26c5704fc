"""x W^T + bias: its route, and its rules for `vmap` and `grad`."""

from dataclasses import replace
from functools import partial
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.typing import ArrayLike, DTypeLike

from gemcut.backend.jax import native, plain
from gemcut.backend.jax.weight import FLOATS, Weight, check_buffers
from gemcut.backend.routes import announce, problem_for
from gemcut.errors import ArgumentError
from gemcut.routing import methods
from gemcut.routing.devices import Device
from gemcut.routing.rules import REFUSED, Route, route


class Explanation(NamedTuple):
    kernel: str
    reason: str
    slow: bool


def matmul(x: ArrayLike, weight: Weight, bias: ArrayLike | None = None) -> Array:
    """`x @ weight.T + bias` for x of shape (..., K), in x's type. Gradients reach x and the bias."""
    _check_weight(weight)
    n, k = weight.shape
    x = _floats("x", x)
    if x.shape[-1:] != (k,):
        raise ArgumentError(f"{weight} takes x of shape (..., {k}), not {x.shape}")
    bias = None if bias is None else _floats("the bias", bias)
    if bias is not None and bias.shape != (n,):
        raise ArgumentError(f"{weight} takes a bias of shape ({n},), not {bias.shape}")
    return _compiled(x, weight, bias)


def explain(weight: Weight, rows: int = 1, dtype: DTypeLike = jnp.bfloat16) -> Explanation:
    """The kernel that `matmul` takes on this machine for so many rows of that type, and why."""
    _check_weight(weight)
    if not isinstance(rows, int) or rows < 1:
        raise ArgumentError(f"`rows` must be a positive integer, not {rows!r}")
    chosen, _ = _route(weight, rows, _float_name("dtype", dtype))
    return Explanation(chosen.kernel, chosen.reason, chosen.slow)


def _route(weight: Weight, rows: int, dtype: str) -> tuple[Route, Device]:
    """The router's choice of kernel. Where it would dequantise first, plain JAX does that here."""
    layout, device = weight.layout, native.describe(weight.policy.impl != "eager")
    chosen = route(problem_for(layout, rows, dtype), device, weight.policy)
    if chosen.kernel not in (*native.KERNELS, REFUSED):
        cause = dict(chosen.passed_over).get(methods.TILED.name, "JAX has no GPU")
        reason = f"expands the weights in plain JAX on every call, because {cause}"
        chosen = replace(chosen, kernel="eager", reason=reason)
    return chosen, device


@custom_vmap
def _routed(x: Array, weight: Weight, bias: Array | None) -> Array:
    (n, k), rows = weight.shape, prod(x.shape[:-1])
    if rows == 0:
        return jnp.zeros((*x.shape[:-1], n), x.dtype)
    chosen, device = _route(weight, rows, x.dtype.name)
    announce(chosen, device, weight.policy)
    if chosen.kernel not in native.KERNELS:
        return plain.multiply(x, weight, bias)

    if not device.tested:
        native.check_kernel(chosen, weight.format, x.dtype.name)
    branches: Any = {native.PLATFORM: partial(native.multiply, chosen)}
    if weight.policy.impl != "c":
        branches["default"] = plain.multiply
    return lax.platform_dependent(x.reshape(rows, k), weight, bias, **branches).reshape(*x.shape[:-1], n)


@_routed.def_vmap
def _batched(size: int, batched: list, *arguments: Any) -> tuple[Array, bool]:
    """A batch of x is just more rows, for one launch. A batch of weights or biases takes one each."""
    if not any(jax.tree.leaves(batched[1:])):
        return _routed(*arguments), batched[0]

    def one(index: Array) -> Array:
        def pick(leaf: Array, has_batch: bool) -> Array:
            return leaf[index] if has_batch else leaf

        return _routed(*jax.tree.map(pick, arguments, tuple(batched)))

    return lax.map(one, jnp.arange(size)), True


@jax.custom_jvp
def _differentiable(x: Array, weight: Weight, bias: Array | None) -> Array:
    return _routed(x, weight, bias)


@_differentiable.defjvp
def _tangent(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # The checkpoint makes the backward pass expand the weight when it needs it. Otherwise the forward
    # pass would, and every layer's copy would be alive at once.
    # Float32 sums would make the backward pass a float32 GEMM.
    linear = jax.checkpoint(partial(plain.multiply, sums=None))
    return _differentiable(*primals), linear(tangents[0], primals[1], tangents[2])


_compiled = jax.jit(_differentiable)


def _check_weight(weight: Any) -> None:
    if not isinstance(weight, Weight):
        raise ArgumentError(
            f"the weight must come from Weight.from_float or from_torch, not be {type(weight)}"
        )
    check_buffers(weight)


def _floats(name: str, array: Any) -> Array:
    if not isinstance(array, (Array, np.ndarray)):  # with a union, a tracer would not count as an Array
        raise ArgumentError(f"{name} must be a JAX or NumPy array, not {type(array).__name__}")
    array = jnp.asarray(array)
    _float_name(name, array.dtype)
    return array


def _float_name(name: str, dtype: Any) -> str:
    if found := [each for each in FLOATS if jnp.dtype(each) == dtype]:
        return found[0]
    raise ArgumentError(f"{name} must be bfloat16, float16 or float32, not {dtype}")
