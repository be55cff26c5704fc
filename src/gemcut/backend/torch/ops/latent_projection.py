"""Latent attention's up-projection, head by head. A head's rows are its keys' and then its values'."""

from typing import Any

import torch
from torch import Tensor, nn

from gemcut.backend.torch.linear import Linear
from gemcut.backend.torch.ops.native import TYPE_CODES, address, launch
from gemcut.core.latent import MOST_KEY_SIZE, LatentProjection
from gemcut.formats.tiles import STRIP

PACKED_ROWS = 128  # with more, expanding the weight once for torch's batched matmul is the less work


class UpProjection:
    """Serves one step: with many rows it holds the weight in 16 bits."""

    def __init__(self, layer: nn.Linear, heads: int, key_size: int, rows: int, dtype: torch.dtype) -> None:
        self._layer: Any = layer
        self._sizes = heads, key_size, layer.out_features // heads - key_size
        self._halves = None
        if not (has_kernels(layer, heads, key_size, rows) and self._layer.codes.is_cuda):
            self._halves = _expanded(layer, dtype).unflatten(0, (heads, -1)).tensor_split([key_size], 1)

    def absorb(self, queries: Tensor) -> Tensor:
        """[rows, heads, key size] -> [heads, rows, latent size]."""
        if self._halves:
            return torch.bmm(queries.transpose(0, 1), self._halves[0])
        out = queries.new_empty(queries.shape[1], len(queries), self._layer.in_features)
        return self._launch("latent_absorb", queries, out)

    def expand(self, latents: Tensor) -> Tensor:
        """[rows, heads, latent size] -> [rows, heads * value size]."""
        out = latents.new_empty(*latents.shape[:2], self._sizes[2])
        if self._halves:
            torch.bmm(latents.transpose(0, 1), self._halves[1].mT, out=out.transpose(0, 1))
        else:
            self._launch("latent_expand", latents, out)
        return out.flatten(1)

    def _launch(self, kernel: str, x: Tensor, out: Tensor) -> Tensor:
        call = LatentProjection(self._layer.matmul.native.struct, address(x), address(out), *x.stride()[:2])
        call.type, call.rows, call.latent_size = TYPE_CODES[x.dtype], len(x), self._layer.in_features
        call.heads, call.key_size, call.value_size = self._sizes
        launch(kernel, x, call)
        return out


def has_kernels(layer: nn.Linear, heads: int, key_size: int, rows: int) -> bool:
    """Whether a GPU multiplies by the weight as it is packed."""
    if not isinstance(layer, Linear) or layer.packed.order is not None or rows > PACKED_ROWS:
        return False
    return key_size <= MOST_KEY_SIZE and key_size % STRIP == layer.out_features // heads % STRIP == 0


def _expanded(layer: nn.Linear, dtype: torch.dtype) -> Tensor:
    if not isinstance(layer, Linear):
        return layer.weight.to(dtype)
    if not layer.codes.is_cuda:
        return layer.matmul.eager.expanded(dtype).to(dtype)
    order = layer.packed.order
    if order is None:
        return layer.matmul.native.dequantize(0, layer.out_features, dtype, layer.in_features)
    stored = layer.matmul.native.dequantize(0, layer.out_features, dtype, len(order))
    return stored.index_select(1, order.argsort()[-layer.in_features :])  # act-order's padding is -1
