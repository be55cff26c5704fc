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
    """Stores heads [tokens, key heads, head size] as KEYS or VALUES, each token at its page and place."""
    if missing := pages.shape[-1] - heads.shape[-1]:
        heads = pad(heads, (0, missing))
    if pages.dtype == E4M3:
        largest = torch.finfo(E4M3).max
        codes = heads.clamp(-largest, largest).to(E4M3).view(torch.uint8)
        pages.view(torch.uint8)[page, :, half, place] = codes.unflatten(2, (-1, 2, 8)).mT.flatten(2)
    else:
        pages[page, :, half, place] = heads.to(pages.dtype)


def read(pages: Tensor, page: Tensor, place: Tensor, half: int, head_size: int, dtype: torch.dtype) -> Tensor:
    """The inverse of `write`."""
    if pages.dtype == E4M3:
        codes = pages.view(torch.uint8)[page, :, half, place]
        heads = codes.unflatten(-1, (-1, 8, 2)).mT.flatten(-3).view(E4M3)
    else:
        heads = pages[page, :, half, place]
    return heads[..., :head_size].to(dtype)
