"""Runs `Engine`'s steps on a fused network."""

import numpy as np
from torch import Tensor

from gemcut.engine.batch import GRAPH_ROWS, Shape, StepTokens, shape_of
from gemcut.engine.cache import PagedCache
from gemcut.engine.continuous import Work
from gemcut.engine.runner import Runner


class FusedExecutor:
    def __init__(self, runner: Runner, cache: PagedCache) -> None:
        self._runner, self._cache, self.device = runner, cache, runner.graphs.device

    def run(self, step: list[Work], tokens: Tensor, positions: np.ndarray) -> Tensor:
        counts = [(work.request.sequence, work.rows) for work in step if work.request.sequence]
        return self._runner.run(self._cache, counts, tokens, positions)

    def logits(self, states: Tensor) -> Tensor:
        return self._runner.network.logits(states)


def coarse_shape_of(step: StepTokens) -> Shape:
    """Fewer buckets for steps that mix prompts and decoding, which would else need thousands of graphs.

    Only the numbers of spans are rounded further. That is cheap: an empty span's thread blocks exit at once.
    """
    shape = shape_of(step)
    if shape.rows > GRAPH_ROWS or not (shape.decodes and shape.prompts):
        return shape
    return Shape(shape.rows, max(8, 1 << (shape.decodes - 1).bit_length()), max(8, shape.prompts))
