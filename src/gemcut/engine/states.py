"""The states of recurrent layers. A slot holds one sequence's state in every such layer.

A KV cache can be truncated to go back some tokens, but a recurrent state cannot. So speculation and prefix
caching plan, before a step, which intermediate states they will need, and the step writes each to a slot of
its own. Shared slots are copy-on-write: the step reads one and writes another, at no extra cost.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from gemcut.backend.torch.ops.recurrent import ZEROS

if TYPE_CHECKING:
    from gemcut.engine.cache import Pool, Sequence


@dataclass
class Slots:
    """The slots that one sequence holds. The dicts map a length, in tokens, to the slot of the state then."""

    current: int = ZEROS
    earlier: dict[int, int] = field(default_factory=dict)
    planned: dict[int, int] = field(default_factory=dict)  # to be written by the next step
    is_draft: bool = False  # the step keeps the state after each of its tokens, until `roll_back`
    # For snapshots.py: the lengths of prefixes that others may share, and the hash of its rolling snapshot.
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
        """Makes the planned state current. Call it after the step is queued and the length is updated."""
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
        """Returns to a state that it `has`, and frees its other earlier states."""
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
