"""The base of the readers. Each reads the checkpoints of one producer, such as GPTQModel or AutoAWQ."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from gemcut.checkpoints.settings import Settings
from gemcut.checkpoints.shards import StoredTensor
from gemcut.checkpoints.stacks import unstacked
from gemcut.errors import CheckpointError
from gemcut.formats import QuantizedWeight
from gemcut.formats.window import Window

Shape = tuple[int | None, ...]  # None stands for any size
SCALARS: tuple[Shape, ...] = ((), (1,), (1, 1))
# Reads a window of a weight. One that no format holds is read as its exact float32 values.
Read = Callable[[torch.device, Window], QuantizedWeight | Tensor]
AnyScheme = TypeVar("AnyScheme", bound=Hashable)


@dataclass(frozen=True, eq=False)
class StoredWeight:
    """A layer's quantised weight, checked against the headers but not yet read."""

    name: str  # as if it were one tensor: the layer's name and ".weight"
    file: Path
    shape: tuple[int, int]  # outputs x inputs
    format: str
    block: tuple[int, int]  # the outputs x inputs that share a scale
    grain: tuple[int, int]  # `read_aligned` takes windows whose edges are multiples of this
    read_aligned: Read

    def read(self, device: torch.device, window: Window | None = None) -> QuantizedWeight | Tensor:
        """The whole weight, or a window as `QuantizedWeight.cut` gives it. Only that part is read."""
        window = window or Window.whole(*self.shape)
        wide = window.widened(self.grain, self.shape)
        weight, inner = self.read_aligned(device, wide), window.within(wide)
        if wide == window:
            return weight
        return weight[inner] if isinstance(weight, Tensor) else weight.cut(inner)


class StoredLayer:
    """One layer's tensors, by the last part of their names. A reader `take`s those that it understands."""

    def __init__(self, name: str, parts: dict[str, StoredTensor], file: Path) -> None:
        self.name, self.parts, self.file = name, parts, file

    def __contains__(self, part: str) -> bool:
        return part in self.parts

    def peek(self, part: str) -> StoredTensor | None:
        return self.parts.get(part)

    def holds_bytes(self) -> bool:
        """Whether `weight` holds FP8 or integer codes, which mean nothing without their scales."""
        weight = self.peek("weight")
        return weight is not None and weight.dtype.itemsize == 1

    def error(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.file}: layer {self.name} {problem}")

    def take(self, part: str, dtypes: tuple[torch.dtype, ...], *shapes: Shape) -> StoredTensor:
        if part not in self:
            raise self.error(
                f"has {', '.join(self.parts) or 'no tensors'} but no `{part}`, which the config's scheme "
                "calls for; correct the config, or use another checkpoint of this model"
            )
        tensor = self.parts.pop(part)
        if tensor.dtype not in dtypes or not any(fits(tensor.shape, shape) for shape in shapes):
            wanted = str(list(shapes[0])).replace("None", "any")
            raise CheckpointError(
                f"{tensor.file}: {tensor.name} is {tensor.dtype} {list(tensor.shape)}, but the config and "
                f"the layer's other tensors call for {' or '.join(map(str, dtypes))} {wanted}; check the "
                "config's bits and group or block size, or use another checkpoint of this model"
            )
        return tensor

    def take_if_present(
        self, part: str, dtypes: tuple[torch.dtype, ...], *shapes: Shape
    ) -> StoredTensor | None:
        return self.take(part, dtypes, *shapes) if part in self else None

    def drop(self, *parts: str) -> None:
        for part in parts:
            self.parts.pop(part, None)

    def weight(
        self, format: str, shape: tuple[int, int], block: tuple[int, int], grain: tuple[int, int], read: Read
    ) -> StoredWeight:
        block = min(block[0], shape[0]), min(block[1], shape[1])
        return StoredWeight(f"{self.name}.weight", self.file, shape, format, block, grain, read)

    def describe_by_fit(
        self,
        describe: Callable[["StoredLayer", AnyScheme], StoredWeight],
        named: Iterable[AnyScheme],
        others: Iterable[AnyScheme],
    ) -> StoredWeight:
        """Finds the layer's scheme by trying each against the shapes and types of its tensors.

        The first of the `named` schemes that fits wins. Failing that, one of the rest must fit unambiguously.
        The config alone cannot decide, since its patterns may overlap, or use other names than the files do.
        """
        errors: list[CheckpointError] = []
        fitting: list[tuple[StoredWeight, dict[str, StoredTensor]]] = []
        is_named = dict.fromkeys(named, True)
        for scheme in is_named | dict.fromkeys(others):
            trial = StoredLayer(self.name, dict(self.parts), self.file)
            try:
                weight = describe(trial, scheme)
            except CheckpointError as error:
                errors.append(error)
                continue
            fitting.append((weight, trial.parts))
            if scheme in is_named and trial.parts.keys() <= {"bias"}:
                self.parts = trial.parts
                return weight
        if not fitting:
            raise errors[0] if errors else self.error("is stored quantised, but the config has no scheme")
        fewest = min(len(rest) for _, rest in fitting)
        fitting = [(weight, rest) for weight, rest in fitting if len(rest) == fewest]
        if len({(weight.format, weight.shape, weight.block) for weight, _ in fitting}) > 1:
            raise self.error("fits several of the config's schemes, and none names it; add it to its own")
        weight, self.parts = fitting[0]
        return weight


class Reader(ABC):
    """One producer's conventions. Making a reader checks the config, and needs no weights."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def file_stems(self) -> list[str]:
        return ["model"]

    def by_layer(self, tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        """The tensors, named so that those of one layer differ only after the last dot."""
        return unstacked(tensors)

    @abstractmethod
    def is_quantized(self, layer: StoredLayer) -> bool: ...

    @abstractmethod
    def describe(self, layer: StoredLayer) -> StoredWeight:
        """Takes a quantised layer's tensors, all but the bias."""


def fits(actual: tuple[int, ...], wanted: Shape) -> bool:
    return len(actual) == len(wanted) and all(
        size > 0 and want in (None, size) for size, want in zip(actual, wanted, strict=True)
    )
