"""From documents to windows of tokens, of which only as many are tokenised as are needed."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from gemcut.errors import ArgumentError
from gemcut.models import chats
from gemcut.models.corpus.documents import Document

_PIECE = 1 << 15  # characters; a longer text is sampled in pieces
_SURPLUS = 4  # this many times the wanted tokens are tokenised, so that windows come from many places


@dataclass
class Reader:
    """Tokenises documents for one model. The tokenizer is loaded on first use, since token ids need none."""

    fetch_tokenizer: Callable[[], Any]
    vocabulary: int
    context: int | None

    @classmethod
    def of(cls, config: Any, fetch_tokenizer: Callable[[], Any]) -> "Reader":
        text = config.get_text_config(decoder=True)
        return cls(fetch_tokenizer, text.vocab_size, getattr(text, "max_position_embeddings", None))

    @cached_property
    def tokenizer(self) -> Any:
        return self.fetch_tokenizer()

    @cached_property
    def start(self) -> list[int]:
        """The BOS token, if the tokenizer adds one. Many models predict badly without it."""
        first = self.tokenizer("a")["input_ids"][:1]
        return first if first == [self.tokenizer.bos_token_id] else []

    def fitted(self, length: int) -> int:
        """`length`, or the model's context if that is shorter."""
        return min(length, self.context or length)

    def encode(self, document: Document, add_generation_prompt: bool = False) -> list[int]:
        content: Any = document.content
        if isinstance(content, str):
            ids = self.start + self._tokens(content, document.origin)
        elif isinstance(content[0], int):
            ids = content
        else:
            variables = {"add_generation_prompt": add_generation_prompt}
            text = chats.render(self.tokenizer, content, variables, document.origin)
            ids = self._tokens(text, document.origin)
        if ids and not 0 <= min(ids) <= max(ids) < self.vocabulary:
            raise ArgumentError(
                f"{document.origin} has token {min(ids) if min(ids) < 0 else max(ids)}, and the model's "
                f"are 0 to {self.vocabulary - 1}; use the model's own tokenizer"
            )
        return ids

    def _tokens(self, text: str, origin: str) -> list[int]:
        return chats.encode(self.tokenizer, text, origin, add_special_tokens=False)


def windows(
    documents: Sequence[Document], reader: Reader, tokens: int, length: int, seed: int
) -> list[list[int]]:
    """Cuts the data into windows, with at most `tokens` in all, spread evenly over it.

    Documents are concatenated, and cut at `length` or at the longest document's length if that is less. So
    rows of token ids of one length stay as they are. Only the last window may be shorter.
    """
    pieces = [piece for document in documents for piece in _pieces(document)]
    order, encoded, count = list(range(len(pieces))), {}, 0
    random.Random(seed).shuffle(order)
    for index in order:
        encoded[index] = reader.encode(pieces[index])
        if (count := count + len(encoded[index])) >= _SURPLUS * tokens:
            break
    length = min(reader.fitted(length), tokens, max(map(len, encoded.values())))
    start = [] if all(map(_is_ids, pieces)) else reader.start
    cut = list(_packed((encoded[index] for index in sorted(encoded)), max(length, 2), start))
    if not cut:
        raise ArgumentError(f"the data has only {count} token, and a model reads at least two; give more")
    if sum(map(len, cut)) <= tokens:
        return cut
    full = [window for window in cut if len(window) == len(cut[0])]
    wanted = min(len(full), tokens // len(cut[0]))
    return [full[index * len(full) // wanted] for index in range(wanted)]


def _is_ids(document: Document) -> bool:
    return isinstance(document.content[0], int)


def _pieces(document: Document) -> Iterator[Document]:
    text, first = document.content, 0
    if not isinstance(text, str):
        yield document
        return
    while first < len(text):
        end = first + _PIECE
        if end < len(text):
            end = text.rfind("\n", first + _PIECE // 2, end) + 1 or end
        yield Document(text[first:end], document.origin)
        first = end


def _packed(rows: Iterator[list[int]], length: int, start: list[int]) -> Iterator[list[int]]:
    window: list[int] = []
    for row in rows:
        taken = 0
        while taken < len(row):
            if taken and not window:
                window = list(start)
            room = length - len(window)
            window += row[taken : taken + room]
            taken += room
            if len(window) == length:
                yield window
                window = []
    if len(window) > 1:
        yield window
