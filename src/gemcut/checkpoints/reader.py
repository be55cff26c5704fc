"""What the readers of all producers share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from gemcut.checkpoints.settings import Settings
from gemcut.checkpoints.shards import StoredTensor
from gemcut.errors import CheckpointError
from gemcut.formats import QuantizedWeight
from gemcut.formats.window import Window

Shape = tuple[int | None, ...]  # None stands for any size
SCALARS: tuple[Shape, ...] = ((), (1,), (1, 1))
# Reads a window of a weight. A bit width that no format holds is read as its exact float32 values.
Read = Callable[[torch.device, Window], QuantizedWeight | Tensor]


@dataclass(frozen=True, eq=False)
class StoredWeight:
    """A layer's quantised weight, checked against the headers but not yet read."""

    name: str  # as if it were one tensor: the layer's name and ".weight"
    file: Path
    shape: tuple[int, int]  # outputs x inputs
    format: str
    grain: tuple[int, int]  # `read_aligned` takes windows whose edges are multiples of this
    read_aligned: Read

    def read(self, device: torch.device, window: Window | None = None) -> QuantizedWeight | Tensor:
        """All of it, or a window as `cut` gives it, for which only that part of the file is read."""
        window = window or Window.whole(*self.shape)
        wide = window.widened(self.grain, self.shape)
        weight, inner = self.read_aligned(device, wide), window.within(wide)
        if wide == window:
            return weight
        return weight[inner] if isinstance(weight, Tensor) else weight.cut(inner)


class StoredLayer:
    """The tensors under one layer's name. Those that a reader does not take are left over."""

    def __init__(self, name: str, tensors: dict[str, StoredTensor], file: Path) -> None:
        self.name, self.tensors, self.file = name, tensors, file

    def __contains__(self, part: str) -> bool:
        return f"{self.name}.{part}" in self.tensors

    def peek(self, part: str) -> StoredTensor | None:
        return self.tensors.get(f"{self.name}.{part}")

    def holds_bytes(self) -> bool:
        """Whether `weight` holds FP8 or 4-bit codes, which mean nothing without their scales."""
        weight = self.peek("weight")
        return weight is not None and weight.dtype.itemsize == 1

    def error(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.file}: layer {self.name} {problem}")

    def contradiction(self, key: str) -> CheckpointError:
        return self.error(
            f"is stored quantised, but the config's `{key}` leaves it plain; "
            "correct the config, or fetch the checkpoint again"
        )

    def take(self, part: str, dtypes: tuple[torch.dtype, ...], *shapes: Shape) -> StoredTensor:
        if part not in self:
            raise self.error(f"lacks its tensor `{part}`; the checkpoint is incomplete, so fetch it again")
        tensor = self.tensors.pop(f"{self.name}.{part}")
        if tensor.dtype not in dtypes or not any(_fits(tensor.shape, shape) for shape in shapes):
            wanted = str(list(shapes[0])).replace("None", "any")
            raise CheckpointError(
                f"{tensor.file}: {tensor.name} is {tensor.dtype} {list(tensor.shape)}, but the config and "
                f"the layer's other tensors call for {' or '.join(map(str, dtypes))} {wanted}; check the "
                "config's bits and group or block size, or fetch the checkpoint again"
            )
        return tensor

    def take_if_present(
        self, part: str, dtypes: tuple[torch.dtype, ...], *shapes: Shape
    ) -> StoredTensor | None:
        return self.take(part, dtypes, *shapes) if part in self else None

    def drop(self, *parts: str) -> None:
        for part in parts:
            self.tensors.pop(f"{self.name}.{part}", None)

    def weight(self, format: str, n: int, k: int, grain: tuple[int, int], read: Read) -> StoredWeight:
        return StoredWeight(f"{self.name}.weight", self.file, (n, k), format, grain, read)


class Reader(ABC):
    """One producer's conventions. Making a reader checks the config, and needs no weights."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def file_stems(self) -> list[str]:
        return ["model"]

    @abstractmethod
    def is_quantized(self, layer: StoredLayer) -> bool: ...

    @abstractmethod
    def describe(self, layer: StoredLayer) -> StoredWeight:
        """Takes a quantised layer's tensors, all but the bias."""


def _fits(actual: tuple[int, ...], wanted: Shape) -> bool:
    return len(actual) == len(wanted) and all(
        size > 0 and want in (None, size) for size, want in zip(actual, wanted, strict=True)
    )
