"""The packed layout of formats/tiles.py, expanded in plain JAX.

In the transposes s is the strip, and an output is 8 R + r within it. The other letters count inputs,
from the slowest: t a tile or a half of one, then Q, q, j, p and e for 32, 16, 8, 2 and 1.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from gemcut.formats import int4, nvfp4
from gemcut.formats.base import dtype_name
from gemcut.formats.tiles import STRIP, TILE, Layout


def dequantize(
    layout: Layout, codes: Array, scales: Array, row_scales: Array | None, order: Array | None
) -> Array:
    """Float32 N x K."""
    per_row = None if row_scales is None else _view(row_scales, jnp.float32).reshape(-1, 1)
    stored = _FORMATS[layout.format](layout, codes, scales, per_row)[: layout.n]
    if order is None:
        return stored[:, : layout.k]
    return stored[:, jnp.argsort(order)[-layout.k :]]  # padding, at -1, sorts first


def _int4(layout: Layout, codes: Array, scales: Array, per_row: Array | None) -> Array:
    def spread(part: Array) -> Array:
        per_group = _matrix(part, "strR->sRrt", 8, 2)
        return _repeat(per_group, layout.group, values) if layout.record_bytes else per_group

    values, scale_bytes = _untile(_nibbles(codes)), STRIP * layout.scale_dtype.itemsize
    records = scales.reshape(len(scales), -1, scale_bytes + STRIP * layout.zeros)
    zeros = spread(records[..., scale_bytes:]) if layout.zeros else int4.MIDPOINT
    scale_type = dtype_name(layout.scale_dtype)
    return (values - zeros) * spread(_view(records[..., :scale_bytes], scale_type))


def _fp8(layout: Layout, codes: Array, scales: Array, per_row: Array | None) -> Array:
    values = _matrix(_view(codes, jnp.float8_e4m3fn), "sqRrpje->sRrqjpe", 2, 8, 4, 2, 2)
    if per_row is not None:
        return values * per_row
    return values * _repeat(jnp.repeat(_view(scales, jnp.float32), STRIP, 0), TILE, values)


def _nvfp4(layout: Layout, codes: Array, scales: Array, per_row: Array | None) -> Array:
    assert per_row is not None
    words = _view(codes, jnp.uint16)
    bits = [words >> place & 1 for place in nvfp4.BIT_PLACES]
    nibbles = jnp.stack([sum(bits[first + i] << i for i in range(4)) for first in (0, 4, 8, 12)], -1)
    magnitudes = jnp.array(nvfp4.MAGNITUDES, jnp.float32)
    values = _untile(jnp.concatenate([magnitudes, -magnitudes])[nibbles])
    blocks = _matrix(_view(scales, jnp.float8_e4m3fn), "strQRq->sRrtQq", 8, 4, 2, 2)
    if layout.divides:  # without the barrier XLA multiplies by a rounded reciprocal
        blocks /= lax.optimization_barrier(jnp.broadcast_to(per_row, blocks.shape))
    else:
        blocks *= per_row
    return values * _repeat(blocks, nvfp4.GROUP, values)


_FORMATS = {"int4": _int4, "fp8": _fp8, "nvfp4": _nvfp4}


def _view(data: Array, dtype: DTypeLike) -> Array:
    """Bytes as another type, along the last axis."""
    size = jnp.dtype(dtype).itemsize
    return lax.bitcast_convert_type(data if size == 1 else data.reshape(*data.shape[:-1], -1, size), dtype)


def _nibbles(pairs: Array) -> Array:
    return jnp.stack([pairs & 15, pairs >> 4], -1)


def _untile(nibbles: Array) -> Array:
    return _matrix(nibbles, "strpqejR->sRrtqjpe", 8, 4, 4, 2, 2, 2)


def _matrix(packed: Array, transpose: str, *sizes: int) -> Array:
    """[strips, ...] as float32 [outputs, ...]. `sizes` are those of the axes after the first two."""
    source, target = transpose.split("->")
    axes = packed.reshape(len(packed), -1, *sizes).transpose([source.index(axis) for axis in target])
    return axes.reshape(len(packed) * STRIP, -1).astype(jnp.float32)


def _repeat(per_group: Array, group: int, like: Array) -> Array:
    return jnp.repeat(per_group, group, 1)[:, : like.shape[1]]
