"""From the engine's answers to OpenAI's choices, piece by piece. A whole reply is its pieces joined."""

from functools import lru_cache
from typing import Any

from gemcut.engine.request import Completion
from gemcut.serving.messages import MessageReader, Reading

LEAST_LOGPROB = -9999.0  # OpenAI's, since JSON has no infinity
Choice = dict[str, Any]


class Spelling:
    """Decodes single tokens, for `logprobs`."""

    def __init__(self, tokenizer: Any) -> None:
        # After another token, since some tokenizers drop the space that begins a text.
        anchor = tokenizer.encode("a", add_special_tokens=False)
        skipped, self.decode = len(tokenizer.decode(anchor)), tokenizer.decode
        self.of = lru_cache(1 << 16)(lambda token: tokenizer.decode([*anchor, token])[skipped:])


class ChatChoice:
    KINDS = "chatcmpl", "chat.completion", "chat.completion.chunk"  # of the id, the reply and a piece

    def __init__(self, index: int, spelling: Spelling, reading: Reading) -> None:
        self._index, self._spelling, self._reader = index, spelling, MessageReader(reading)
        self._opening = {"role": "assistant", "content": ""}

    def piece(self, piece: Completion) -> Choice | None:
        reason, logprobs = piece.finish_reason, None
        delta, self._opening = self._opening | self._reader.read(piece.text or "", reason is not None), {}
        if piece.logprobs is not None:
            tops = piece.top_logprobs or [{}] * len(piece.tokens)
            entries = [
                self._entry(token, logprob) | {"top_logprobs": [self._entry(*other) for other in top.items()]}
                for token, logprob, top in zip(piece.tokens, piece.logprobs, tops, strict=True)
            ]
            logprobs = {"content": entries}
        if not (delta or logprobs or reason):
            return None
        reason = "tool_calls" if reason == "stop" and self._reader.calls else reason
        return {"index": self._index, "delta": delta, "logprobs": logprobs, "finish_reason": reason}

    @staticmethod
    def whole(joined: Choice) -> Choice:
        message = joined.pop("delta")
        for call in message.get("tool_calls", ()):
            del call["index"]
        if "tool_calls" in message:
            message["content"] = message["content"] or None
        return joined | {"message": message}

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        text = self._spelling.of(token)
        octets = None if "\ufffd" in text else list(text.encode())
        return {"token": text, "logprob": _finite(logprob), "bytes": octets}


class TextChoice:
    KINDS = "cmpl", "text_completion", "text_completion"

    def __init__(self, index: int, spelling: Spelling, prompt: str | list[int], echo: bool) -> None:
        self._index, self._spelling, self._prompt, self._echo = index, spelling, prompt, echo
        self._offset = 0

    def piece(self, piece: Completion) -> Choice | None:
        text, tokens, prompt = piece.text or "", piece.tokens, self._prompt
        scores: list[Any] = piece.logprobs or []
        tops: list[Any] = piece.top_logprobs or [{}] * len(tokens)
        if self._echo:
            self._echo, tokens = False, piece.prompt + tokens
            text = (prompt if isinstance(prompt, str) else self._spelling.decode(prompt)) + text
            scores = (piece.prompt_logprobs or []) + scores
            tops = (piece.prompt_top_logprobs or [None, *[{}] * (len(piece.prompt) - 1)]) + tops
        logprobs = None if piece.logprobs is None else self._logprobs(tokens, scores, tops)
        if not (text or logprobs or piece.finish_reason):
            return None
        return {
            "index": self._index,
            "text": text,
            "logprobs": logprobs,
            "finish_reason": piece.finish_reason,
        }

    @staticmethod
    def whole(joined: Choice) -> Choice:
        return joined

    def _logprobs(self, tokens: list[int], scores: list, tops: list) -> dict[str, list]:
        spell, offsets = self._spelling.of, []
        for token in tokens:
            offsets.append(self._offset)
            self._offset += len(spell(token))
        return {
            "tokens": [spell(token) for token in tokens],
            "token_logprobs": [score and _finite(score) for score in scores],
            "top_logprobs": [top and self._by_text(top) for top in tops],
            "text_offset": offsets,
        }

    def _by_text(self, top: dict[int, float]) -> dict[str, float]:
        """Keys the log-probabilities by text. Of tokens with the same text, the likeliest is kept."""
        found: dict[str, float] = {}
        for token, logprob in top.items():
            found.setdefault(self._spelling.of(token), _finite(logprob))
        return found


def join(whole: dict[str, Any], piece: dict[str, Any]) -> None:
    """Appends a piece's texts and lists to those so far."""
    for key, value in piece.items():
        if isinstance(value, dict):
            join(whole.setdefault(key, {}), value)
        elif isinstance(value, str | list) and whole.get(key) is not None:
            whole[key] += value
        else:
            whole[key] = value


def usage(answers: list[Completion], n: int) -> dict[str, Any]:
    """A prompt counts once, however many choices it has."""
    prompt, new = sum(len(one.prompt) for one in answers[::n]), sum(len(one.tokens) for one in answers)
    details = {"cached_tokens": sum(one.cached_tokens for one in answers[::n])}
    counts = {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}
    return counts | {"prompt_tokens_details": details}


def _finite(logprob: float) -> float:
    return logprob if logprob > LEAST_LOGPROB else LEAST_LOGPROB
