"""A language model as a chain of blocks, each of which can run by itself."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from gemcut.errors import ArgumentError
from gemcut.models.shadow import blocks_of, shadow, streamed


class Call(NamedTuple):
    """What a block is given beside the hidden states, such as its mask and rotary embeddings."""

    args: tuple
    kwargs: dict[str, Any]

    def run(self, block: nn.Module, hidden: Tensor) -> Tensor:
        return hidden_of(block(hidden, *self.args, **self.kwargs))


class _LastBlock(Exception):
    """Ends a forward before the head."""


class Chain:
    """Runs what lies before and after the blocks by the model's own forward, with the blocks stubbed out."""

    def __init__(self, model: Any, device: torch.device, sample: Tensor) -> None:
        self.model, self.device = model, device
        self.name, self.blocks = blocks_of(model)
        self._output_lengths = self._probe(sample)
        self.shell = shadow(model, device, staying=set(self.blocks))

    def start(self, ids: Tensor) -> tuple[Tensor, list[Call]]:
        """The first block's hidden states, and each block's other arguments."""
        calls = []

        def record(index: int, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            calls.append(Call(args, kwargs))
            if index == len(self.blocks) - 1:
                raise _LastBlock(hidden)
            return hidden

        try:
            self._run(ids, record)
        except _LastBlock as end:
            return end.args[0], calls
        raise AssertionError("the probe saw the last block run")

    def finish(self, ids: Tensor, hidden: Tensor) -> Tensor:
        """The logits, given the last block's output."""
        return self._run(ids, lambda *args, **kwargs: hidden.to(self.device))

    def _run(self, ids: Tensor, stand_in: Callable[..., Tensor]) -> Tensor:
        def forward(index: int, *args: Any, **kwargs: Any) -> Any:
            hidden, length = stand_in(index, *args, **kwargs), lengths[index]
            return hidden if length is None else (hidden, *[None] * (length - 1))

        lengths = self._output_lengths
        for index, block in enumerate(self.shell.get_submodule(self.name)):
            vars(block)["forward"] = partial(forward, index)
        try:
            return logits_of(self.shell, ids.to(self.device))
        finally:
            for block in self.shell.get_submodule(self.name):
                with suppress(KeyError):
                    del vars(block)["forward"]

    def _probe(self, sample: Tensor) -> list[int | None]:
        """Checks that each block's only input from the one before is its hidden states.

        Returns the length of each block's output tuple, or None for a block that returns a bare tensor.
        """
        twin, seen = streamed(self.model, self.device), []
        for index, block in enumerate(twin.get_submodule(self.name)):
            block.register_forward_hook(
                lambda _, *call, index=index: seen.append((index, *call)), with_kwargs=True
            )
        logits_of(twin, sample.to(self.device))
        is_chain = [index for index, *_ in seen] == list(range(len(self.blocks))) and all(
            one[1] for one in seen
        )
        for (*_, output), (_, (hidden, *args), kwargs, _) in zip(
            seen, seen[1:] if is_chain else (), strict=False
        ):
            made = {id(leaf) for leaf in tree_leaves(output) if isinstance(leaf, Tensor)}
            passes_on = any(id(leaf) in made for leaf in tree_leaves((args, kwargs)))
            is_chain &= not passes_on and _same(hidden, hidden_of(output))
        if not is_chain:
            raise ArgumentError(
                f"the blocks of {type(self.model).__name__} do not each take the output of the one before, "
                "so they cannot be calibrated in turn; leave calibration out"
            )
        return [None if isinstance(output, Tensor) else len(output) for *_, output in seen]


def logits_of(model: nn.Module, ids: Tensor) -> Tensor:
    return model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, return_dict=True).logits


def hidden_of(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]


def _same(a: Tensor, b: Tensor) -> bool:
    return a is b or (a.shape == b.shape and torch.equal(a, b))
