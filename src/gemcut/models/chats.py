"""From a chat or a text to tokens, for `Engine`, the server and calibration data alike.

A chat template renders whatever it is given: a missing field as nothing, and a list as its Python repr. So
messages are checked here first, and brought from OpenAI's form to the one that templates expect.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from gemcut.errors import ArgumentError

Chat = list[dict[str, Any]]
_PROBE = "8675"  # digits, which no template changes the case of


def is_chat(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Mapping)


def normalized(messages: Sequence[Any], name: str = "the chat") -> Chat:
    """A copy in which each `content` is a string, each call's `arguments` are parsed, and nulls are gone."""
    return [_message(message, f"message {index} of {name}") for index, message in enumerate(messages)]


def render(
    tokenizer: Any, chat: Chat, variables: Mapping[str, Any] | None = None, name: str = "the chat"
) -> str:
    """Applies the model's chat template to a `normalized` chat. `variables` go to `apply_chat_template`."""
    if not tokenizer.chat_template:
        raise ArgumentError(
            f"the tokenizer has no chat template for {name}; give plain text, or use a chat model"
        )
    options = {"add_generation_prompt": True, "tokenize": False, **(variables or {})}
    try:
        text = tokenizer.apply_chat_template(_as_parts(chat) if _needs_parts(tokenizer) else chat, **options)
    except Exception as error:  # a template may raise any kind
        raise ArgumentError(f"the model's chat template refuses {name} ({error!s:.300})") from error
    return text.removeprefix("\ufeff")  # transformers keeps the byte-order mark of a template's file


def encode(tokenizer: Any, text: str, name: str = "the prompt", *, add_special_tokens: bool) -> list[int]:
    try:
        text.encode()
    except UnicodeError:
        raise ArgumentError(
            f"{name} is not valid UTF-8, since it holds half of a surrogate pair; remove it"
        ) from None
    return list(tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"])


def _needs_parts(tokenizer: Any) -> bool:
    """Whether the template reads `content` only as a list of parts, as SmolVLM's does, and skips a string."""
    chat = [{"role": "user", "content": _PROBE}]
    with suppress(Exception):
        if _PROBE not in tokenizer.apply_chat_template(chat, tokenize=False):
            return _PROBE in tokenizer.apply_chat_template(_as_parts(chat), tokenize=False)
    return False


def _as_parts(chat: Chat) -> Chat:
    return [message | {"content": [{"type": "text", "text": message["content"]}]} for message in chat]


def _message(given: Any, name: str) -> dict[str, Any]:
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise ArgumentError(f'{name} lacks a `role`; write it like {{"role": "user", "content": "Hello"}}')
    message = {key: value for key, value in given.items() if value is not None}
    if "content" not in message and message["role"] != "assistant":  # which may have only tool calls
        raise ArgumentError(f"{name} has the role `{message['role']:.40}`, and needs `content`")
    message["content"] = _text_of(message.get("content", ""), name)
    if calls := message.pop("tool_calls", None):  # templates test for the key, so an empty list goes
        if not isinstance(calls, list | tuple) or not all(isinstance(call, Mapping) for call in calls):
            raise ArgumentError(f"the `tool_calls` of {name} must be a list of objects, not {calls!r:.60}")
        message["tool_calls"] = [_with_parsed_arguments(call, name) for call in calls]
    return message


def _text_of(content: Any, name: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise ArgumentError(f"the `content` of {name} must be a text or a list of parts, not {content!r:.60}")
    for part in content:
        if not (isinstance(part, Mapping) and part.get("type") == "text" and type(part.get("text")) is str):
            raise ArgumentError(f"only parts of the type `text` are read, and {name} has {part!r:.60}")
    return "\n".join(part["text"] for part in content)


def _with_parsed_arguments(call: Mapping[str, Any], name: str) -> dict[str, Any]:
    """OpenAI's form holds the arguments as a JSON string, which a template would encode a second time."""
    if isinstance(function := call.get("function"), Mapping):
        return {**call, "function": _with_parsed_arguments(function, name)}
    if not isinstance(arguments := call.get("arguments"), str):
        return dict(call)
    try:
        return {**call, "arguments": json.loads(arguments or "{}")}
    except (ValueError, RecursionError):
        raise ArgumentError(f"a call's `arguments` must be JSON, and {name} has {arguments!r:.60}") from None
