"""A check of each kernel against the reference, before its first use on a GPU it has never run on."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from gemcut import formats, quantizers
from gemcut.backend.torch.ops import w4a8
from gemcut.backend.torch.ops.native import NativeWeight
from gemcut.errors import CoreError
from gemcut.formats.base import WHOLE_ROW
from gemcut.formats.tiles import Layout, ceil_div

_SHAPE = 200, 1216  # past the edge of every tile
_ROWS = 1, 13, 150
_BY_COLUMNS = 13  # this x lies transposed in memory, so that it has to be gathered
_TOLERANCE = 1e-2


@cache
def check_matmul(
    kernel: Callable, format: str, dtype: torch.dtype, device: torch.device, group_size: int | None = None
) -> None:
    """`kernel` takes a `NativeWeight`, x and a bias."""
    weight = quantizers.quantize(sample(), format, group_size)
    packed = formats.pack(weight)
    values = w4a8.rounded_weight(packed) if kernel is NativeWeight.w4a8 else weight.dequantize()
    native = NativeWeight(packed.map(lambda tensor: tensor.to(device)))
    _check(kernel, format, partial(kernel, native), values, dtype, device)


def group_size_like(layout: Layout) -> int | None:
    """The setting with which a sample takes the same instantiation of a kernel as this weight."""
    sizes = formats.kind_of(layout.format).group_sizes
    if WHOLE_ROW in sizes and layout.block[1] >= layout.k:
        return WHOLE_ROW
    return layout.group if layout.group in sizes else None


@cache
def check_dense(kernel: Callable, dtype: torch.dtype, device: torch.device) -> None:
    """`kernel` takes x, a plain weight and a bias."""
    weight = sample().to(dtype)
    _check(kernel, "dense", lambda x, bias: kernel(x, weight.to(device), bias), weight, dtype, device)


def exact_inputs(rows: int, k: int) -> Tensor:
    """Activations that FP8 and NVFP4 hold exactly, so that one tolerance serves every kernel."""
    generator = torch.Generator().manual_seed(rows)
    shape = rows, ceil_div(k, 16), 16

    def draw(values: tuple[float, ...], *size: int) -> Tensor:
        choices = torch.randint(len(values), size, generator=generator, device="cpu")
        return torch.tensor(values, device="cpu")[choices]

    groups = draw((-1, -0.5, -0.25, 0, 0.25, 0.5, 1), *shape)
    groups[..., 0] = draw((-1.0, 1.0), *shape[:2])  # each group's peak is a power of two
    return (groups * draw((1, 0.5, 0.25), *shape[:2], 1) * draw((1.0, 2.0), rows, 1, 1)).flatten(1)[:, :k]


def sample() -> Tensor:
    return torch.randn(_SHAPE, generator=torch.Generator().manual_seed(0), device="cpu")


def _check(
    kernel: Callable,
    format: str,
    multiply: Callable[[Tensor, Tensor], Tensor],
    weight: Tensor,
    dtype: torch.dtype,
    device: torch.device,
) -> None:
    name, gpu = getattr(kernel, "func", kernel).__name__.lstrip("_"), torch.cuda.get_device_name(device)
    bias = (16 * sample()[:, 0]).to(dtype)
    compare(
        name,
        format,
        lambda x: multiply(x.to(device), bias.to(device)).cpu() - bias.double(),
        weight,
        dtype,
        gpu,
    )


def compare(
    kernel: str,
    format: str,
    multiply: Callable[[Tensor], Tensor],
    weight: Tensor,
    dtype: torch.dtype,
    gpu: str,
) -> None:
    """Raises unless `multiply`, which takes and gives CPU tensors, multiplies by `weight`."""
    for rows in _ROWS:
        x = exact_inputs(rows, _SHAPE[1]).to(dtype)
        x = x.T.contiguous().T if rows == _BY_COLUMNS else x
        expected = x.double() @ weight.double().T
        error = ((multiply(x) - expected).norm(dim=1) / expected.norm(dim=1)).max()
        if not error < _TOLERANCE:
            raise CoreError(
                f"the {format} kernel `{kernel}` is wrong on {gpu} (relative error {error:.2g}); "
                'please report it. impl="eager" does without the kernels'
            )
