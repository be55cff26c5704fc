"""The states of recurrent layers, which lie in slots. A slot's number stands for one slot in each such layer.

A state cannot be cut back as a list of keys can. So whoever may want an earlier one says so before the step,
and the step leaves it in a slot of its own. A slot that two hold is never written: the step reads one slot
and writes another, which costs no more than working in place.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from gemcut.backend.torch.ops.recurrent import ZEROS

if TYPE_CHECKING:
    from gemcut.engine.cache import Pool, Sequence


@dataclass
class Slots:
    """Those that one sequence holds. The dicts go by how many of its tokens a state has taken in."""

    current: int = ZEROS
    earlier: dict[int, int] = field(default_factory=dict)
    planned: dict[int, int] = field(default_factory=dict)  # to be written by the next step
    is_draft: bool = False  # the step keeps the state after each of its tokens, until `roll_back`
    # For the prefix cache: the lengths at which others are likely to start, and its newest other snapshot.
    landmarks: set[int] = field(default_factory=set)
    passing: bytes | None = None


class States:
    def __init__(self, pool: "Pool") -> None:
        self.pool = pool

    def plan(self, sequence: "Sequence", tokens: int, stops: Iterable[int] = ()) -> None:
        """Takes the slots for a step, unless that has been done. It also keeps the states at `stops`."""
        slots = sequence.slots
        if not slots.planned:
            own = slots.current if self.works_in_place(sequence) else self.pool.take(1)[0]
            slots.planned[sequence.length + tokens] = own
            for length in stops:
                slots.planned[length] = self.pool.take(1)[0]

    def plan_draft(self, sequence: "Sequence", tokens: int) -> None:
        lengths = range(sequence.length + 1, sequence.length + tokens + 1)
        sequence.slots.planned = dict(zip(lengths, self.pool.take(tokens), strict=True))
        sequence.slots.is_draft = True

    def works_in_place(self, sequence: "Sequence") -> bool:
        return sequence.slots.current != ZEROS and self.pool.is_private(sequence.slots.current)

    def advance(self, sequence: "Sequence") -> None:
        """Once the step has been queued, and counted in the sequence's length."""
        slots = sequence.slots
        if (newest := slots.planned.pop(sequence.length)) != slots.current:
            self._replace_current(slots, newest)
        if slots.planned:
            slots.earlier |= slots.planned
            slots.planned.clear()

    def keep(self, sequence: "Sequence") -> None:
        """Holds on to the present state, so that the sequence can be rolled back to it."""
        slots = sequence.slots
        if slots.current != ZEROS and sequence.length not in slots.earlier:
            self.pool.share([slots.current])
            slots.earlier[sequence.length] = slots.current

    def has(self, sequence: "Sequence", length: int) -> bool:
        return length == sequence.length or length in sequence.slots.earlier

    def roll_back(self, sequence: "Sequence", length: int) -> None:
        """To a state that it `has`. It lets go of the others."""
        slots = sequence.slots
        if length != sequence.length:
            self._replace_current(slots, slots.earlier.pop(length))
        self.pool.give_back(slots.earlier.values())
        slots.earlier.clear()
        slots.is_draft = False

    def start_from(self, sequence: "Sequence", slot: int) -> None:
        """Gives a new sequence a share in a state."""
        if slot != ZEROS:
            self.pool.share([slot])
        sequence.slots.current = slot

    def close(self, sequence: "Sequence") -> None:
        slots, sequence.slots = sequence.slots, Slots()
        self.pool.give_back([*slots.earlier.values(), *{slots.current, *slots.planned.values()} - {ZEROS}])

    def _replace_current(self, slots: Slots, slot: int) -> None:
        if slots.current != ZEROS:
            self.pool.give_back([slots.current])
        slots.current = slot
