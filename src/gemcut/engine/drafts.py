"""Speculative decoding: guesses at a text's next tokens, which one step of the model checks together.

A guess is kept only if it is the very token that the sampler draws there. So drafts change how many steps an
answer takes, and never its distribution.
"""

from array import array
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from gemcut.core.abi import PAGE_TOKENS
from gemcut.engine import scheduler
from gemcut.engine.cache import PagedCache, Sequence
from gemcut.engine.draws import Drawer, indices
from gemcut.engine.request import Request
from gemcut.engine.runner import Runner
from gemcut.formats.tiles import ceil_div

MOST_SEQUENCES = 32  # with more, the GPU is busy enough that drafted rows are no longer almost free
LONGEST_PAUSE = 32  # steps
NGRAM = 3


def look_up(tokens: array, count: int, ngram: int = NGRAM) -> list[int]:
    """Prompt lookup: what followed the latest earlier occurrence of the text's last two or more tokens."""
    text, size = tokens.tobytes(), tokens.itemsize
    for length in range(min(ngram, len(tokens) - 1), min(ngram, 2) - 1, -1):
        tail, end = text[-length * size :], len(text) - size
        while (found := text.rfind(tail, 0, end)) > 0 and found % size:  # it straddles tokens
            end = found + len(tail) - 1
        if found >= 0:
            following = tokens[found // size + length :][:count].tolist()
            return (following * ceil_div(count, len(following)))[:count]  # repeats a match that is too short
    return []


class Backoff:
    """Exponential backoff: each draft whose first token is rejected doubles the pause before the next."""

    def __init__(self) -> None:
        self.pause = self._next_pause = 0

    def allows(self) -> bool:
        """Asked once a step."""
        self.pause -= (paused := self.pause > 0)
        return not paused

    def judge(self, accepted: int) -> None:
        self.pause = 0 if accepted else self._next_pause
        self._next_pause = 0 if accepted else min(max(1, 2 * self.pause), LONGEST_PAUSE)


class Assistant:
    """A small model that drafts, with a cache of its own for each text."""

    def __init__(self, runner: Runner, vocabulary: int, pages: int | None = None, slots: int = 0) -> None:
        """`vocabulary` is the large model's. Without `pages` the cache grows as needed, slots too."""
        network, self._device = runner.network, runner.graphs.device
        self._runner, self._vocabulary, self._is_fixed = runner, vocabulary, pages is not None
        self._embeddings = network.embedding.weight.shape[0]  # type: ignore[index]
        # Sliding layers keep all their pages, since a missed draft moves the window back.
        self.cache = PagedCache(network.cached, network.dtype, self._device, keeps_all=True)
        for pool in self.cache.pools:
            pool.grow(pages or 0)
        self.cache.slots.grow(slots)
        # Each text's sequence, how many tokens it had at its last draft, and that draft.
        self._texts: dict[Hashable, tuple[Sequence, int, list[int]]] = {}

    def draft(
        self, texts: dict[Any, array], count: int, choose: Callable[[Tensor, list, int], Tensor]
    ) -> dict[Any, list[int]]:
        """`count` tokens for each text that has room. `choose` gets logits, their keys and the round."""
        sequences: dict[Any, Sequence] = {}
        for key, text in texts.items():
            if sequence := self._open(key, text, count, len(sequences)):
                sequences[key] = sequence
        if not sequences:
            return {}
        keys, owners = list(sequences), list(sequences.values())
        missing = [texts[key][sequence.length :] for key, sequence in sequences.items()]
        tokens, waiting, drafts = indices(np.concatenate(missing), self._device), list(map(len, missing)), []
        for index in range(count):
            if index and self.cache.states:
                for owner in owners:
                    self.cache.states.keep(owner)
            logits = self._run(owners, waiting, tokens.clamp(max=self._embeddings - 1))
            if extra := self._vocabulary - logits.shape[1]:  # the two may pad their vocabularies differently
                logits = pad(logits, (0, extra), value=-torch.inf)
            tokens, waiting = choose(logits, keys, index), [1] * len(keys)
            drafts.append(tokens)
        found = dict(zip(keys, torch.stack(drafts, 1).tolist(), strict=True))
        for key, draft in found.items():
            self._texts[key] = sequences[key], len(texts[key]), draft
        return found

    def forget(self, key: Hashable) -> None:
        if held := self._texts.pop(key, None):
            self.cache.close(held[0])

    def clear(self) -> None:
        self._texts.clear()
        self.cache.clear()

    def _open(self, key: Hashable, text: array, count: int, others: int) -> Sequence | None:
        """The text's sequence, less its rejected draft tokens and with room for a draft; None if no room."""
        sequence, length, draft = self._texts.get(key) or (self.cache.open(), 0, [])
        for guess, token in zip(draft, text[length:], strict=False):
            if guess != token:
                break
            length += 1
        length, states = min(sequence.length, length, len(text) - 1), self.cache.states
        if states and not states.has(sequence, length):  # the text has not grown
            self.forget(key)
            sequence, length = self.cache.open(), 0
        self.cache.roll_back(sequence, length)
        pages = ceil_div(len(text) + count, PAGE_TOKENS) - len(sequence.tables[0].pages)
        slots = (others + 1) * count if states else 0
        if self._is_fixed and (pages > len(self.cache.pools[0].free) or slots > len(self.cache.slots.free)):
            self.forget(key)
            return None
        self.cache.make_room(sequence, len(text) + count - sequence.length)
        return sequence

    def _run(self, sequences: list[Sequence], waiting: list[int], tokens: Tensor) -> Tensor:
        lasts, end = [], 0
        for chunks in scheduler.steps(waiting, scheduler.STEP_TOKENS):
            step = [(sequences[chunk.sequence], chunk.tokens) for chunk in chunks]
            positions = np.concatenate([np.arange(one.length, one.length + count) for one, count in step])
            hidden = self._runner.run(
                self.cache, step, tokens[end : (end := end + len(positions))], positions
            )
            if len(hidden) > len(chunks) or end < len(tokens):
                ends = np.cumsum([chunk.tokens for chunk in chunks if chunk.is_last], dtype=np.int64)
                hidden = hidden[indices(ends - 1, self._device)]
            lasts.append(hidden)
        return self._runner.network.logits(lasts[0] if len(lasts) == 1 else torch.cat(lasts))


class Speculation:
    """Gives running requests their drafts, from an assistant or else by prompt lookup."""

    def __init__(self, count: int, drawer: Drawer, assistant: Assistant | None = None) -> None:
        self._count, self._drawer, self._assistant = count, drawer, assistant
        self._backoffs: dict[Request, Backoff] = {}

    def needs_newest(self, running: list[Request]) -> bool:
        """Whether `propose` must wait for the tokens in flight. Prompt lookup guesses those too."""
        return bool(self._assistant) and any(not backoff.pause for _, backoff in self._decoding(running))

    def propose(self, running: list[Request]) -> None:
        chosen = [request for request, backoff in self._decoding(running) if backoff.allows()]
        if self._assistant is None:
            for request in chosen:
                unread = request.pending is not None
                request.draft = look_up(request.tokens, self._count + unread)[unread:]
            return
        # A seed gives the assistant and the model the same noise, so that more drafts are accepted.
        for request in chosen:
            if request.seed is None and request.options.draws:
                request.seed = int(torch.randint(1 << 62, (), device="cpu"))
        texts = {request: request.tokens for request in chosen}
        for request, draft in self._assistant.draft(texts, self._count, self._choose).items():
            request.draft = draft

    def judge(self, request: Request, accepted: int) -> None:
        self._backoffs[request].judge(accepted)

    def forget(self, request: Request) -> None:
        self._backoffs.pop(request, None)
        if self._assistant:
            self._assistant.forget(request)

    def clear(self) -> None:
        self._backoffs.clear()
        if self._assistant:
            self._assistant.clear()

    def _choose(self, logits: Tensor, requests: list[Request], index: int) -> Tensor:
        return self._drawer.draw(logits, [(request, len(request.tokens) + index) for request in requests])

    def _decoding(self, running: list[Request]) -> list[tuple[Request, Backoff]]:
        if len(running) > MOST_SEQUENCES:
            return []
        return [
            (request, self._backoffs.setdefault(request, Backoff()))
            for request in running
            if request.sequence
            and request.sequence.length >= max(len(request.answer.prompt), len(request.tokens) - 1)
            and len(request.tokens) + 1 < request.limit
            and not request.constraint
        ]
