"""The paged KV cache. Layers with the same window form a group, and share each sequence's page table.

A hybrid model, which has recurrent layers beside attention, keeps their states in one more pool (states.py).
"""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gemcut.backend.torch.ops import pages as paging
from gemcut.backend.torch.ops.latent import Latents
from gemcut.backend.torch.ops.recurrent import RecurrentState
from gemcut.core.abi import PAGE_TOKENS
from gemcut.engine.states import Slots, States
from gemcut.formats.tiles import ceil_div

GROWTH = 4  # a full pool grows by one part in this many


@dataclass(frozen=True)
class KeysAndValues:
    """What an attention layer declares that it caches."""

    key_heads: int
    head_size: int
    window: int | None

    @property
    def head_sizes(self) -> tuple[int, int]:
        """Of keys and of values."""
        return self.head_size, self.head_size

    @property
    def page_shape(self) -> tuple[int, ...]:
        return paging.page_shape(self.key_heads, self.head_size)

    def write(self, pages: Tensor, page: Tensor, place: Tensor, half: int, heads: Tensor) -> None:
        paging.write(pages, page, place, half, heads)

    def read(self, pages: Tensor, page: Tensor, place: Tensor, half: int) -> Tensor:
        return paging.read(pages, page, place, half, self.head_size, pages.dtype)


Tokens = KeysAndValues | Latents  # what is kept for each token, in pages
Cached = Tokens | RecurrentState | None  # by one block


def paged(layers: list[Cached]) -> dict[int, Tokens]:
    return {index: layer for index, layer in enumerate(layers) if isinstance(layer, Tokens)}


def recurrent(layers: list[Cached]) -> dict[int, RecurrentState]:
    return {index: layer for index, layer in enumerate(layers) if isinstance(layer, RecurrentState)}


class Table:
    """One sequence's pages in one group."""

    def __init__(self, first: int = 0, pages: Iterable[int] = ()) -> None:
        self.first = first  # how many earlier pages have left the window, and are gone
        self.pages = array("i", pages)


@dataclass
class Sequence:
    length: int  # tokens so far
    tables: list[Table]  # one for each group
    slots: Slots = field(default_factory=Slots)


