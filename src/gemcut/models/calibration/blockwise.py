"""The GPTQ pass: each block is fitted to the outputs of the quantised blocks before it.

Within a block the layers go in the order of their calls, and each makes up for the errors of those before it.
Errors from earlier blocks are left alone: a block often cancels some of them, which a correction would undo.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gemcut.models.calibration.chain import Chain
from gemcut.models.calibration.experts import Routes, quantize_experts
from gemcut.models.calibration.layers import matrices_of, peaks_of, scheme_for, set_matrices
from gemcut.models.progress import track
from gemcut.models.quantizing.selection import is_linear
from gemcut.models.quantizing.swap import Recipe
from gemcut.models.shadow import shadow
from gemcut.quantizers import gptq
from gemcut.quantizers.gptq import RoundBlock, Trouble
from gemcut.quantizers.grids import Rounded
from gemcut.quantizers.moments import Moments

Inputs = dict[str, list[tuple]]  # each layer's calls in one forward, with their arguments
Group = tuple[str, ...]  # layers with one input, and so one Hessian


@dataclass
class Outcome:
    layers: dict[str, list[Rounded]] = field(default_factory=dict)  # as `matrices_of` lists them
    troubles: dict[Trouble, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))


class _Enough(Exception):
    """Ends a forward at the layer whose input is wanted."""


class Side(NamedTuple):
    """The plain or the partly quantised copy of a block: its layers, and a function that runs a batch."""

    layers: dict[str, Any]
    run: Callable[[int], Tensor]

    def inputs(self, batch: int, names: Collection[str], stop: bool) -> Inputs:
        """Runs a batch and records these layers' inputs.

        With `stop`, the forward ends at the first of them.
        """
        seen: Inputs = {}

        def note(name: str, layer: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
            seen.setdefault(name, []).append((*args, *kwargs.values()))
            if stop:
                raise _Enough

        hooks = [
            self.layers[one].register_forward_pre_hook(partial(note, one), with_kwargs=True) for one in names
        ]
        with suppress(_Enough):
            self.run(batch)
        for hook in hooks:
            hook.remove()
        return seen


@dataclass
class Pass:
    chain: Chain
    recipes: Mapping[str, Recipe]
    round_block: RoundBlock
    store: torch.device  # where hidden states and results wait while they are not in use
    outcome: Outcome = field(default_factory=Outcome)

    def run(self, batches: Sequence[Tensor]) -> Outcome:
        chain, self._tokens = self.chain, [ids.numel() for ids in batches]
        hidden, calls = [], []
        for start, arguments in map(chain.start, batches):
            hidden.append(start.to(self.store))
            calls.append(arguments)

        def run(block: nn.Module, index: int, batch: int) -> Tensor:
            x = hidden[batch].to(chain.device, copy=True)  # a block may add to it in place
            return calls[batch][index].run(block, x)

        for index in track(range(len(chain.blocks)), "Calibrating"):
            plain, prefix = shadow(chain.blocks[index], chain.device), f"{chain.name}.{index}"
            before, after = (
                Side(self._layers_in(block, prefix), partial(run, block, index))
                for block in (plain, shadow(plain, chain.device))
            )
            self._quantize(before, after)
            for batch in range(len(batches)):
                hidden[batch] = after.run(batch).to(self.store)
            del plain, before, after  # before the next block is copied

        # The layers outside the blocks: the head, and any that text never reaches, such as a vision tower's.
        rest = Side(
            self._layers_in(chain.shell, ""), lambda batch: chain.finish(batches[batch], hidden[batch])
        )
        self._quantize(rest, rest)
        return self.outcome

    def _layers_in(self, root: nn.Module, prefix: str) -> dict[str, Any]:
        modules = root.named_modules(prefix=prefix)
        return {
            name: one for name, one in modules if name in self.recipes and name not in self.outcome.layers
        }

    def _quantize(self, before: Side, after: Side) -> None:
        """Quantises a block's layers. `before` stays plain, and `after` gets each result as it is made.

        Outside the blocks the two are the same object, which stays plain.
        """
        for number, (groups, is_regular) in enumerate(self._turns(after) if after.layers else []):
            leaders, has_drifted = [group[0] for group in groups], number > 0 and after is not before
            matrices = {name: matrices_of(before.layers[name], name) for group in groups for name in group}
            gathered: dict[str, Moments | Routes] = {
                group[0]: Moments(torch.cat([matrices[name][0][0] for name in group]))
                if is_linear(after.layers[group[0]])
                else Routes(self.store, len(matrices[group[0]][0]))
                for group in groups
            }
            for batch, tokens in enumerate(self._tokens):
                theirs = before.inputs(batch, leaders, is_regular) if has_drifted else {}
                for name, calls in after.inputs(batch, leaders, is_regular).items():
                    _gather(gathered[name], calls, theirs.get(name, []), tokens)
            for group in groups:
                for name, parts in self._round(group, gathered.pop(group[0]), before, matrices).items():
                    self.outcome.layers[name] = [part.to(self.store) for part in parts]
                    if after is not before:
                        set_matrices(after.layers[name], [part.values() for part in parts])

    def _turns(self, side: Side) -> list[tuple[list[Group], bool]]:
        """Orders the layers into turns, each of which takes one pass over the data.

        A regular turn is one group that is called once with every token. All other groups, such as experts
        with layers of their own, share the last turn. Returns each turn's groups, and whether it is regular.
        """
        seen = side.inputs(0, side.layers, stop=False)
        regular: dict[tuple, list[str]] = defaultdict(list)
        others: dict[tuple, list[str]] = defaultdict(list)
        for name in dict.fromkeys([*seen, *side.layers]):
            calls, recipe = seen.get(name, []), self.recipes[name]
            is_stack = not is_linear(side.layers[name])
            shared = [name] if is_stack or not calls else [id(call[0]) for call in calls]
            is_regular = len(calls) == 1 and (is_stack or len(_rows(calls)) == self._tokens[0])
            key = recipe.format, recipe.group_size, recipe.symmetric, *shared
            (regular if is_regular else others)[key].append(name)
        turns = [([tuple(names)], True) for names in regular.values()]
        return [*turns, ([*map(tuple, others.values())], False)] if others else turns

    def _round(
        self, group: Group, gathered: Moments | Routes, side: Side, matrices: dict[str, list[Tensor]]
    ) -> dict[str, list[Rounded]]:
        if isinstance(gathered, Routes):
            (name,), recipe = group, self.recipes[group[0]].for_experts()
            parts, troubles = quantize_experts(
                side.layers[name], matrices[name], gathered, recipe, self.round_block
            )
            found = {name: parts}
        else:
            own = [(self.recipes[name], matrices[name][0]) for name in group]
            schemes = [(one.shape[1], scheme_for(recipe, one, peaks_of(one))) for recipe, one in own]
            parts, troubles = gptq.quantize(gathered.weight[None], [gathered], schemes, self.round_block)
            found = {name: [part] for name, part in zip(group, parts, strict=True)}
        for trouble, count in troubles.items():
            self.outcome.troubles[trouble].update(dict.fromkeys(group, count))
        return found


def _gather(gathered: Moments | Routes, ours: list[tuple], theirs: list[tuple], tokens: int) -> None:
    if isinstance(gathered, Routes):
        gathered.add(ours, theirs)
        return
    x, original = _rows(ours), _rows(theirs) if theirs else None
    # An expert may be routed other tokens in the plain block, and then the two inputs cannot be paired.
    gathered.add(x, original if original is not None and len(x) == len(original) == tokens else x)


def _rows(calls: list[tuple]) -> Tensor:
    rows = [x.reshape(-1, x.shape[-1]) for x, *_ in calls]
    return torch.cat(rows) if rows[1:] else rows[0]
