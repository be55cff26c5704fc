"""The values that a calibrated weight may take in each 4-bit format, and the search for its scales.

A value is an integer level times its group's step. Tensors have a leading axis of B matrices, such as
experts: weights are [B, N, K], and steps [B, N, groups].
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from gemcut.formats import QuantizedWeight, e2m1, tiles
from gemcut.formats.base import round_scales
from gemcut.formats.fp8 import to_e4m3
from gemcut.formats.int4 import MIDPOINT, Int4Weight
from gemcut.formats.mxfp4 import Mxfp4Weight, powers_of_two
from gemcut.formats.nvfp4 import Nvfp4Weight
from gemcut.quantizers import mxfp4, nvfp4

INT4_CLIPS = (1.02, 0.98, 0.94, 0.9, 0.86, 0.82, 0.77, 0.7)  # as fractions of a group's full range
NVFP4_TOPS = (13.5, 12.0, 11.0, 10.0, 9.0, 8.0)  # the levels at which a group's peak may lie
_SMALLEST_E4M3 = 2**-9

Choice = tuple[Tensor, Tensor | None]  # steps, and the lowest levels where those are integers


@dataclass(frozen=True)
class Scheme:
    """How one weight is to be stored."""

    format: str
    size: int  # inputs to a group
    symmetric: bool
    dtype: torch.dtype  # the model's
    peaks: Tensor  # [B]: the magnitude that a layer scale has to cover


@dataclass(frozen=True, eq=False)
class Grid(ABC):
    scheme: Scheme
    steps: Tensor  # float32, and exact in the format
    lowest: Tensor | None  # levels run from here to 15 more. None means E2M1's values, doubled

    @classmethod
    def fit(cls, weight: Tensor, importance: Tensor, scheme: Scheme) -> Self:
        """Gives each group the candidate with the least squared error, weighted by `importance` [B, K]."""
        (count, n, _), rows = weight.shape, weight.flatten(0, 1)
        owners = torch.arange(count * n, device=weight.device) // n
        costs = _grouped(importance, scheme.size).sqrt()
        chosen = []
        for part in tiles.row_chunks(rows):
            groups, owner = _grouped(rows[part], scheme.size), owners[part]
            candidates = cls._candidates(groups, scheme, scheme.peaks[owner, None, None])
            chosen.append(_best(groups, costs[owner] if count > 1 else costs, candidates))
        steps, lowest = (
            None if parts[0] is None else torch.cat(parts).view(count, n, -1)
            for parts in zip(*chosen, strict=True)
        )
        assert steps is not None
        return cls(scheme, steps, lowest)

    @staticmethod
    @abstractmethod
    def _candidates(groups: Tensor, scheme: Scheme, peaks: Tensor) -> list[Choice]: ...

    @abstractmethod
    def weight(self, index: int, levels: Tensor) -> QuantizedWeight:
        """One of the B matrices, given its levels."""

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        scheme = replace(self.scheme, peaks=change(self.scheme.peaks))
        return type(self)(scheme, change(self.steps), None if self.lowest is None else change(self.lowest))


class Int4Grid(Grid):
    @staticmethod
    def _candidates(groups: Tensor, scheme: Scheme, peaks: Tensor) -> list[Choice]:
        low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
        full = torch.maximum(high, -low) / 7.5 if scheme.symmetric else high / 15 - low / 15
        steps = round_scales(full * full.new_tensor(INT4_CLIPS).view(-1, 1, 1, 1), scheme.dtype).float()
        if scheme.symmetric:
            return [(step, torch.full_like(step, -MIDPOINT)) for step in steps]
        return list(zip(steps, ((high / 2 + low / 2) / steps - 7.5).round_().clamp_(-15, 0), strict=True))

    def weight(self, index: int, levels: Tensor) -> QuantizedWeight:
        assert self.lowest is not None
        k, size, zeros = levels.shape[1], self.scheme.size, self.lowest[index].neg().to(torch.int8)
        codes = (levels + zeros.repeat_interleave(size, 1)[:, :k]).view(torch.uint8)
        scales = round_scales(self.steps[index], self.scheme.dtype)
        stored = None if self.scheme.symmetric else zeros.view(torch.uint8)
        return Int4Weight(tiles.join_nibbles(codes), scales, k, size, stored)


class Nvfp4Grid(Grid):
    @staticmethod
    def _candidates(groups: Tensor, scheme: Scheme, peaks: Tensor) -> list[Choice]:
        sizes = groups.abs().amax(2, keepdim=True)
        return [(_snap_to_e4m3(sizes / top, peaks), None) for top in NVFP4_TOPS]

    def weight(self, index: int, levels: Tensor) -> QuantizedWeight:
        divisor = nvfp4.divisor_for(self.scheme.peaks[index])
        scales = to_e4m3(self.steps[index] * (2 * divisor))
        return Nvfp4Weight(_e2m1_codes(levels), scales, divisor, levels.shape[1], divides=True)


class Mxfp4Grid(Grid):
    @staticmethod
    def _candidates(groups: Tensor, scheme: Scheme, peaks: Tensor) -> list[Choice]:
        exponents = mxfp4.exponents_to_try(groups.abs(), scheme.dtype)
        return [(powers_of_two(exponent) / 2, None) for exponent in exponents]

    def weight(self, index: int, levels: Tensor) -> QuantizedWeight:
        exponents = (self.steps[index] * 2).view(torch.int32) >> 23
        return Mxfp4Weight(_e2m1_codes(levels), exponents.to(torch.uint8), levels.shape[1])


GRIDS: dict[str, type[Grid]] = {"int4": Int4Grid, "nvfp4": Nvfp4Grid, "mxfp4": Mxfp4Grid}


@dataclass(frozen=True, eq=False)
class Rounded:
    """B matrices on their grid."""

    grid: Grid
    levels: Tensor  # int8 [B, N, K]

    def values(self) -> Tensor:
        """In the model's dtype."""
        (count, n, k), scheme = self.levels.shape, self.grid.scheme
        groups = _grouped(self.levels.flatten(0, 1), scheme.size) * self.grid.steps.flatten(0, 1)[..., None]
        return groups.to(scheme.dtype).view(count, n, -1)[..., :k].contiguous()

    def weight(self, index: int) -> QuantizedWeight:
        return self.grid.weight(index, self.levels[index])

    def to(self, device: torch.device) -> "Rounded":
        return Rounded(self.grid.map(lambda tensor: tensor.to(device)), self.levels.to(device))

    @staticmethod
    def concatenate(parts: "list[Rounded]") -> "Rounded":
        """Along B."""
        first, grids = parts[0].grid, [part.grid for part in parts]
        scheme = replace(first.scheme, peaks=torch.cat([grid.scheme.peaks for grid in grids]))
        lowest = [grid.lowest for grid in grids if grid.lowest is not None]
        steps = torch.cat([grid.steps for grid in grids])
        grid = type(first)(scheme, steps, torch.cat(lowest) if lowest else None)
        return Rounded(grid, torch.cat([part.levels for part in parts]))


