"""Runs one step of a network over a cache."""

import numpy as np
import torch
from torch import Tensor

from gemcut.engine.batch import GRAPH_ROWS, BatchBuffer, StepTokens, shape_of
from gemcut.engine.cache import PagedCache
from gemcut.engine.graphs import Graphs
from gemcut.engine.network import Network


class Runner:
    """Its graphs hold the address of no cache, so they serve whichever a step brings."""

    def __init__(self, network: Network, graphs: Graphs) -> None:
        """`network` has been bound to the graphs' device."""
        self.network, self.graphs = network, graphs
        self._buffer = BatchBuffer(graphs.device)
        self._hidden = torch.zeros(GRAPH_ROWS, network.width, dtype=network.dtype, device=graphs.device)
        self._layout: tuple | None = None  # what the graphs assume

    def run(self, cache: PagedCache, step: StepTokens, embeddings: Tensor, positions: np.ndarray) -> Tensor:
        """Queues the step, and returns its tokens' last hidden states. The next step overwrites them."""
        for sequence, tokens in step:
            cache.make_room(sequence, tokens)
        shape, rows = shape_of(step), len(embeddings)
        self._buffer.load(shape, cache, step, positions)
        if (layout := (self._buffer.words.data_ptr(), cache.pages(0).dtype)) != self._layout:
            self.graphs.clear()
            self._layout = layout

        def forward() -> None:
            self.network.forward(hidden, self._buffer.view(shape, cache))

        if rows > GRAPH_ROWS:
            hidden = embeddings.to(self._hidden, copy=True, memory_format=torch.contiguous_format)
            forward()
        else:
            hidden = self._hidden[: shape.rows]  # rows past the step's hold anything, and touch no other row
            hidden[:rows].copy_(embeddings)
            self.graphs.run(shape, forward, lambda: self.network.is_own(shape.rows))
        for sequence, tokens in step:
            sequence.length += tokens
        return hidden[:rows]
