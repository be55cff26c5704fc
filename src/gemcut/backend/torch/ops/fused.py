"""The kernels of a fused decoding step: joined layers, what lies between them, and attention."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gemcut.backend.torch.linear import Linear
from gemcut.backend.torch.matmul import Matmul
from gemcut.backend.torch.ops.native import OVERLAP, TYPE_CODES, address, current_stream
from gemcut.core import abi
from gemcut.core.locate import load_core
from gemcut.formats.tiles import STRIP, Layout, Packed, ceil_div

HEAD_SIZES = (64, 128)
WIDTH_MULTIPLE = 4 * STRIP  # of the residual stream
MOST_SHARES = 32  # blocks that may split one head's cached tokens
BUSY_BLOCKS = 512  # enough for any GPU, so a large batch needs few shares
MOST_ROWS = 65535  # the attention kernel's grid is no deeper

_BY_STRIP = ("codes", "scales", "row_scales")


def can_join(layers: Sequence[Linear]) -> bool:
    """Whether one kernel call can do the work of these layers, which take the same input."""

    def traits(packed: Packed) -> tuple:
        layout = replace(packed.layout, n=0, block=(0, 0), fits_float16=True)
        return layout, {name: tensor.shape[1:] for name, tensor in packed.tensors().items()}

    first, *rest = (layer.packed for layer in layers)
    return all(layer.out_features % STRIP == 0 for layer in layers) and all(
        traits(other) == traits(first)
        and (first.order is None or other.order is None or torch.equal(first.order, other.order))
        for other in rest
    )


def join(layers: Sequence[Linear]) -> Packed:
    """The layers' weights as one, for the kernels alone. The layers are left holding views of it."""
    parts = [layer.packed for layer in layers]
    names = [name for name in _BY_STRIP if getattr(parts[0], name) is not None]
    buffers: dict = {name: _spanning([getattr(part, name) for part in parts]) for name in names}
    if any(buffer is None for buffer in buffers.values()):
        with torch.inference_mode(False):
            buffers = {name: torch.cat([getattr(part, name) for part in parts]) for name in names}
            pieces = {name: buffers[name].split([len(part.codes) for part in parts]) for name in names}
        for index, (layer, part) in enumerate(zip(layers, parts, strict=True)):
            views: dict = {name: pieces[name][index] for name in names}
            layer.set_packed(replace(part, **views))
    return replace(parts[0], layout=_joined_layout([part.layout for part in parts]), **buffers)


def _joined_layout(parts: list[Layout]) -> Layout:
    # Each part's blocks of scales count from its own first output.
    block_rows = math.gcd(*(part.block[0] for part in parts), *(part.n for part in parts[:-1]))
    return replace(
        parts[0],
        n=sum(part.n for part in parts),
        block=(block_rows, parts[0].block[1]),
        fits_float16=all(part.fits_float16 for part in parts),
    )


def _spanning(parts: list[Tensor]) -> Tensor | None:
    """One view of them all, if they follow each other in one allocation."""
    first, end = parts[0], parts[0].data_ptr()
    for part in parts:
        if part.data_ptr() != end or part.untyped_storage().data_ptr() != first.untyped_storage().data_ptr():
            return None
        end += part.nbytes
    return first.as_strided((sum(map(len, parts)), first.shape[1]), (first.shape[1], 1))


@dataclass(frozen=True)
class Norm:
    """An RMS norm, in the form that the matmuls on either side of it can compute between them."""

    gain: Tensor  # float32 [width], already divided by `factor`
    factor: float
    epsilon: float


class Projection:
    """One or more layers that take the same input, as a single matmul."""

    def __init__(self, layers: Sequence[Linear]) -> None:
        self._layers = layers
        self._matmul = Matmul(join(layers), layers[0].policy)
        self._outputs = self._matmul.packed.layout.n
        self._bias: Tensor | None = None
        if any(layer.bias is not None for layer in layers):
            self._bias = torch.zeros(self._outputs, dtype=torch.float32, device=layers[0].codes.device)

    def refresh(self) -> None:
        """Copies the layers' biases again, in case they have been trained."""
        if self._bias is not None:
            places = self._bias.split([layer.out_features for layer in self._layers])
            for place, layer in zip(places, self._layers, strict=True):
                if layer.bias is not None:
                    place.copy_(layer.bias)

    def __call__(self, x: Tensor) -> Tensor:
        """By the route that each of the layers would take."""
        return self._matmul(x, self._bias)

    def decode(self, x: Tensor, fusion: abi.Fusion) -> Tensor:
        y = x.new_empty(len(x), self._outputs >> fusion.gated)
        self._matmul.native.decode_into(y, x, self._bias, fusion)
        return y


