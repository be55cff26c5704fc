"""One request on its way through the engine, and the answer that its caller sees."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from gemcut.engine.cache import Sequence
from gemcut.engine.options import Options


@dataclass
class Completion:
    """An answer. Until it has a `finish_reason` it only grows, so another thread may read it meanwhile."""

    prompt: list[int] = field(default_factory=list, repr=False)
    tokens: list[int] = field(default_factory=list)  # the new ones, with any that ended the answer
    text: str | None = None  # if the engine has a tokenizer
    finish_reason: str | None = None  # "stop", "length", "cancelled" or "error"
    error: str | None = None
    # Of the model's own distribution, before penalties and temperature. Each is None unless asked for.
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None
    prompt_logprobs: list[float | None] | None = None  # the first token has none
    prompt_top_logprobs: list[dict[int, float] | None] | None = None
    cached_tokens: int = 0  # of the prompt, which were not computed again


class Cursor:
    """Reads a growing answer piece by piece, from any thread."""

    def __init__(self, whole: Completion) -> None:
        self.whole, self.is_done = whole, False
        self._tokens = self._characters = 0

    def read(self) -> Completion | None:
        """What has come since the last piece, if anything."""
        whole = self.whole
        # In the reverse of the order in which `Request` writes them, so that nothing is missed.
        reason, text, count = whole.finish_reason, whole.text, len(whole.tokens)
        if self.is_done or (count == self._tokens and reason is None):
            return None
        new, piece = slice(self._tokens, count), Completion(**vars(whole))
        piece.tokens, piece.finish_reason = whole.tokens[new], reason
        piece.logprobs = whole.logprobs and whole.logprobs[new]
        piece.top_logprobs = whole.top_logprobs and whole.top_logprobs[new]
        piece.text = text and text[self._characters :]
        self._tokens, self._characters, self.is_done = count, len(text or ""), reason is not None
        return piece


class Score(NamedTuple):
    logprob: float
    top: dict[int, float]


class Text(Protocol):
    is_stopped: bool  # by a stop string

    def push(self, token: int) -> str:
        """The new text that is final. Part of a character, or of a possible stop string, is held back."""

    def rest(self) -> str:
        """What was held back when the answer ended."""


class Constraint(Protocol):
    def allowed(self) -> bytes:
        """A bit mask over the vocabulary, with token 0 in the lowest bit."""

    def push(self, token: int) -> str | None:
        """Advances by a token. Returns an error message if the answer cannot go on."""


class Request:
    def __init__(
        self, prompt: list[int], options: Options, context: int, eos_tokens: Iterable[int] = ()
    ) -> None:
        self.options, self.sampling, self.seed = options, options.sampling, options.seed
        self.tokens = array("i", prompt)  # the prompt, then the answer as far as the host has read it
        most = context if options.max_new_tokens is None else len(prompt) + options.max_new_tokens
        self.limit = min(most, context)
        self.constraint: Constraint | None = None
        self._text: Text | None = None
        self._ends = {*options.stop_tokens, *(() if options.ignore_eos else eos_tokens)}
        self.wants_scores = options.logprobs or options.top_logprobs > 0
        self.answer = Completion(
            prompt,
            logprobs=[] if self.wants_scores else None,
            top_logprobs=[] if options.top_logprobs else None,
            prompt_logprobs=[None] if options.prompt_logprobs else None,
            prompt_top_logprobs=[None] if options.prompt_logprobs and options.top_logprobs else None,
        )

        self.sequence: Sequence | None = None  # while it is running
        self.state: Any = None  # while it is running on a model that is not fused: transformers' cache
        self.has_run = False
        self.pending: int | None = None  # the row of its next token, in the step that is on the GPU
        self.draft: list[int] = []  # guesses at the tokens after that
        self.keys: list[bytes] = []  # the hashes of its full pages, for the prefix cache
        self.published = 0  # pages that the prefix cache has been told of

    @property
    def unscored(self) -> int | None:
        """The first position whose logits `prompt_logprobs` still needs."""
        scored = self.answer.prompt_logprobs
        return len(scored) - 1 if scored and len(scored) < len(self.answer.prompt) else None

    def write_with(self, text: Text) -> None:
        self._text, self.answer.text = text, ""

    def push_prompt_scores(self, scores: list[Score]) -> None:
        answer = self.answer
        assert answer.prompt_logprobs is not None
        if answer.prompt_top_logprobs is not None:
            answer.prompt_top_logprobs += [score.top for score in scores]
        answer.prompt_logprobs += [score.logprob for score in scores]

    def push(self, token: int, score: Score | None = None) -> None:
        """Takes the next token, which may finish it."""
        answer = self.answer
        if len(self.tokens) == self.limit:  # it only asked about its prompt
            return self.finish("length")
        if score is not None and answer.logprobs is not None:
            answer.logprobs.append(score.logprob)
            if answer.top_logprobs is not None:
                answer.top_logprobs.append(score.top)
        self.tokens.append(token)
        answer.tokens.append(token)
        if token in self._ends:
            return self.finish("stop")
        if self._text:
            answer.text = (answer.text or "") + self._text.push(token)
            if self._text.is_stopped:
                return self.finish("stop")
        if self.constraint and (problem := self.constraint.push(token)):
            return self.finish("error", problem)
        if len(self.tokens) == self.limit:
            self.finish("length")

    def finish(self, reason: str, error: str | None = None) -> None:
        if self._text:
            self.answer.text = (self.answer.text or "") + self._text.rest()
        self.answer.error, self.answer.finish_reason = error, reason