class Pool:
    """A group's pages. A page number stands for one page in each of the group's layers."""

    def __init__(self, window: int | None) -> None:
        self.window = window
        self.layers: dict[int, Tensor] = {}
        self.users: list[int] = []  # how many sequences hold each page
        self.free: list[int] = []
        self.resizes = 0

    def first_page(self, length: int) -> int:
        """The first page that a token after `length` others can see."""
        return max(0, length + 1 - self.window) // PAGE_TOKENS if self.window else 0

    def take(self, count: int) -> list[int]:
        if (missing := count - len(self.free)) > 0:
            self.grow(missing, len(self.users) // GROWTH)
        pages = [self.free.pop() for _ in range(count)]
        self.share(pages)
        return pages

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.users[page] += 1

    def is_private(self, page: int) -> bool:
        """Whether only one sequence holds it, and so may overwrite it."""
        return self.users[page] == 1

    def give_back(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.users[page] -= 1
            if self.users[page] == 0:
                self.free.append(page)

    def clear(self) -> None:
        """Frees every page, whoever holds it."""
        self.users, self.free = [0] * len(self.users), list(reversed(range(len(self.users))))

    def grow(self, needed: int, spare: int = 0) -> None:
        """Adds `needed` pages, and `spare` more if there is memory for them."""
        old = len(self.users)
        try:
            self._resize(old + needed + spare)
        except torch.OutOfMemoryError:
            if not spare:
                raise
            self._resize(old)
            return self.grow(needed)
        self.free[:0] = reversed(range(old, old + needed + spare))
        self.users += [0] * (needed + spare)

    @torch.inference_mode(False)  # a tensor made in inference mode could not be written outside it
    def _resize(self, count: int) -> None:
        """One layer at a time, so that the old and the new pool are never both in memory."""
        used, self.resizes = len(self.users), self.resizes + 1
        for index, old in self.layers.items():
            if len(old) != count:
                new = old.new_empty(count, *old.shape[1:])
                if used:
                    new[:used] = old[:used]
                self.layers[index] = new


class PagedCache:
    POOL = Pool

    def __init__(
        self, layers: list[Cached], dtype: torch.dtype, device: torch.device, keeps_all: bool = False
    ) -> None:
        """`dtype` may be E4M3. With `keeps_all`, pages stay after they have left a layer's window."""
        self.dtype, self.device, self.layers = dtype, device, layers
        self.paged, self.recurrent = paged(layers), recurrent(layers)
        windows = list(dict.fromkeys(layer.window for layer in self.paged.values()))
        self.groups = {index: windows.index(layer.window) for index, layer in self.paged.items()}
        self.pools = [self.POOL(None if keeps_all else window) for window in windows]
        empty = {
            layer: torch.empty(0, *layer.page_shape, dtype=dtype, device=device)
            for layer in set(self.paged.values())
        }
        for index, layer in self.paged.items():
            self.pools[self.groups[index]].layers[index] = empty[layer]
        self.slots = self.POOL(None)
        for index, state in self.recurrent.items():
            self.slots.layers[index] = torch.empty(0, state.floats, dtype=torch.float32, device=device)
        self.states = States(self.slots) if self.recurrent else None
        self._addresses: tuple[int, bytes] = -1, b""

    def pages(self, layer: int) -> Tensor:
        return self.pools[self.groups[layer]].layers[layer]

    def addresses(self) -> bytes:
        """Of each layer's pages or slots, as int64."""
        pools = *self.pools, self.slots
        if (resizes := sum(pool.resizes for pool in pools)) != self._addresses[0]:
            found = {index: tensor.data_ptr() for pool in pools for index, tensor in pool.layers.items()}
            self._addresses = (
                resizes,
                array("q", [found.get(i, 0) for i in range(len(self.layers))]).tobytes(),
            )
        return self._addresses[1]

    def reserve(self, lengths: list[int], copies: int, spare: int, step_tokens: int) -> None:
        """Makes room for prompts of these lengths, each forked into `copies` that grow by `spare` tokens."""
        for pool in self.pools:
            needed, wanted = (
                _pages_for(lengths, copies, more, pool.window, step_tokens) for more in (0, spare)
            )
            pool.grow(needed, wanted - needed)

    def open(self, length: int = 0) -> Sequence:
        """A new sequence of `length` tokens. The caller fills in their keys and values, within the window."""
        sequence = Sequence(length, [Table(pool.first_page(length)) for pool in self.pools])
        self.make_room(sequence, 0)
        return sequence

    def make_room(self, sequence: Sequence, tokens: int) -> None:
        """Gives it pages for that many more tokens, and frees those that have left a sliding window."""
        end = ceil_div(sequence.length + tokens, PAGE_TOKENS)
        self.trim(sequence)
        for pool, table in zip(self.pools, sequence.tables, strict=True):
            if (missing := end - table.first - len(table.pages)) > 0:
                table.pages.extend(pool.take(missing))

    def trim(self, sequence: Sequence) -> None:
        """Frees the pages that have left a window."""
        for pool, table in zip(self.pools, sequence.tables, strict=True):
            if pool.window and (gone := pool.first_page(sequence.length) - table.first) > 0:
                pool.give_back(table.pages[:gone])
                del table.pages[:gone]
                table.first += gone

    def fork(self, sequences: list[Sequence], copies: int) -> list[Sequence]:
        """Each sequence, followed by `copies - 1` new ones that share its full pages and copy its last."""
        twins = {id(one): [Sequence(one.length, []) for _ in range(copies - 1)] for one in sequences}
        for group, pool in enumerate(self.pools):
            sources: list[int] = []
            targets: list[int] = []
            for sequence in sequences:
                table = sequence.tables[group]
                full = sequence.length // PAGE_TOKENS - table.first
                for twin in twins[id(sequence)]:
                    pool.share(table.pages[:full])
                    own = pool.take(len(table.pages) - full)
                    twin.tables.append(Table(table.first, [*table.pages[:full], *own]))
                    sources += table.pages[full:]
                    targets += own
            if sources:
                source, target = torch.tensor([sources, targets], device=self.device)
                for pages in pool.layers.values():
                    pages.view(torch.uint8)[target] = pages.view(torch.uint8)[source]
        if self.states:
            for sequence in sequences:
                for twin in twins[id(sequence)]:
                    self.states.start_from(twin, sequence.slots.current)
        return [one for sequence in sequences for one in (sequence, *twins[id(sequence)])]

    def roll_back(self, sequence: Sequence, length: int) -> None:
        """Takes back its last tokens, whose keys and values the next step overwrites."""
        if self.states:
            self.states.roll_back(sequence, length)
        sequence.length = length

    def close(self, sequence: Sequence) -> None:
        for pool, table in zip(self.pools, sequence.tables, strict=True):
            pool.give_back(table.pages)
        sequence.tables = []
        if self.states:
            self.states.close(sequence)

    def clear(self) -> None:
        """Frees every page. No sequence may be used again."""
        for pool in (*self.pools, self.slots):
            pool.clear()


def window_pages(window: int, sequences: int, step_tokens: int) -> int:
    """The most that a sliding layer holds: windows that straddle a page at each end, and a step's tokens."""
    return sequences * (window // PAGE_TOKENS + 2) + ceil_div(step_tokens, PAGE_TOKENS)


def _pages_for(lengths: list[int], copies: int, more: int, window: int | None, step_tokens: int) -> int:
    def with_forks(length: int) -> int:
        shared = length // PAGE_TOKENS
        return shared + copies * (ceil_div(length + more, PAGE_TOKENS) - shared)

    whole = sum(map(with_forks, lengths))
    if window is None:
        return whole
    return min(whole, window_pages(window, len(lengths) * copies, step_tokens))
