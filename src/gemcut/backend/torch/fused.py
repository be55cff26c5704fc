"""The kernels of a fused decoding step: joined layers, their epilogues, and attention.

Everything here reads and writes buffers that the caller owns, so a step can be captured once.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gemcut.backend.torch.linear import Linear
from gemcut.backend.torch.native import OVERLAP, TYPE_CODES, NativeWeight, address, current_stream
from gemcut.core import abi
from gemcut.core.locate import load_core
from gemcut.formats.tiles import STRIP, Packed

HEAD_SIZES = (64, 128)
WIDTH_MULTIPLE = 4 * STRIP  # of the residual stream
MOST_SHARES = 32  # blocks that may split one head's cached tokens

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
    layout = replace(parts[0].layout, n=sum(part.layout.n for part in parts))
    return replace(parts[0], layout=layout, **buffers)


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
    """An RMS norm that the matmuls on either side of it compute between them."""

    gain: Tensor  # float32 [width], already divided by `factor`
    factor: float
    epsilon: float


@dataclass(frozen=True)
class Stream:
    """A transformer's residual stream, and the halfway form of its next norm."""

    residual: Tensor  # [rows, width]
    gained: Tensor  # residual * gain
    squares: Tensor  # float32 [rows, width / 16]

    @classmethod
    def empty(cls, rows: int, width: int, dtype: torch.dtype, device: torch.device) -> "Stream":
        residual, gained = torch.empty(2, rows, width, dtype=dtype, device=device)
        return cls(residual, gained, torch.empty(rows, width // STRIP, dtype=torch.float32, device=device))


class Projection:
    """One or more layers that take the same input, as a single matmul."""

    def __init__(self, layers: Sequence[Linear]) -> None:
        self._layers = layers
        self._native = NativeWeight(join(layers))
        self._bias: Tensor | None = None
        if any(layer.bias is not None for layer in layers):
            self._bias = torch.zeros(self._native.n, dtype=torch.float32, device=layers[0].codes.device)
        self.outputs = self._native.n

    def refresh(self) -> None:
        """Copies the layers' biases again, in case they have been trained."""
        if self._bias is not None:
            places = self._bias.split([layer.out_features for layer in self._layers])
            for place, layer in zip(places, self._layers, strict=True):
                if layer.bias is not None:
                    place.copy_(layer.bias)

    def plain(self, x: Tensor, out: Tensor) -> None:
        self._native.decode_into(out, x, self._bias)

    def from_stream(self, stream: Stream, norm: Norm, out: Tensor, gated: bool = False) -> None:
        """out = W norm(residual). If `gated`, then silu of its first half times its second half."""
        fusion = abi.Fusion(
            x_squares=address(stream.squares),
            x_width=stream.residual.shape[1],
            x_factor=norm.factor,
            epsilon=norm.epsilon,
            gated=gated,
        )
        self._native.decode_into(out, stream.gained, self._bias, fusion)

    def into_stream(self, x: Tensor, stream: Stream, norm: Norm) -> None:
        """residual += W x, and the first half of the norm that follows."""
        fusion = abi.Fusion(
            residual=address(stream.residual), gain=address(norm.gain), y_squares=address(stream.squares)
        )
        self._native.decode_into(stream.gained, x, self._bias, fusion)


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
        self._parts = cache.new_empty(rows, heads, MOST_SHARES, size + abi.PART_TAIL, dtype=torch.float32)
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
            most_shares=MOST_SHARES,
        )
        core, index = load_core(), qkv.get_device()
        if status := core.attend(abi.Queue(current_stream(index), index, OVERLAP), call):
            core.fail(status, "the attention kernel")
