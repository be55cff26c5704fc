"""A check of each kernel against the reference, before its first use on a GPU it has never run on."""

from collections.abc import Callable
from functools import cache

import torch

from gemcut import formats
from gemcut.backend.torch.native import NativeWeight
from gemcut.errors import CoreError


@cache
def check_matmul(kernel: Callable, format: str, dtype: torch.dtype, device: torch.device) -> None:
    generator = torch.Generator().manual_seed(0)
    weight = formats.quantize(torch.randn(72, 1216, generator=generator, device="cpu"), format)
    native = NativeWeight(formats.pack(weight).map(lambda tensor: tensor.to(device)))
    for rows in (1, 13):
        x = torch.randn(rows, weight.shape[1], generator=generator, device="cpu").to(dtype)
        expected = x.double() @ weight.dequantize().double().T
        error = (kernel(native, x.to(device), None).cpu() - expected).norm() / expected.norm()
        if not error < 1e-2:
            raise CoreError(
                f"the {format} kernel `{kernel.__name__}` is wrong on {torch.cuda.get_device_name(device)} "
                f"(relative error {error:.2g}); please report it. A float32 model does not use that kernel"
            )
