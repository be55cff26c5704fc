"""Prefix caching for hybrid models, where a prefix can be reused only if its recurrent state was saved.

A snapshot is a saved state, named by the hash of the page at whose end it was taken. States are large, so
snapshots are taken in only three places:

- at the last full page of a prompt;
- where a prompt diverges from a cached or a waiting one;
- at the newest full page of a sequence, for pre-emption and for a chat's next turn.

The first two are its `landmarks`, and the third is `passing`: each one replaces the last. Like idle pages,
snapshots are evicted when their room is needed.
"""

from bisect import bisect_left
from collections.abc import Iterable
from itertools import islice

import torch

from gemcut.core.abi import PAGE_TOKENS
from gemcut.engine.cache import Cached, Sequence
from gemcut.engine.prefixes import PrefixCache, page_keys
from gemcut.engine.request import Request
from gemcut.engine.states import States

FORESEEN = 64  # how many waiting prompts are searched for a prefix in common with one that starts


class SnapshotCache(PrefixCache):
    states: States

    def __init__(
        self,
        layers: list[Cached],
        dtype: torch.dtype,
        device: torch.device,
        pages: dict[int | None, int],
        slots: int,
    ) -> None:
        super().__init__(layers, dtype, device, pages)
        self.slots.grow(slots)

    def resume(self, request: Request) -> Sequence:
        sequence, keys = super().resume(request), self._reusable(request)
        if count := sequence.length // PAGE_TOKENS:
            self.states.start_from(sequence, self.slots.named[keys[count - 1]])
        last_page = (len(request.answer.prompt) - 1) // PAGE_TOKENS
        sequence.slots.landmarks = {PAGE_TOKENS * self._pages_here(keys), PAGE_TOKENS * last_page}
        return sequence

    def coming(self, request: Request, length: int) -> list[bytes]:
        assert request.sequence is not None
        counts = [mark // PAGE_TOKENS for mark in request.sequence.slots.landmarks if mark > length]
        return [page_keys(request, count)[count - 1] for count in counts]

    def awaited(self, request: Request, length: int) -> list[bytes]:
        return self._reusable(request)[length // PAGE_TOKENS :]

    def foresee(self, request: Request, sequence: Sequence, waiting: Iterable[Request]) -> None:
        ours = self._reusable(request)
        for other in islice(waiting, FORESEEN):
            sequence.slots.landmarks.add(PAGE_TOKENS * _common_length(ours, self._reusable(other)))

    def publish(self, request: Request) -> None:
        super().publish(request)
        if (sequence := request.sequence) is None or sequence.slots.is_draft:
            return
        slots = sequence.slots
        for length, slot in (*sorted(slots.earlier.items()), (sequence.length, slots.current)):
            if length % PAGE_TOKENS == 0 < length <= len(request.tokens):
                self._name(request, sequence, length, slot)
        if slots.earlier:
            self.states.roll_back(sequence, sequence.length)

    def extend(self, sequence: Sequence, tokens: int, is_draft: bool = False) -> bool:
        pool, current = self.slots, sequence.slots.current
        if not (is_draft or pool.available) and current in pool.names and pool.users[current] == 1:
            pool.forget(pool.names[current])  # with no free slot, drop the snapshot and update it in place
        needed = tokens if is_draft else not self.states.works_in_place(sequence)
        if needed > pool.available or not super().extend(sequence, tokens):
            return False
        if is_draft:
            self.states.plan_draft(sequence, tokens)
        else:
            self.states.plan(sequence, tokens, _stops(sequence, tokens)[: pool.available - needed])
        return True

    def _can_start_after(self, keys: list[bytes], count: int) -> bool:
        return keys[count - 1] in self.slots.named and super()._can_start_after(keys, count)

    def _name(self, request: Request, sequence: Sequence, length: int, slot: int) -> None:
        slots, count = sequence.slots, length // PAGE_TOKENS
        if (key := page_keys(request, count)[count - 1]) in self.slots.named:
            return
        self.slots.name(slot, key)
        if length not in slots.landmarks:
            if slots.passing:
                self.slots.forget(slots.passing)
            slots.passing = key


def _stops(sequence: Sequence, tokens: int) -> list[int]:
    """The lengths within a step at which a snapshot is wanted."""
    if tokens == 1:
        return []
    end = sequence.length + tokens
    wanted = {*sequence.slots.landmarks, end - end % PAGE_TOKENS}
    return sorted(length for length in wanted if sequence.length < length < end)


def _common_length(ours: list[bytes], theirs: list[bytes]) -> int:
    """A binary search: each hash covers all earlier pages, so once two lists differ they go on differing."""
    return bisect_left(range(min(len(ours), len(theirs))), True, key=lambda i: ours[i] != theirs[i])
