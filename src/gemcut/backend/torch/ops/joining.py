"""Joining layers that take the same input, such as q, k and v, so that one matmul serves them all."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gemcut.backend.torch.linear import Linear
from gemcut.formats.tiles import STRIP, Layout, Packed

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
        if parts[0].codes.is_cuda:
            torch.cuda.empty_cache()  # the parts that earlier joins freed are too small to hold a whole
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
