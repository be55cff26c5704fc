"""What every number format provides."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import ClassVar, Self

import torch
from torch import Generator, Tensor

from gemcut.errors import ArgumentError
from gemcut.formats.tiles import Packed, row_chunks

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
WHOLE_ROW = -1  # as a group size


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class QuantizedWeight(ABC):
    """An N x K weight in its plain layout. Subclasses are dataclasses of tensors and integers."""

    format: ClassVar[str]
    codes: Tensor
    scales: Tensor

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @classmethod
    @abstractmethod
    def random(
        cls, n: int, k: int, group_size: int | None, symmetric: bool, dtype: torch.dtype, generator: Generator
    ) -> Self:
        """Random codes and scales, laid out as quantising a `dtype` weight with these settings would.

        The values have a mean of zero and a standard deviation near `noise.WEIGHT_STD`.
        """

    @abstractmethod
    def validate(self) -> None:
        """Raises `ArgumentError` unless the tensors fit each other and every weight is finite."""

    @abstractmethod
    def dequantize_rows(self, rows: slice) -> Tensor:
        """Float32, exactly the stored values."""

    @abstractmethod
    def peaks(self) -> Tensor:
        """The largest magnitude that each scale can stand for."""

    @abstractmethod
    def pack(self) -> Packed: ...

    @classmethod
    @abstractmethod
    def unpack(cls, packed: Packed) -> Self: ...

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        weight = torch.empty(self.shape, dtype=dtype, device=self.codes.device)
        for rows in row_chunks(self.codes):
            weight[rows] = self.dequantize_rows(rows)
        return weight

    def fits_float16(self) -> bool:
        """Whether a float16 copy would keep the weights: none overflows, and no group fades away."""
        peaks = self.peaks()
        fades = (peaks < 2**-13) & (peaks > 2**-60)  # anything smaller cannot reach a float16 output
        return not (fades | (peaks > torch.finfo(torch.float16).max)).any()

    def to(self, device: torch.device | str) -> Self:
        moved = {name: value.to(device) for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **moved)  # type: ignore[type-var]


def expect(name: str, tensor: Tensor, shape: tuple[int, ...], *dtypes: torch.dtype) -> None:
    if not isinstance(tensor, Tensor):
        raise ArgumentError(f"the {name} must be a torch.Tensor, not {type(tensor).__name__}")
    if tuple(tensor.shape) != shape or tensor.dtype not in dtypes:
        wanted = " or ".join(str(dtype) for dtype in dtypes)
        raise ArgumentError(
            f"the {name} should be {wanted} of shape {list(shape)}, "
            f"not {tensor.dtype} of shape {list(tensor.shape)}"
        )


def expect_finite(name: str, tensor: Tensor) -> None:
    if not all(torch.isfinite(bound) for bound in torch.aminmax(tensor)):  # NaN spreads to both
        raise ArgumentError(f"there is a NaN or an infinity in the {name}; repair or replace that tensor")


def expect_sizes(*sizes: int) -> None:
    if min(sizes) < 1:
        raise ArgumentError(f"a weight's sizes and its group or block size must be positive, not {sizes}")


def round_scales(scales: Tensor, like: torch.dtype) -> Tensor:
    """Scales in the model's 16-bit type, where other readers keep them. Never zero: they divide."""
    dtype = torch.float16 if like == torch.float16 else torch.bfloat16
    info = torch.finfo(dtype)
    smallest = info.tiny * info.eps if dtype == torch.float16 else info.tiny
    return scales.clamp(smallest, info.max).to(dtype)
