"""The interface of a number format. Other code reads these attributes, and does not branch on its name."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import torch
from torch import Generator, Tensor

from gemcut.errors import ArgumentError
from gemcut.formats.tiles import Packed, row_chunks
from gemcut.formats.window import Window

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
WHOLE_ROW = -1  # as a group size


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class QuantizedWeight(ABC):
    """A weight of N outputs x K inputs in its plain, row-major layout; `pack` gives the kernels' layout.

    Subclasses are dataclasses of tensors and integers, whose fields are what a state_dict holds.
    """

    format: ClassVar[str]
    state_id: ClassVar[int]  # identifies the format in users' state_dicts and pickles: never renumber
    code_bits: ClassVar[int]
    most_bits: ClassVar[float]  # per weight, with its share of the scales; for planning memory
    group_sizes: ClassVar[tuple[int, ...]]  # those that a user may ask for
    has_zero_points: ClassVar[bool] = False  # whether it can be asymmetric
    prefers_zero_points: ClassVar[bool] = False  # whether `load` uses them by default, for their accuracy
    has_layer_scale: ClassVar[bool] = False  # vLLM needs q, k and v to share it, and gate and up
    # Whether code times block scale is exact in 16 bits, so that no kernel has to round the weights.
    scales_fold_exactly: ClassVar[bool] = False
    needs_float16_range: ClassVar[bool] = False  # whether its float16 kernels need `fits_float16`
    unpacks_on_device: ClassVar[bool] = True  # without a copy from the host, so a CUDA graph can capture it
    row_fields: ClassVar[tuple[str, ...]] = ("codes", "scales")  # `take_rows` needs the other fields equal

    codes: Tensor
    scales: Tensor

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @classmethod
    def check_settings(cls, group_size: int | None, symmetric: bool) -> None:
        """Refuses settings that no weight could take, so that callers can ask before any work."""
        if not symmetric and not cls.has_zero_points:
            raise ArgumentError(f"{cls.format} has no zero points; leave `symmetric` out")
        if group_size is not None and (not isinstance(group_size, int) or group_size not in cls.group_sizes):
            sizes = ("-1 (a whole row)" if size == WHOLE_ROW else str(size) for size in cls.group_sizes)
            raise ArgumentError(
                f"{cls.format} takes no group_size of {group_size!r}; choose from {', '.join(sizes)}"
            )

    @classmethod
    def whole_row_if(cls, group_size: int | None, k: int) -> int | None:
        """A group size of K means per-channel scales, in the formats that have them."""
        return WHOLE_ROW if group_size == k and WHOLE_ROW in cls.group_sizes else group_size

    @classmethod
    @abstractmethod
    def block_for(cls, n: int, k: int, group_size: int | None) -> tuple[int, int]:
        """The outputs x inputs that share a scale, when a weight is quantised with this setting."""

    @classmethod
    def scale_extent(cls, n: int, k: int, group_size: int | None) -> tuple[int, int]:
        """The outputs x inputs that a scale depends on. A shard is widened to this before it is quantised."""
        return cls.block_for(n, k, group_size)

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
        """For each scale, the largest magnitude that a weight with that scale can have."""

    @abstractmethod
    def pack(self) -> Packed: ...

    @classmethod
    @abstractmethod
    def unpack(cls, packed: Packed) -> Self: ...

    @classmethod
    def describe(cls, packed: Packed) -> str:
        """For `explain`, such as "int4, groups of 128, zero points"."""
        layout = packed.layout
        rows, columns = layout.block
        if len(cls.group_sizes) == 1:
            return cls.format
        if columns >= layout.k and (rows == 1 or rows >= layout.n):
            scales = "per row" if rows == 1 else "per tensor"
        else:
            scales = f"groups of {columns}" if rows == 1 else f"{rows} x {columns} blocks"
        extras = ["zero points"] * layout.zeros + ["reordered inputs"] * (packed.order is not None)
        return ", ".join([cls.format, scales, *extras])

    def cut(self, window: Window) -> Self:
        """A rectangle of the weight, such as a tensor-parallel shard, with exactly the same values.

        It ends where the window ends. It starts earlier where the format cannot start a scale, such as
        inside a group of 16 in NVFP4. The result's shape tells by how much.
        """
        if window == Window.whole(*self.shape):
            return self
        self.validate()
        return self._cut(window)

    @abstractmethod
    def _cut(self, window: Window) -> Self: ...

    @classmethod
    def _take_rows(cls, parts: Sequence[Self], rows: Tensor) -> Self | None:
        """`take_rows` for compatible parts. This default needs a row of scales for each output."""
        codes, scales = (
            gather_rows([getattr(part, name) for part in parts], rows) for name in ("codes", "scales")
        )
        return replace(parts[0], codes=codes, scales=scales)  # type: ignore[type-var]

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        weight = torch.empty(self.shape, dtype=dtype, device=self.codes.device)
        for rows in row_chunks(self.codes):
            weight[rows] = self.dequantize_rows(rows)
        return weight

    def fits_float16(self) -> bool:
        """Whether a float16 copy would keep the weights: none overflows, and no group underflows."""
        peaks = self.peaks()
        fades = (peaks < 2**-13) & (peaks > 2**-60)  # anything smaller cannot reach a float16 output
        return not (fades | (peaks > torch.finfo(torch.float16).max)).any()

    def to(self, device: torch.device | str) -> Self:
        moved = {name: value.to(device) for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **moved)  # type: ignore[type-var]


def take_rows(parts: Sequence[QuantizedWeight], rows: Tensor) -> QuantizedWeight | None:
    """Those outputs of the concatenated parts, exactly, or None if no one weight can hold them."""

    def same(a: Any, b: Any) -> bool:
        return type(a) is type(b) and (torch.equal(a, b) if isinstance(a, Tensor) else a == b)

    first = parts[0]
    shared = {name: value for name, value in vars(first).items() if name not in first.row_fields}
    for part in parts[1:]:
        if type(part) is not type(first) or not all(
            same(value, getattr(part, name)) for name, value in shared.items()
        ):
            return None
    return first._take_rows(parts, rows.to(first.codes.device))


def gather_rows(tensors: Sequence[Tensor], rows: Tensor) -> Tensor:
    """Concatenates and indexes. Tensors of different float types become float32, which holds them all."""
    if tensors[0].dtype.itemsize == 1:  # as bytes, since few operators take FP8
        return torch.cat([tensor.view(torch.uint8) for tensor in tensors])[rows].view(tensors[0].dtype)
    same = len({tensor.dtype for tensor in tensors}) == 1
    return torch.cat([tensor if same else tensor.float() for tensor in tensors])[rows]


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
    """Rounds scales to the 16-bit type in which other libraries load them. Never to zero: they divide."""
    dtype = torch.float16 if like == torch.float16 else torch.bfloat16
    info = torch.finfo(dtype)
    smallest = info.tiny * info.eps if dtype == torch.float16 else info.tiny
    return scales.clamp(smallest, info.max).to(dtype)
