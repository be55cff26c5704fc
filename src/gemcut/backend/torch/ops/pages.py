"""One layer's paged KV cache as a tensor. kernels/attention/page.cuh describes the layout."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from gemcut.core.abi import PAGE_TOKENS

WIDTHS = (64, 128, 256, 512)  # to which heads are padded
E4M3 = torch.float8_e4m3fn
KEYS, VALUES = 0, 1


def width_for(head_size: int) -> int:
    return next(width for width in WIDTHS if width >= head_size)


def page_shape(key_heads: int, head_size: int) -> tuple[int, ...]:
    return key_heads, 2, PAGE_TOKENS, width_for(head_size)


def write(pages: Tensor, page: Tensor, place: Tensor, half: int, heads: Tensor) -> None:
    """Stores heads [..., key heads, head size] as KEYS or VALUES, each token at its page and place."""
    if missing := pages.shape[-1] - heads.shape[-1]:
        heads = pad(heads, (0, missing))
    if pages.dtype == E4M3:
        largest = torch.finfo(E4M3).max
        heads = heads.clamp(-largest, largest).unflatten(-1, (-1, 2, 8)).mT.flatten(-3)
    _words(pages)[page, :, half, place] = _words(heads.to(pages.dtype))


def read(pages: Tensor, page: Tensor, place: Tensor, half: int, head_size: int, dtype: torch.dtype) -> Tensor:
    """The inverse of `write`."""
    heads = _words(pages)[page, :, half, place].view(pages.dtype)
    if pages.dtype == E4M3:
        heads = heads.to(dtype).unflatten(-1, (-1, 8, 2)).mT.flatten(-3)
    return heads[..., :head_size].to(dtype)


def _words(heads: Tensor) -> Tensor:
    """Eight bytes at a time, since torch's indexing takes as long for an element of any size."""
    is_aligned = heads.stride(-1) == 1 and all(
        step % 8 == 0 for step in (heads.storage_offset(), *heads.stride()[:-1])
    )
    return (heads if is_aligned else heads.clone(memory_format=torch.contiguous_format)).view(torch.int64)
