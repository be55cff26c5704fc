"""The base classes of parts, and the `Binding` that ties them to a device."""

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
    """A device and an activation dtype, and the copies of small weights (gains, biases) that kernels read."""

    def __init__(
        self, dtype: torch.dtype, device: torch.device, policy: Policy | None = None, autocast: bool = False
    ) -> None:
        """With `autocast`, `call` runs modules under it, so their weights may have another dtype."""
        self.dtype, self.device, self.policy, self._autocast = dtype, device, policy or Policy(), autocast
        self._copies: defaultdict[tuple, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))

    def zeros(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def mirror(self, source: Tensor, target: Tensor | None = None) -> Tensor:
        """A copy of `source` at a fixed address, by default in float32. Each `refresh` fills it."""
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
        # autocast frees its cached casts on exit, while a CUDA graph would go on reading them.
        with torch.autocast(self.device.type, self.dtype, cache_enabled=False):
            return module(*inputs)


class Part:
    """A piece of a model, such as its attention, a norm or a whole block.

    A constructor only inspects transformers' modules, so it works on a model with no weights. It raises
    `Unsupported` for what the kernels cannot compute.
    """

    def attach(self, binding: Binding) -> None:
        """Allocates what its kernels need. The parts inside it are attached first."""

    def launches_torch(self, rows: int) -> bool:
        """Whether it runs a torch operation itself, which only stream capture can put in a CUDA graph."""
        return False

    def find(self, kind: type[Kind]) -> list[Kind]:
        """Every part of this class in it, itself included: each once, and children before their parents."""
        return [part for part in dict.fromkeys(self._walk()) if isinstance(part, kind)]

    def _walk(self) -> Iterator["Part"]:
        for value in vars(self).values():
            for held in value if isinstance(value, list | tuple) else (value,):
                if isinstance(held, Part):
                    yield from held._walk()
        yield self


class Input(Protocol):
    """A part's input, from the residual stream. The norm before the part may be fused into `feed`."""

    @property
    def rows(self) -> int: ...

    def feed(self, projection: "Projection", gate: Activation | None = None) -> Tensor:
        """Applies the projection. With `gate`, returns gate(first half) * second half, as in SwiGLU."""

    def feed_each(self, projections: Sequence["Projection"]) -> list[Tensor]: ...


class Mixer(Part):
    """A token mixer: attention or a recurrent layer. It declares what its `layer` of the cache holds."""

    layer: int
    cached: "Cached"

    def __call__(self, x: Input, batch: "Batch") -> "Product":
        raise NotImplementedError