def nearest_levels(scaled: Tensor, lowest: Tensor | None) -> Tensor:
    """For values in units of their steps."""
    if lowest is not None:
        return scaled.round().clamp_(lowest, lowest + 15)
    # Doubled, E2M1 is spaced by 1 up to 4, by 2 up to 8 and by 4 up to 12: half the power of two below.
    scaled = scaled.clamp(-12, 12)
    spacing = (scaled.view(torch.int32) & 0x7F800000).view(torch.float32).mul_(0.5).clamp_(min=1)
    return scaled.div_(spacing).round_().mul_(spacing)


def _best(groups: Tensor, costs: Tensor, candidates: list[Choice]) -> Choice:
    def loss(step: Tensor, lowest: Tensor | None) -> Tensor:
        scaled = groups / step
        error = nearest_levels(scaled, lowest).sub_(scaled).mul_(costs)
        return torch.linalg.vector_norm(error, dim=2, keepdim=True) * step

    best = torch.cat([loss(*candidate) for candidate in candidates], 2).argmin(2, keepdim=True)
    lowest = [levels for _, levels in candidates if levels is not None]
    steps = torch.cat([step for step, _ in candidates], 2).gather(2, best)
    return steps, torch.cat(lowest, 2).gather(2, best) if lowest else None


def _grouped(matrix: Tensor, size: int) -> Tensor:
    return tiles.pad_to(matrix, 1, size).unflatten(1, (-1, size))


def _snap_to_e4m3(steps: Tensor, peaks: Tensor) -> Tensor:
    unit = 2 * nvfp4.divisor_for(peaks)
    return to_e4m3(steps * unit).float().clamp_(min=_SMALLEST_E4M3) / unit


def _e2m1_codes(levels: Tensor) -> Tensor:
    return tiles.in_chunks(lambda part: tiles.join_nibbles(e2m1.encode(part.abs() / 2, part < 0)), levels)
