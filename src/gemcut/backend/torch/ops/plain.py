"""Plain 16-bit layers as the decode kernel's operand. `fused` has its epilogue."""

from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import linear

from gemcut.backend.torch.ops.native import TYPE_CODES, address, launch
from gemcut.core import abi, plain


def can_decode(matrices: list[Tensor], dtype: torch.dtype) -> bool:
    return len(matrices) <= plain.MOST_PLAIN_LAYERS and all(
        one.dtype == dtype and one.is_contiguous() and one.shape[1] % 8 == 0 and one.data_ptr() % 16 == 0
        for one in matrices
    )


@dataclass(frozen=True)
class PlainWeights:
    """Layers that take the same input. They are read where they lie, and before the previous kernel ends."""

    matrices: tuple[Tensor, ...]
    bias: Tensor | None  # float32, of them all

    @property
    def outputs(self) -> int:
        return sum(map(len, self.matrices))

    def decode_into(self, y: Tensor, x: Tensor, fusion: abi.Fusion) -> None:
        x = (
            x
            if x.is_contiguous() and x.data_ptr() % 16 == 0
            else x.clone(memory_format=torch.contiguous_format)
        )
        call = plain.Plain(fusion=fusion, bias=address(self.bias), x=address(x), y=address(y))
        (call.m, call.k), call.type = x.shape, TYPE_CODES[x.dtype]
        call.ends[:] = [self.outputs] * plain.MOST_PLAIN_LAYERS
        for i, end in enumerate(accumulate(map(len, self.matrices))):
            call.weights[i], call.ends[i] = address(self.matrices[i]), end
        launch("decode_plain", x, call)

    def product(self, x: Tensor) -> Tensor:
        """In float32, without the bias."""
        return torch.cat([linear(x, matrix) for matrix in self.matrices], 1).float()
