"""JSON schemas as constraints on the next token, by llguidance."""

import json
from collections.abc import Mapping
from typing import Any

from gemcut.errors import ArgumentError

# Unbounded whitespace would let a small model fill its answer with it.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Schemas:
    """Compiles JSON schemas for one tokenizer."""

    def __init__(self, tokenizer: Any, vocabulary: int, eos_tokens: list[int]) -> None:
        """Reads the whole vocabulary, which takes about a second."""
        try:
            from llguidance import LLMatcher, hf
        except ImportError:
            raise ArgumentError("`json_schema` needs llguidance; run `pip install llguidance`") from None
        if not hasattr(tokenizer, "backend_tokenizer") or not eos_tokens:
            raise ArgumentError("`json_schema` needs a fast tokenizer with an end-of-text token; pass one")
        try:
            self._tokenizer = hf.from_tokenizer(tokenizer, max(vocabulary, len(tokenizer)), eos_tokens)
        except ValueError as error:
            raise ArgumentError(f"`json_schema` cannot work with this tokenizer ({error!s:.200})") from None
        self._matcher = LLMatcher

    def compile(self, schema: Mapping[str, Any]) -> "Schema":
        try:
            text = json.dumps(dict(schema), allow_nan=False)
            grammar = self._matcher.grammar_from_json_schema(text, defaults=_LAYOUT)
            matcher = self._matcher(self._tokenizer, grammar, log_level=0)
            problem = (constraint := Schema(matcher)).problem
        except (TypeError, ValueError, RecursionError) as error:
            problem = str(error)
        if problem:
            raise ArgumentError(
                f"the JSON schema cannot be enforced ({problem:.300}); correct or simplify it"
            )
        return constraint


class Schema:
    """One answer's place in its grammar. Once the JSON is whole it allows only the end of the text."""

    def __init__(self, matcher: Any) -> None:
        self._matcher, self._allowed = matcher, matcher.compute_bitmask()

    @property
    def problem(self) -> str:
        return self._matcher.get_error().partition("\n")[0]

    def allowed(self) -> bytes:
        return self._allowed

    def push(self, token: int) -> str | None:
        if self._matcher.consume_token(token):
            self._allowed = self._matcher.compute_bitmask()
        return f"the JSON schema cannot be followed further ({self.problem:.300})" if self.problem else None
