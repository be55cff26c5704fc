"""A format with its options, and the layers that it selects. `load`, `quantize` and `explain` share this."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from torch import nn

from gemcut.errors import ArgumentError
from gemcut.formats import FORMATS
from gemcut.models.quantizing.selection import Reason, heads_of, survey
from gemcut.models.quantizing.swap import Recipe
from gemcut.routing.methods import DENSE


@dataclass(frozen=True)
class Selection:
    """Modules by name, in the model's order. If nothing is asked for, all of these are empty."""

    packed: tuple[str, ...]  # to be quantised
    dense: tuple[str, ...]  # to keep their weights, and be routed
    left: dict[str, Reason]  # to be left alone
    recipes: dict[str, Recipe] = field(default_factory=dict)  # for each of `packed`

    @property
    def reasons(self) -> dict[str, Reason | None]:
        return {**dict.fromkeys(self.packed + self.dense), **self.left}


@dataclass(frozen=True)
class Request:
    format: str | None = None  # None takes the weights as they are stored
    recipe: Recipe | None = None  # None for "dense" too
    head: bool = False
    skip: tuple[str, ...] = ()
    has_options: bool = False
    head_recipe: Recipe | None = None  # if the head has a format of its own

    @classmethod
    def make(
        cls,
        format: str | None,
        group_size: int | None,
        symmetric: bool | None,
        head: bool | str,
        skip: Iterable[str] | str,
    ) -> "Request":
        """Checks all that can be checked without a model."""
        patterns = tuple(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else (skip,)
        head_recipe = None
        if isinstance(head, str):
            if head not in FORMATS:
                raise ArgumentError(
                    f"`head` must be True, False or one of {', '.join(FORMATS)}, not {head!r:.80}"
                )
            head_recipe, head = Recipe.make(head, None, None), False
        has_options = group_size is not None or symmetric is not None or bool(head) or bool(skip)
        if format is None:
            if has_options:
                raise ArgumentError(
                    "group_size, symmetric, head and skip say how to quantise; give a `format` (--format) too"
                )
            return cls(head_recipe=head_recipe)
        recipe = Recipe.make(format, group_size, symmetric)
        for pattern in patterns:
            if not isinstance(pattern, str):
                raise ArgumentError(f"`skip` takes names of layers, not {pattern!r:.80}")
        return cls(format, recipe, head, patterns, has_options, head_recipe)

    def given_stored(self, formats: Collection[str], source: str) -> "Request":
        """What is left to do for a checkpoint stored in these formats. Nothing is quantised twice."""
        if not formats or self.format is None:
            return self
        if self.has_options or set(formats) != {self.format}:
            raise ArgumentError(
                f"{source} is already quantised ({', '.join(sorted(formats))}), and a second time would lose "
                "more accuracy; leave out the format and its options, or use the original"
            )
        return Request(head_recipe=self.head_recipe)

    def select(self, root: nn.Module) -> Selection:
        if self.format is None and self.head_recipe is None:
            return Selection((), (), {})
        is_dense = self.format == DENSE  # routing costs no accuracy, so it includes the head
        reasons = survey(root, self.head or is_dense or bool(self.head_recipe), self.skip)
        heads = heads_of(root) if self.head_recipe else set()
        if self.format is None:
            reasons = {name: reason for name, reason in reasons.items() if root.get_submodule(name) in heads}
        chosen = {
            name: self.head_recipe if root.get_submodule(name) in heads else self.recipe
            for name, reason in reasons.items()
            if reason is None
        }
        recipes = {name: recipe for name, recipe in chosen.items() if recipe}
        left = {name: reason for name, reason in reasons.items() if reason}
        return Selection(tuple(recipes), tuple(name for name in chosen if name not in recipes), left, recipes)
