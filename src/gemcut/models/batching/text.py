"""Incremental detokenisation: turns an answer's tokens into text as they come, and finds stop strings."""

from collections.abc import Sequence
from typing import Any

_PRIMING_TOKENS = 4  # of the prompt, since a token's leading space depends on what precedes it
_INCOMPLETE = "\ufffd"  # what part of a character decodes to


class Detokenizer:
    """Decodes one answer. It holds back an incomplete character, and text that may begin a stop string."""

    def __init__(self, tokenizer: Any, prompt: list[int], stops: Sequence[str], skip_special: bool) -> None:
        # Straight to the Rust tokenizer where there is one, which is ten times quicker for a few tokens.
        self._tokenizer, self._skip_special = getattr(tokenizer, "backend_tokenizer", tokenizer), skip_special
        self._stops, self._held, self.is_stopped = stops, "", False
        self._settle(prompt[-_PRIMING_TOKENS:])
        if self._settled.endswith(_INCOMPLETE):
            self._settle([])

    def push(self, token: int) -> str:
        """Takes the next token, and returns the text that is now final."""
        self._new.append(token)
        text = self._unsettled()
        if not text or text.endswith(_INCOMPLETE):
            # One token may finish a stop string and begin a character.
            return self._cut(self._held + text.rstrip(_INCOMPLETE)) or ""
        self._settle(self._new)
        if not self._stops:
            return text
        text = self._held + text
        if (last := self._cut(text)) is not None:
            return last
        end = min(_start_of_overlap(text, stop) for stop in self._stops)
        self._held = text[end:]
        return text[:end]

    def rest(self) -> str:
        """The text that was still held back when the answer ended."""
        return "" if self.is_stopped else self._held + self._unsettled()

    def _cut(self, text: str) -> str | None:
        """The text before the first stop string, or None if it has none."""
        found = [place for stop in self._stops if (place := text.find(stop)) >= 0]
        self.is_stopped = bool(found)
        return text[: min(found)] if found else None

    def _settle(self, tokens: list[int]) -> None:
        self._old, self._settled = tokens, self._decode(tokens)
        self._new: list[int] = []

    def _unsettled(self) -> str:
        return self._decode(self._old + self._new)[len(self._settled) :]

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=self._skip_special)


def _start_of_overlap(text: str, stop: str) -> int:
    """The start of the text's longest suffix that is a prefix of `stop`; the text's length if none is."""
    place = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while place >= 0 and not stop.startswith(text[place:]):
        place = text.find(stop[0], place + 1)
    return place if place >= 0 else len(text)
