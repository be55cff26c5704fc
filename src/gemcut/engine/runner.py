"""Runs one step of a network over a cache."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from gemcut.engine.batch import GRAPH_ROWS, BatchBuffer, Shape, StepTokens, shape_of, with_runs
from gemcut.engine.cache import PagedCache
from gemcut.engine.graphs import Graphs
from gemcut.engine.network import Network


class Runner:
    """The cache's addresses are data in the batch, so its CUDA graphs survive a new or a grown cache."""

    @torch.inference_mode(False)  # a tensor made in inference mode could not be written outside it
    def __init__(
        self, network: Network, graphs: Graphs, shape_of: Callable[[StepTokens], Shape] = shape_of
    ) -> None:
        """`network` has been bound to the graphs' device."""
        self.network, self.graphs, self._shape_of = network, graphs, shape_of
        self._buffer = BatchBuffer(graphs.device)
        self._hidden = torch.zeros(GRAPH_ROWS, network.width, dtype=network.dtype, device=graphs.device)
        self._layout: tuple | None = None  # what the graphs assume
        self._is_warm = False

    def run(self, cache: PagedCache, step: StepTokens, tokens: Tensor, positions: np.ndarray) -> Tensor:
        """Queues a step of token ids or embeddings, and returns its hidden states, valid until the next."""
        for sequence, count in step:
            cache.make_room(sequence, count)
        shape, rows = self._shape_of(step), len(tokens)
        if states := cache.states:
            for sequence, count in step:
                states.plan(sequence, count)
            shape = with_runs(shape, step)
        self._buffer.load(shape, cache, step, positions)
        if (layout := (self._buffer.words.data_ptr(), cache.dtype)) != self._layout:
            self.graphs.clear()
            self._layout = layout

        def forward() -> None:
            # The rows that pad the step to its bucket hold garbage, which reaches no other row.
            self.network.forward(hidden[: shape.rows], self._buffer.view(shape, cache))

        hidden = self._hidden if rows <= GRAPH_ROWS else self._hidden.new_empty(rows, self.network.width)
        self.network.embed(tokens, out=(result := hidden[:rows]))
        if rows <= GRAPH_ROWS:
            self.graphs.run(shape, forward, lambda: self.network.is_own(shape.rows), self._is_warm)
        else:
            forward()
        self._is_warm = not self.network.checks_kernels
        for sequence, count in step:
            sequence.length += count
            if states:
                states.advance(sequence)
        return result