class FusedStream:
    """A transformer's residual stream, whose norms and gates are done inside the decode kernel."""

    def __init__(self, residual: Tensor) -> None:
        self.residual = residual
        self._squares = residual.new_empty(len(residual), residual.shape[1] // STRIP, dtype=torch.float32)

    def multiply(self, projection: Projection, x: Tensor) -> Tensor:
        return projection.decode(x, abi.Fusion())

    def add(self, projection: Projection, x: Tensor, norm: Norm) -> None:
        """residual += W x, and the first half of the norm that follows."""
        fusion = abi.Fusion(
            residual=address(self.residual), gain=address(norm.gain), y_squares=address(self._squares)
        )
        self._gained, self._norm = projection.decode(x, fusion), norm

    def feed(self, projection: Projection, gated: bool = False) -> Tensor:
        """W norm(residual). If `gated`, then silu of its first half times its second half."""
        fusion = abi.Fusion(
            x_squares=address(self._squares),
            x_width=self.residual.shape[1],
            x_factor=self._norm.factor,
            epsilon=self._norm.epsilon,
            gated=gated,
        )
        return projection.decode(self._gained, fusion)


class ChainedStream:
    """The same for any number of rows: the matmuls take their usual routes, with small kernels between."""

    def __init__(self, residual: Tensor) -> None:
        self.residual, self._normalized = residual, torch.empty_like(residual)

    def multiply(self, projection: Projection, x: Tensor) -> Tensor:
        return projection(x)

    def add(self, projection: Projection, x: Tensor, norm: Norm) -> None:
        y = projection(x)
        sources = address(y), address(self.residual), address(norm.gain), norm.factor, norm.epsilon
        _launch("add_and_normalize", y, *sources, address(self._normalized), TYPE_CODES[y.dtype], *y.shape)

    def feed(self, projection: Projection, gated: bool = False) -> Tensor:
        y = projection(self._normalized)
        if not gated:
            return y
        out = y.new_empty(len(y), y.shape[1] // 2)
        _launch("gate", y, address(y), address(out), TYPE_CODES[y.dtype], *out.shape)
        return out


@dataclass(frozen=True)
class Attention:
    """What one layer's attention computes."""

    scale: float
    window: int | None = None
    rotary: bool = True
    query_gain: Tensor | None = None  # of an RMS norm over each head
    key_gain: Tensor | None = None
    epsilon: float = 0.0


class Attender:
    """Attention for one new token a row, over caches of shape [rows, key heads, capacity, head size]."""

    def __init__(self, heads: int, cache: Tensor, length: Tensor, starts: Tensor) -> None:
        rows, _, capacity, size = cache.shape
        self._heads, self._length, self._starts = heads, length, starts
        self.cos, self.sin = cache.new_zeros(2, capacity, size)  # by position; the caller fills them
        self._shares = min(MOST_SHARES, ceil_div(BUSY_BLOCKS, rows))
        self._parts = cache.new_empty(rows, heads, self._shares, size + abi.PART_TAIL, dtype=torch.float32)
        self._counters = cache.new_zeros(rows, heads, dtype=torch.int32)

    def __call__(self, layer: Attention, qkv: Tensor, keys: Tensor, values: Tensor, out: Tensor) -> None:
        """Also writes the token's key and value to the cache. Only qkv may have been written just before."""
        rows, key_heads, capacity, size = keys.shape
        cos, sin = (self.cos, self.sin) if layer.rotary else (None, None)
        tensors = qkv, keys, values, out, cos, sin, layer.query_gain, layer.key_gain
        call = abi.Attention(
            *map(address, (*tensors, self._length, self._starts, self._parts, self._counters)),
            scale=layer.scale,
            epsilon=layer.epsilon,
            type=TYPE_CODES[qkv.dtype],
            batch=rows,
            heads=self._heads,
            key_heads=key_heads,
            head_size=size,
            capacity=capacity,
            window=min(layer.window or 0, capacity),
            most_shares=self._shares,
        )
        _launch("attend", qkv, call)


def _launch(kernel: str, beside: Tensor, *arguments: object) -> None:
    core, index = load_core(), beside.get_device()
    if status := getattr(core, kernel)(abi.Queue(current_stream(index), index, OVERLAP), *arguments):
        core.fail(status, f"the {kernel} kernel")
