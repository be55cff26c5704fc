"""The packed layout of formats/tiles.py, expanded in plain JAX.

The transposes name the axes as that file does. Among scales, Q counts pairs of groups, and q groups.
"""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from gemcut.formats import Int4Weight, Int8Weight, e2m1, mxfp4, nf4, nvfp4
from gemcut.formats.base import dtype_name
from gemcut.formats.integer import IntegerWeight
from gemcut.formats.tiles import NIBBLE_ORDER, STRIP, TILE, Layout, axis_sizes


def dequantize(
    layout: Layout, codes: Array, scales: Array, row_scales: Array | None, order: Array | None
) -> Array:
    """Float32 N x K."""
    per_row = None if row_scales is None else _view(row_scales, jnp.float32).reshape(-1, 1)
    stored = _FORMATS[layout.format](layout, codes, scales, per_row)[: layout.n]
    if order is None:
        return stored[:, : layout.k]
    return stored[:, jnp.argsort(order)[-layout.k :]]  # padding, at -1, sorts first


def _integer(
    kind: type[IntegerWeight], layout: Layout, codes: Array, scales: Array, per_row: Array | None
) -> Array:
    def spread(part: Array) -> Array:
        per_group = _matrix(part, "strR->sRrt", 8, 2)
        return _repeat(per_group, layout.group, values) if layout.record_bytes else per_group

    values = _untile(_nibbles(codes) if kind.code_bits == 4 else codes, kind.fragment_order)
    scale_bytes = STRIP * layout.scale_dtype.itemsize
    records = scales.reshape(len(scales), -1, scale_bytes + STRIP * layout.zeros)
    zeros = spread(records[..., scale_bytes:]) if layout.zeros else kind.midpoint
    scale_type = dtype_name(layout.scale_dtype)
    return (values - zeros) * spread(_view(records[..., :scale_bytes], scale_type))


def _fp8(layout: Layout, codes: Array, scales: Array, per_row: Array | None) -> Array:
    values = _matrix(_view(codes, jnp.float8_e4m3fn), "sqRrpje->sRrqjpe", 2, 8, 4, 2, 2)
    if per_row is not None:
        return values * per_row
    return values * _repeat(jnp.repeat(_view(scales, jnp.float32), STRIP, 0), TILE, values)


def _nvfp4(layout: Layout, codes: Array, scales: Array, per_row: Array | None) -> Array:
    assert per_row is not None
    values = _e2m1(codes)
    blocks = _matrix(_view(scales, jnp.float8_e4m3fn), "strQRq->sRrtQq", 8, 4, 2, 2)
    if layout.divides:  # without the barrier XLA multiplies by a rounded reciprocal
        blocks /= lax.optimization_barrier(jnp.broadcast_to(per_row, blocks.shape))
    else:
        blocks *= per_row
    return values * _repeat(blocks, nvfp4.GROUP, values)


def _mxfp4(layout: Layout, codes: Array, scales: Array, per_row: Array | None) -> Array:
    assert per_row is not None
    values = _e2m1(codes)
    relative = _matrix(scales, "strQRq->sRrtQq", 8, 2, 2, 2).astype(jnp.int32) - mxfp4.TOP_BYTE
    exponents = relative + (lax.bitcast_convert_type(per_row, jnp.int32) >> 23)
    blocks = lax.bitcast_convert_type(jnp.maximum(exponents << 23, 1 << 22), jnp.float32)
    return values * _repeat(blocks, mxfp4.GROUP, values)


def _nf4(layout: Layout, codes: Array, scales: Array, per_row: Array | None) -> Array:
    values = _untile(jnp.array(nf4.VALUES, jnp.float32)[_nibbles(codes)], nf4.FRAGMENT_ORDER)
    return values * _repeat(_matrix(_view(scales, jnp.float32), "strR->sRrt", 8, 2), nf4.GROUP, values)


_FORMATS: dict[str, Callable[[Layout, Array, Array, Array | None], Array]] = {
    "int4": partial(_integer, Int4Weight),
    "fp8": _fp8,
    "nvfp4": _nvfp4,
    "mxfp4": _mxfp4,
    "nf4": _nf4,
    "int8": partial(_integer, Int8Weight),
}


def _e2m1(codes: Array) -> Array:
    words = _view(codes, jnp.uint16)
    bits = [words >> place & 1 for place in e2m1.BIT_PLACES]
    nibbles = jnp.stack([sum(bits[first + i] << i for i in range(4)) for first in (0, 4, 8, 12)], -1)
    magnitudes = jnp.array(e2m1.MAGNITUDES, jnp.float32)
    return _untile(jnp.concatenate([magnitudes, -magnitudes])[nibbles])


def _view(data: Array, dtype: DTypeLike) -> Array:
    """Bytes as another type, along the last axis."""
    size = jnp.dtype(dtype).itemsize
    return lax.bitcast_convert_type(data if size == 1 else data.reshape(*data.shape[:-1], -1, size), dtype)


def _nibbles(pairs: Array) -> Array:
    return jnp.stack([pairs & 15, pairs >> 4], -1)


def _untile(codes: Array, order: str = NIBBLE_ORDER) -> Array:
    return _matrix(codes, f"{order}->sRrtqjpe", *axis_sizes(order[2:]))


def _matrix(packed: Array, transpose: str, *sizes: int) -> Array:
    """[strips, ...] as float32 [outputs, ...]. `sizes` are those of the axes after the first two."""
    source, target = transpose.split("->")
    axes = packed.reshape(len(packed), -1, *sizes).transpose([source.index(axis) for axis in target])
    return axes.reshape(len(packed) * STRIP, -1).astype(jnp.float32)


def _repeat(per_group: Array, group: int, like: Array) -> Array:
    return jnp.repeat(per_group, group, 1)[:, : like.shape[1]]
