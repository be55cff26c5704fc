"""The residual stream for sandwich norms: each part's result is normed before it is added, as in Gemma.

Such a norm needs a whole row, which no thread block of a matmul has, so nothing is fused into the matmuls.
Instead one kernel (ops/junction.py) does the norm, the residual add and the next norm.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gemcut.backend.torch.ops.elementwise import Activation
from gemcut.backend.torch.ops.junction import Addition, Branch, join
from gemcut.core.elementwise import MOST_JUNCTION_WIDTH
from gemcut.engine.batch import Batch
from gemcut.engine.network import Network
from gemcut.engine.parts import Binding, GatedMlp, Mixer, Part, Projection, RmsNorm, Unsupported
from gemcut.engine.stream import Deferred


class Ready(NamedTuple):
    """A part's input that has been computed already."""

    x: Tensor

    @property
    def rows(self) -> int:
        return len(self.x)

    def feed(self, projection: Projection, gate: Activation | None = None) -> Tensor:
        return projection(self.x, gate)

    def feed_each(self, projections: Sequence[Projection]) -> list[Tensor]:
        return [projection(self.x) for projection in projections]


class Sandwich:
    def __init__(self, residual: Tensor) -> None:
        self._residual = residual
        self._held: Addition | None = None

    def add(
        self,
        *results: tuple[Deferred | Tensor, RmsNorm],
        through: RmsNorm | None = None,
        factor: Tensor | None = None,
    ) -> None:
        """residual = (residual + through(the sum of each result after its own norm)) * factor."""
        assert self._held is None, "the stream is read between two additions"
        addends = [(x if isinstance(x, Tensor) else x.compute(), norm.op) for x, norm in results]
        self._held = Addition(addends, through.op if through else None, factor)

    def norm(self, norm: RmsNorm) -> Ready:
        return self.norms(norm)[0]

    def norms(self, *norms: RmsNorm) -> list[Ready]:
        branches = [Branch(torch.empty_like(self._residual), norm.op, norm.scale) for norm in norms]
        self._join(branches)
        return [Ready(branch.out) for branch in branches]

    def plain(self) -> Ready:
        """The stream without a norm. It is not a copy, so use it before the next addition is applied."""
        self._join([])
        return Ready(self._residual)

    def finish(self, norm: RmsNorm) -> None:
        """Applies the model's final norm, in place."""
        self._join([Branch(self._residual, norm.op)])

    def _join(self, branches: list[Branch]) -> None:
        held, self._held = self._held, None
        if held or branches:
            join(self._residual, held, branches)


class SandwichBlock(Part):
    """h += after(mixer(before(h))), then the same for the MLP. OLMo's blocks have no norms `before`."""

    def __init__(
        self, mixer: Mixer, mlp: GatedMlp, *, before: Sequence[RmsNorm] = (), after: Sequence[RmsNorm]
    ) -> None:
        self.mixer, self.mlp, self.before, self.after = mixer, mlp, list(before), list(after)

    def __call__(self, h: Sandwich, batch: Batch) -> None:
        h.add((self.mixer(self._input(h, 0), batch), self.after[0]))
        h.add((self.mlp(self._input(h, 1)), self.after[1]))

    def _input(self, h: Sandwich, part: int) -> Ready:
        return h.norm(self.before[part]) if self.before else h.plain()


def check_junction_width(hidden_size: int) -> None:
    if hidden_size > MOST_JUNCTION_WIDTH:
        raise Unsupported(f"its hidden size is more than the {MOST_JUNCTION_WIDTH} that the kernels take")


class SandwichNetwork(Network):
    def check(self) -> None:
        super().check()
        check_junction_width(self.width)

    def bind(self, binding: Binding) -> None:
        for projection in self.find(Projection):
            projection.spreads = not projection.follows_small_matmul
        super().bind(binding)

    def forward(self, hidden: Tensor, batch: Batch) -> None:
        h = Sandwich(hidden)
        for block in self.blocks:
            block(h, batch)
        h.finish(self.norm)
