"""The product in plain JAX, which runs anywhere."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from gemcut.backend.jax.weight import Weight


def multiply(x: Array, weight: Weight, bias: Array | None, sums: DTypeLike | None = jnp.float32) -> Array:
    dtype = jnp.float32 if x.dtype == jnp.float16 and not weight.layout.fits_float16 else x.dtype
    # Without HIGHEST a GPU would round float32 operands to TF32.
    precision = lax.Precision.HIGHEST if dtype == jnp.float32 else None
    operands = x.astype(dtype), weight.dequantize().astype(dtype).T
    y = jnp.matmul(*operands, precision=precision, preferred_element_type=sums)
    return (y if bias is None else y + bias.astype(jnp.float32)[(None,) * (y.ndim - 1)]).astype(x.dtype)
