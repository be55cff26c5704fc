"""y W, which is how a gradient goes back through a frozen weight.

The packed layout feeds the tensor cores along K only, so the weight is expanded for a dense GEMM: a bounded
piece at a time, and only for the length of the call.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from gemcut import formats
from gemcut.backend.routes import warn_once
from gemcut.backend.torch.dispatch import describe
from gemcut.backend.torch.ops.native import (
    SCRATCH_BYTES,
    SMALL_PRODUCT,
    NativeWeight,
    dense_product,
    has_float32_gemm,
)
from gemcut.errors import SlowPathError
from gemcut.formats.tiles import Packed
from gemcut.routing.policy import Policy


def takes_kernel(packed: Packed, y: Tensor, policy: Policy) -> bool:
    """Whether the dequantising kernel serves this gradient. If not, it warns, or raises in strict mode."""
    if policy.impl == "eager":
        return False
    device = describe(y.device)
    if device.capability is None:
        cause: str | None = f"{device.name} is not a CUDA GPU"
    elif y.dtype == torch.float32:
        cause = "the gradients are float32; train in bfloat16, or under autocast"
    elif y.dtype == torch.float16 and not packed.layout.fits_float16:
        cause = "some weights lie outside float16's range; use bfloat16"
    else:
        cause = device.no_core
    if cause is None:
        return True
    slow = f"the backward pass expands the weights to float32 in PyTorch, because {cause}"
    if policy.strict or policy.impl == "c":
        raise SlowPathError(f'{slow}. Pass strict=False and impl="auto" to accept that')
    warn_once(f"gemcut takes a slow path: {slow}")
    return False


def by_kernel(native: NativeWeight, y: Tensor) -> Tensor:
    """For a 16-bit matrix y with at least one row."""
    y, order, pieces = y.contiguous(), native.packed.order, native.pieces(y.dtype)
    columns = native.k if order is None else len(order)
    if len(pieces) == 1:
        result = dense_product(y, native.dequantize(0, native.n, y.dtype, columns).T, None)
    else:
        total = y.new_zeros((len(y), columns), dtype=torch.float32)
        for first, end in pieces:
            total += _float32_product(y[:, first:end], native.dequantize(first, end, y.dtype, columns))
        result = total.to(y.dtype)
    # Act-order columns are stored sorted by group. Their padding, at -1, sorts first. The sort is not kept,
    # since one made on another stream, or in a capture, might not have run.
    return result if order is None else result.index_select(1, order.argsort()[-native.k :])


def shortcut(native: NativeWeight, like: Tensor) -> Callable[[Tensor], Tensor] | None:
    """`by_kernel` for gradients like this one, where that is one plain product.

    Autograd runs no other Python in a backward pass, so each line here meets cold caches.
    """
    n, k, dtype = native.n, native.k, like.dtype
    if (
        native.packed.order is not None
        or len(native.pieces(dtype)) > 1
        or like.numel() // n * k < SMALL_PRODUCT
    ):
        return None
    return lambda y: y.contiguous() @ native.dequantize(0, n, dtype, k)


def in_float32(packed: Packed, y: Tensor) -> Tensor:
    """In plain PyTorch, for any matrix y."""
    weight, (n, k) = formats.unpack(packed), (packed.layout.n, packed.layout.k)
    total = y.new_zeros((len(y), k), dtype=torch.float32)
    step = max(1, SCRATCH_BYTES // (16 * k))  # float32, with about three temporaries of its size
    for first in range(0, n, step):
        rows = slice(first, first + step)
        total.addmm_(y[:, rows].float(), weight.dequantize_rows(rows))
    return total.to(y.dtype)


def _float32_product(a: Tensor, b: Tensor) -> Tensor:
    """A part of a sum, which in 16 bits would be rounded twice and could overflow where the whole fits."""
    if has_float32_gemm(a.dtype, a.device):
        return torch.mm(a, b, out_dtype=torch.float32)
    return a.float() @ b.float()
