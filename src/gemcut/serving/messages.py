"""Sorts an answer's text into content, reasoning and tool calls as it comes, by transformers' parser."""

import json
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gemcut.models import compat

_FIELDS = {"content": "content", "reasoning_content": "reasoning_content", "thinking": "reasoning_content"}


def response_template(model: Any, tokenizer: Any) -> dict[str, Any] | None:
    """The tokenizer's own, or else the one that `transformers serve` has for this family."""
    own = getattr(tokenizer, "response_template", None)
    return own or compat.family_response_template(model.config, tokenizer)


@dataclass
class Reading:
    """How a request's answers are to be read. By default all their text is content."""

    parser: Callable[[], Any] | None = None
    is_call: bool = False  # the text is one call, as JSON
    one_call: bool = False  # later ones are dropped


class MessageReader:
    def __init__(self, reading: Reading) -> None:
        self._reading, self._parser = reading, reading.parser() if reading.parser else None
        self.calls = 0
        self._unread = ""  # the text since the last that was passed on
        self._call_text = ""
        self._spaces: dict[str, str] = {}  # each field's trailing whitespace, sent only if more text follows

    def read(self, text: str, is_last: bool) -> dict[str, Any]:
        """What the text adds to the message, as a streamed `delta`."""
        delta: dict[str, Any] = {}
        self._unread += text
        try:
            if self._parser:
                for event in self._parser.feed(text):
                    self._take(event, delta)
                for event in self._parser.finalize()[1] if is_last else ():
                    self._take(event, delta)
                return delta
            if self._reading.is_call:
                if is_last:
                    self._add_call(json.loads(self._unread), delta)
                return delta
        except (ValueError, KeyError, TypeError):  # a call that is malformed or cut short is given as content
            self._parser, self._reading = None, Reading()
        if self._unread:
            delta["content"], self._unread = delta.get("content", "") + self._unread, ""
        return delta

    def _take(self, event: dict[str, Any], delta: dict[str, Any]) -> None:
        kind, field = event["type"], event["field"]
        if kind == "region_chunk" and field == "tool_calls":
            self._call_text += event["text"]
        elif kind == "region_close" and field == "tool_calls":
            for call in value if isinstance(value := event["value"], list) else [value]:
                self._add_call(call.get("function", call) if isinstance(call, dict) else call, delta)
            self._pass(self._call_text)
            self._call_text = ""
        elif kind == "region_chunk" and (name := _FIELDS.get(field)):
            self._pass(text := event["text"])
            text = self._spaces[name] + text if name in self._spaces else text.lstrip()
            if settled := text.rstrip():
                delta[name] = delta.get(name, "") + settled
            if text:
                self._spaces[name] = text[len(settled) :]

    def _pass(self, text: str) -> None:
        """Marks the text up to the end of this piece as passed on, so that a later parse error omits it."""
        if text and text in self._unread:
            self._unread = self._unread.partition(text)[2]

    def _add_call(self, function: dict[str, Any], delta: dict[str, Any]) -> None:
        name, arguments = function["name"], function.get("arguments", {})
        if not isinstance(name, str):
            raise TypeError(name)
        if self.calls and self._reading.one_call:
            return
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        # Mistral's template takes only ids of nine letters and digits.
        call = {"index": self.calls, "id": uuid.uuid4().hex[:9], "type": "function"}
        delta.setdefault("tool_calls", []).append(call | {"function": {"name": name, "arguments": arguments}})
        self.calls += 1
