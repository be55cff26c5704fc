"""GPTQ for a block's experts, many at a time. Each expert's Hessian is of the tokens that were sent to it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from gemcut.models.calibration.layers import peaks_of, scheme_for
from gemcut.models.experts import PlainStack
from gemcut.models.quantizing.swap import Recipe
from gemcut.quantizers import gptq
from gemcut.quantizers.gptq import RoundBlock, Trouble
from gemcut.quantizers.grids import Rounded
from gemcut.quantizers.moments import Moments

# The most elements in the Hessians and weights of the experts that are rounded together.
_GPU_ELEMENTS, _CPU_ELEMENTS = 1 << 28, 1 << 24
_ROWS = 1 << 15  # the most tokens that go through an expert at once


class Routes:
    """The tokens that reach the experts. They take less room than a Hessian for every expert would."""

    def __init__(self, store: torch.device, experts: int) -> None:
        self._store, self._experts = store, experts
        self._batches: list[list[Tensor]] = []

    def add(self, ours: list[tuple], theirs: list[tuple]) -> None:
        """Records the experts' calls.

        `ours` are the quantised block's, whose routing is used, and `theirs` the plain block's.
        """
        for index, (x, *routing) in enumerate(ours):
            x = x.reshape(-1, x.shape[-1])
            if routing:
                ids, weights = (
                    one.reshape(len(x), -1) for one in sorted(routing[:2], key=Tensor.is_floating_point)
                )
                original = theirs[index][0].reshape(x.shape) if len(theirs) == len(ours) else x
            else:  # Llama 4 passes every token to every expert, as zeros where the router did not choose it
                rows = x.any(1).nonzero()
                ids, weights = rows // (len(x) // self._experts), torch.ones_like(rows, dtype=x.dtype)
                x = original = x[rows[:, 0]]
            self._batches.append([tensor.to(self._store) for tensor in (x, original, ids, weights)])

    def by_expert(self, device: torch.device) -> "_Sorted | None":
        if not self._batches:
            return None
        x, original, ids, weights = map(torch.cat, zip(*self._batches, strict=True))
        self._batches.clear()
        return _Sorted(x, original, ids, weights, self._experts, device)


class _Sorted:
    """The recorded tokens, grouped by the expert that they were routed to."""

    def __init__(
        self, x: Tensor, original: Tensor, ids: Tensor, weights: Tensor, experts: int, device: torch.device
    ) -> None:
        self._x, self._original, self._weights, self._device = x, original, weights, device
        ids, pairs = ids.flatten().sort(stable=True)
        bounds = torch.searchsorted(
            ids, torch.arange(experts + 1, device=ids.device, dtype=ids.dtype)
        ).tolist()
        self._pairs = [pairs[first:end] for first, end in pairwise(bounds)]

    def rows(self, expert: int) -> Iterator[list[Tensor]]:
        """Yields chunks of the expert's inputs, the plain block's inputs, and the router's weights."""
        for pairs in self._pairs[expert].split(_ROWS):
            tokens = pairs // self._weights.shape[1]
            found = self._x[tokens], self._original[tokens], self._weights.flatten()[pairs]
            yield [tensor.to(self._device) for tensor in found]


def quantize_experts(
    module: Any, matrices: Sequence[Tensor], routes: Routes, recipe: Recipe, round_block: RoundBlock
) -> tuple[list[Rounded], Counter[Trouble]]:
    stack, (*inner, down) = PlainStack(module), matrices
    *inner_biases, _ = stack.split_biases(stack.stored_biases())
    (count, hidden, width), tokens = down.shape, routes.by_expert(down.device)
    elements = hidden**2 + width**2 + len(matrices) * hidden * width
    step = max(1, (_GPU_ELEMENTS if down.is_cuda else _CPU_ELEMENTS) // elements)

    def activated(x: Tensor, weights: Sequence[Tensor], expert: int) -> Tensor:
        biases = (None if bias is None else bias[expert] for bias in inner_biases)
        return stack.activate([linear(x, *pair) for pair in zip(weights, biases, strict=True)])

    done: list[list[Rounded]] = []
    troubles: Counter[Trouble] = Counter()
    for first in range(0, count, step):
        some, experts = slice(first, first + step), range(first, min(first + step, count))
        joined = torch.cat([matrix[some] for matrix in inner], 1)  # one input, and one layer scale
        moments = [Moments(weight) for weight in joined]
        for expert, gathered in zip(experts, moments, strict=True):
            for rows in tokens.rows(expert) if tokens else ():
                gathered.add(*rows)
        schemes = [(width, scheme_for(recipe, joined, peaks_of(joined)))] * len(inner)
        first_parts, met = gptq.quantize(joined, moments, schemes, round_block)

        # `down` takes its inputs from the quantised gate and up, and makes up for their errors.
        moments, rounded = [Moments(weight) for weight in down[some]], [part.values() for part in first_parts]
        for expert, gathered, *ours in zip(experts, moments, *rounded, strict=True):
            theirs = [matrix[expert] for matrix in inner]
            for x, original, weights in tokens.rows(expert) if tokens else ():
                gathered.add(activated(x, ours, expert), activated(original, theirs, expert), weights)
        schemes = [(hidden, scheme_for(recipe, down[some], peaks_of(down[some])))]
        last_part, met_later = gptq.quantize(down[some], moments, schemes, round_block)
        done.append(first_parts + last_part)
        troubles += met | met_later
    return [Rounded.concatenate(list(parts)) for parts in zip(*done, strict=True)], troubles
