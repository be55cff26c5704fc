"""From prompts to tokens, and from an answer's tokens to text as they come."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gemcut.errors import ArgumentError

_PRIMING_TOKENS = 4  # of the prompt, since a token's leading space depends on what precedes it
_INCOMPLETE = "\ufffd"  # what part of a character decodes to


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def token_ids(prompt: Any, tokenizer: Any, vocabulary: int) -> list[int]:
    """Of a text, a chat, or token ids in a list, an array or a tensor."""
    if isinstance(prompt, str) or is_chat(prompt):
        if tokenizer is None:
            raise ArgumentError("the engine has no tokenizer; pass `tokenizer=` to it, or give token ids")
        is_text = isinstance(prompt, str)
        prompt = encode(tokenizer, prompt) if is_text else encode(tokenizer, render(tokenizer, prompt), False)
    try:
        ids = np.asarray(prompt.tolist() if hasattr(prompt, "tolist") else prompt)
    except ValueError:  # ragged
        ids = np.asarray(None)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise ArgumentError(f"a prompt is a text, a chat or a list of token ids, not {prompt!r:.80}")
    if not ids.size:
        raise ArgumentError("the prompt is empty; give it at least one token")
    if (strays := ids[(ids < 0) | (ids >= vocabulary)]).size:
        raise ArgumentError(
            f"the prompt has token {strays[0]}, and the model's are 0 to {vocabulary - 1}; "
            "use the model's own tokenizer"
        )
    return ids.tolist()


def render(tokenizer: Any, messages: Sequence[Mapping], **options: Any) -> str:
    """A chat as the text that the model continues."""
    if not tokenizer.chat_template:
        raise ArgumentError("the tokenizer has no chat template; give plain text, or use a chat model")
    try:
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **options)
    except Exception as error:  # a template may raise what it likes
        raise ArgumentError(f"the model's chat template refuses these messages ({error!s:.300})") from error


def encode(tokenizer: Any, text: str, add_special_tokens: bool = True) -> list[int]:
    try:
        text.encode()
    except UnicodeError:
        raise ArgumentError("the prompt is not valid UTF-8; it holds half of a surrogate pair") from None
    return list(tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"])


class Detokenizer:
    """Holds back part of a character, and whatever may turn out to begin a stop string."""

    def __init__(self, tokenizer: Any, prompt: list[int], stops: Sequence[str], skip_special: bool) -> None:
        # Straight to the Rust tokenizer where there is one, which is ten times quicker for a few tokens.
        self._tokenizer, self._skip_special = getattr(tokenizer, "backend_tokenizer", tokenizer), skip_special
        self._stops, self._held, self.is_stopped = stops, "", False
        self._settle(prompt[-_PRIMING_TOKENS:])
        if self._settled.endswith(_INCOMPLETE):
            self._settle([])

    def push(self, token: int) -> str:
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
        return "" if self.is_stopped else self._held + self._unsettled()

    def _cut(self, text: str) -> str | None:
        """What precedes the first stop string, if there is one."""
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
    """Where the longest end of the text that begins `stop` starts."""
    place = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while place >= 0 and not stop.startswith(text[place:]):
        place = text.find(stop[0], place + 1)
    return place if place >= 0 else len(text)
