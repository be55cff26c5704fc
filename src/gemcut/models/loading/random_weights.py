"""Fills a model with seeded random weights, for timing an architecture without fetching it."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Generator, Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from gemcut import formats
from gemcut.backend.torch.linear import Linear
from gemcut.backend.torch.ops.experts.stacking import Unstackable, check_alike
from gemcut.formats.noise import WEIGHT_STD
from gemcut.formats.tiles import Packed
from gemcut.models.experts import PackedExperts, PlainStack, SeparateExperts
from gemcut.models.parallel.placement import Placement
from gemcut.models.parallel.sharding import Sharding
from gemcut.models.progress import track
from gemcut.models.quantizing.selection import is_linear, matrix_of
from gemcut.models.quantizing.swap import Recipe, expert_names, replacement

SEED = 0
_SAMPLERS = frozenset(
    {"rand", "randn", "randint", "randperm", "normal", "normal_", "uniform_", "kaiming_uniform_"}
)


class PrivateRandomState(TorchFunctionMode):
    """Gives this thread's CPU sampling a generator of its own, since some model constructors sample.

    `torch.random.fork_rng` would instead rewind the state that other threads are drawing from.
    """

    def __init__(self) -> None:
        super().__init__()
        self.generator = Generator().manual_seed(SEED)

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", None) in _SAMPLERS and kwargs.get("generator") is None:
            kwargs = kwargs | {"generator": self.generator}
        return func(*args, **kwargs)


@dataclass
class RandomFiller:
    """The counterpart of `Filler`. Layers that are to be packed never have a 16-bit weight."""

    model: PreTrainedModel
    placement: Placement
    sharding: Sharding | None
    recipes: Mapping[str, Recipe]  # of the modules to pack

    def __post_init__(self) -> None:
        self._generator = cache(lambda device: Generator(device).manual_seed(SEED))
        self._expert_names = cache(partial(expert_names, self.model))  # it walks the whole model

    def run(self) -> None:
        packed: dict[nn.Module, list[str]] = defaultdict(list)  # a module may have several names
        for name, module in self.model.named_modules(remove_duplicate=False):
            if name in self.recipes:
                packed[module].append(name)
        plain: dict[Tensor, list[str]] = defaultdict(list)  # and so may a tied tensor
        for name, blank in self.model.state_dict(keep_vars=True).items():
            if blank.is_meta and (name.endswith("bias") or name.rpartition(".")[0] not in self.recipes):
                plain[blank].append(name)

        # Biases come first, since a packed layer takes over its bias and sharding cuts it.
        for blank, names in sorted(plain.items(), key=lambda item: item[0].dim() > 1):
            self._fill(blank, names)
        for module, names in track(list(packed.items()), "Making random weights"):
            layer = self._linear(module, names[0]) if is_linear(module) else self._experts(module, names[0])
            for name in names:
                self.model.set_submodule(name, layer)
            if self.sharding:
                self.sharding.cut_down(names[0])
        self.placement.finish(self.model)

    def _fill(self, blank: Tensor, names: list[str]) -> None:
        values = torch.zeros_like(blank, device=self.placement.of(names[0]))
        if values.is_floating_point():
            is_gain = blank.dim() == 1 and names[0].endswith("weight")
            values.normal_(float(is_gain), WEIGHT_STD, generator=self._generator(values.device))
        for name, tensor in self.placement.tied_copies(values, blank, names).items():
            owner, _, part = name.rpartition(".")
            setattr(self.model.get_submodule(owner), part, tensor)
        if self.sharding and blank.dim() > 1:
            self.sharding.cut_down(names[0].rpartition(".")[0])

    def _linear(self, layer: Any, name: str) -> Linear:
        return replacement(layer, self._draw(matrix_of(layer), self.recipes[name], f"{name}.weight"), name)

    def _experts(self, stack: nn.Module, name: str) -> nn.Module:
        """One expert is drawn, and each of the stack's is made of its strips in a random order.

        Drawing and packing each would take a minute for the 18,000 layers of a 30B model.
        """
        blanks, recipe = PlainStack(stack).matrices(), self.recipes[name].for_experts()

        def draw(expert: int) -> list[formats.QuantizedWeight]:
            return [self._draw(blank[expert], recipe, f"{name}.down_proj") for blank in blanks]

        def pack() -> list[Packed]:
            check_alike([one := [formats.pack(weight) for weight in draw(0)]])
            return [self._shuffled(packed, len(blanks[0])) for packed in one]

        try:
            return PackedExperts.replacing(stack, pack, self._expert_names(), name)
        except Unstackable:
            return SeparateExperts.of(stack, draw, self._expert_names(), name)

    def _draw(self, blank: Any, recipe: Recipe, name: str) -> formats.QuantizedWeight:
        settings = recipe.format, recipe.group_size, recipe.symmetric
        return formats.random(blank.shape, *settings, blank.dtype, self._generator(self.placement.of(name)))

    def _shuffled(self, one: Packed, count: int) -> Packed:
        strips, device = len(one.codes), one.codes.device
        order = torch.randint(strips, (count * strips,), generator=self._generator(device), device=device)
        repeated = replace(one, codes=one.codes[:0]).map(lambda buffer: buffer.repeat(count, 1))
        return replace(repeated, codes=one.codes.index_select(0, order))
