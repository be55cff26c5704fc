"""What every part has, and what it is bound to."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Protocol, TypeVar

import torch
from torch import Tensor

from gemcut.backend.torch.ops.elementwise import Activation
from gemcut.routing.policy import Policy

if TYPE_CHECKING:
    from gemcut.engine.batch import Batch
    from gemcut.engine.cache import Cached
    from gemcut.engine.parts.projection import Projection
    from gemcut.engine.stream import Product

Kind = TypeVar("Kind")


class Unsupported(Exception):
    """A loop cannot serve this model or call. The message says why, and users meet it in `explain`."""


class Binding:
    """A device and a type for activations, and the copies of small weights that kernels read there."""

    def __init__(
        self, dtype: torch.dtype, device: torch.device, policy: Policy | None = None, autocast: bool = False
    ) -> None:
        """With `autocast`, modules that are called as they are may hold weights of another type."""
        self.dtype, self.device, self.policy, self._autocast = dtype, device, policy or Policy(), autocast
        self._copies: defaultdict[tuple, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))

    def zeros(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def mirror(self, source: Tensor, target: Tensor | None = None) -> Tensor:
        """A tensor, by default in float32, that gets `source`'s values at each `refresh`."""
        target = self.zeros(*source.shape) if target is None else target
        # _foreach_copy_ takes one launch for a list whose tensors are alike in these ways.
        targets, sources = self._copies[target.dtype, source.dtype, target.stride() == source.stride()]
        targets.append(target)
        sources.append(source.detach())
        return target

    def refresh(self) -> None:
        for targets, sources in self._copies.values():
            torch._foreach_copy_(targets, sources)

    def call(self, module: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        if not self._autocast:
            return module(*inputs)
        # A cached cast would be freed under the graph that recorded it.
        with torch.autocast(self.device.type, self.dtype, cache_enabled=False):
            return module(*inputs)


class Part:
    """Its constructor only reads modules, so it serves a model with no weights, and raises `Unsupported`."""

    def attach(self, binding: Binding) -> None:
        """Makes what its kernels need. The parts that it holds have been attached."""

    def launches_torch(self, rows: int) -> bool:
        """Whether its own call runs a kernel of torch's, which only stream capture can put in a graph."""
        return False

    def find(self, kind: type[Kind]) -> list[Kind]:
        """The parts of this kind that it holds at any depth, each once and after those that it holds."""
        return [part for part in dict.fromkeys(self._walk()) if isinstance(part, kind)]

    def _walk(self) -> Iterator["Part"]:
        for value in vars(self).values():
            for held in value if isinstance(value, list | tuple) else (value,):
                if isinstance(held, Part):
                    yield from held._walk()
        yield self


class Input(Protocol):
    """What a stream hands to a part."""

    def feed(self, projection: "Projection", gate: Activation | None = None) -> Tensor:
        """The projection of it. With `gate`, that activation of its first half times its second half."""

    def feed_each(self, projections: Sequence["Projection"]) -> list[Tensor]: ...


class Mixer(Part):
    """A part through which tokens meet, and so one that has a layer of the cache."""

    layer: int
    cached: "Cached"

    def __call__(self, x: Input, batch: "Batch") -> "Product":
        raise NotImplementedError
