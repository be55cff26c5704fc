"""A paged cache of fixed size, with prefix caching.

A full page is named by a hash of all the tokens up to its end. When nobody holds it, it keeps that name and
its contents until its room is needed, so a later request that begins with the same tokens takes it as it is.

The scheduler knows a cache only by the methods of `PrefixCache`. snapshots.py has the same for hybrids.
"""

from collections import OrderedDict
from collections.abc import Iterable
from hashlib import sha256

import torch

from gemcut.core.abi import PAGE_TOKENS
from gemcut.engine.cache import Cached, PagedCache, Pool, Sequence, Table, window_pages
from gemcut.engine.request import Request
from gemcut.formats.tiles import ceil_div


class NamedPool(Pool):
    """Each page is in one of three places: a sequence's table, `free`, or `idle`."""

    def __init__(self, window: int | None) -> None:
        super().__init__(window)
        self.named: dict[bytes, int] = {}
        self.names: dict[int, bytes] = {}
        self.idle: OrderedDict[int, None] = OrderedDict()  # named and not held, in LRU order

    @property
    def available(self) -> int:
        return len(self.free) + len(self.idle)

    def take(self, count: int) -> list[int]:
        assert count <= self.available, "the scheduler asks first"
        while len(self.free) < count:
            page, _ = self.idle.popitem(last=False)
            del self.named[self.names.pop(page)]
            self.free.append(page)
        return super().take(count)

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.users[page] += 1
            self.idle.pop(page, None)

    def give_back(self, pages: Iterable[int]) -> None:
        for page in reversed(list(pages)):  # a text's end is evicted before its beginning
            self.users[page] -= 1
            if self.users[page] == 0 and page in self.names:
                self.idle[page] = None
            elif self.users[page] == 0:
                self.free.append(page)

    def name(self, page: int, key: bytes) -> None:
        if key not in self.named:
            self.named[key], self.names[page] = page, key

    def forget(self, key: bytes) -> None:
        if (page := self.named.pop(key, None)) is not None:
            del self.names[page]
            if page in self.idle:
                del self.idle[page]
                self.free.append(page)

    def is_private(self, page: int) -> bool:
        return super().is_private(page) and page not in self.names

    def clear(self) -> None:
        super().clear()
        self.named, self.names, self.idle = {}, {}, OrderedDict()


class PrefixCache(PagedCache):
    POOL = NamedPool
    pools: list[NamedPool]  # type: ignore[assignment]
    slots: NamedPool

    def __init__(
        self,
        layers: list[Cached],
        dtype: torch.dtype,
        device: torch.device,
        pages: dict[int | None, int],
        shares: bool = True,
    ) -> None:
        """`pages` has each pool's size, by its window. `shares=False` turns prefix caching off."""
        super().__init__(layers, dtype, device)
        self._shares = shares
        for pool in self.pools:
            pool.grow(pages[pool.window])

    def resume(self, request: Request) -> Sequence:
        """A new sequence, which starts with the longest cached prefix of the request's tokens."""
        keys = self._reusable(request)
        count = self._pages_here(keys)
        while count and not self._can_start_after(keys, count):
            count -= 1
        sequence = Sequence(count * PAGE_TOKENS, [])
        for pool in self.pools:
            first = pool.first_page(sequence.length)
            sequence.tables.append(table := Table(first, (pool.named[key] for key in keys[first:count])))
            pool.share(table.pages)
        request.published = count
        return sequence

    def coming(self, request: Request, length: int) -> list[bytes]:
        """The hashes that a running prefill will `publish` next. Prompts that share them wait for it."""
        return self.awaited(request, length)

    def awaited(self, request: Request, length: int) -> list[bytes]:
        """The hashes that would give a waiting prompt a longer cached prefix than `length`."""
        page = length // PAGE_TOKENS
        return self._reusable(request)[page : page + 1]

    def foresee(self, request: Request, sequence: Sequence, waiting: Iterable[Request]) -> None:
        """Called before a prefill, so that a hybrid can plan snapshots for the prompts behind it."""

    def publish(self, request: Request) -> None:
        """Offers the request's full pages to later prompts, as far as the host has read their tokens."""
        sequence = request.sequence
        if sequence is None or not self._shares:
            return
        full = min(sequence.length, len(request.tokens)) // PAGE_TOKENS
        if full > request.published:
            keys = page_keys(request, full)
            for pool, table in zip(self.pools, sequence.tables, strict=True):
                for index in range(max(request.published, table.first), full):
                    pool.name(table.pages[index - table.first], keys[index])
            request.published = full

    def can_hold(self, sequence: Sequence, tokens: int, step_tokens: int, spare: int = 0) -> bool:
        """Whether it could grow by `tokens`, a step at a time, and leave `spare` pages."""
        end = ceil_div(sequence.length + tokens, PAGE_TOKENS)
        for pool, table in zip(self.pools, sequence.tables, strict=True):
            most = end - table.first
            if pool.window:
                most = min(most, window_pages(pool.window, 1, step_tokens))
            if most - len(table.pages) + spare > pool.available:
                return False
        return True

    def extend(self, sequence: Sequence, tokens: int, is_draft: bool = False) -> bool:
        """Makes room for one step's tokens, or returns False. A draft's tokens may be rolled back."""
        if tokens <= -sequence.length % PAGE_TOKENS:  # they fit its last page
            return True
        self.trim(sequence)
        if fits := self.can_hold(sequence, tokens, tokens):
            self.make_room(sequence, tokens)
        return fits

    def _reusable(self, request: Request) -> list[bytes]:
        """The hashes of the pages that it may take from the cache: those before the first logits it needs."""
        needed = len(request.tokens) - 1 if request.unscored is None else request.unscored
        count = needed // PAGE_TOKENS if self._shares else 0
        return page_keys(request, count)[:count]

    def _pages_here(self, keys: list[bytes]) -> int:
        count = len(keys)
        for pool in self.pools:
            if pool.window is None:
                count = next((i for i in range(count) if keys[i] not in pool.named), count)
        return count

    def _can_start_after(self, keys: list[bytes], count: int) -> bool:
        """Whether the sliding layers still have their window's pages for a prefix of `count` pages."""
        return all(
            keys[index] in pool.named
            for pool in self.pools
            if pool.window
            for index in reversed(range(pool.first_page(count * PAGE_TOKENS), count))
        )


def page_keys(request: Request, count: int) -> list[bytes]:
    """The hashes of at least its first `count` pages. SHA-256, since a collision would leak a text."""
    keys = request.keys
    for page in range(len(keys), count):
        tokens = request.tokens[page * PAGE_TOKENS : (page + 1) * PAGE_TOKENS]
        keys.append(sha256((keys[-1] if keys else b"") + tokens.tobytes()).digest())
    return keys
