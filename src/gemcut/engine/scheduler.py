"""Cuts sequences' waiting tokens into steps. Pure."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

# A step's activations take memory in proportion, and the matmuls are at full speed well before this.
STEP_TOKENS = 4096


class Chunk(NamedTuple):
    """The next `tokens` tokens of one sequence."""

    sequence: int
    tokens: int
    is_last: bool  # of those that were waiting, so its last token's logits are wanted


def steps(waiting: Sequence[int], budget: int) -> Iterator[list[Chunk]]:
    """Chunked prefill: sequences go in order, and one that overflows a step's budget goes on in the next."""
    step, room = [], budget
    for sequence, left in enumerate(waiting):
        while left:
            tokens = min(left, room)
            left, room = left - tokens, room - tokens
            step.append(Chunk(sequence, tokens, left == 0))
            if room == 0:
                yield step
                step, room = [], budget
    if step:
        yield step
