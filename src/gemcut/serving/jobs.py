"""From a request's body to the engine's prompts and options."""

import inspect
from dataclasses import dataclass, field
from typing import Any

from gemcut.errors import ArgumentError
from gemcut.models import chats
from gemcut.models.batching.defaults import NO_TOP_K, sampling_defaults
from gemcut.serving import messages
from gemcut.serving.protocol import ChatBody, Common, CompletionBody, Message, Refusal, Sampled, Tool

CHARACTERS_PER_TOKEN = 64  # a text with more than the context's worth of these is refused untokenised
COMPLETION_TOKENS = 16  # OpenAI's default for a plain completion


@dataclass
class Job:
    prompts: list[Any]  # texts or token ids
    options: dict[str, Any]
    reading: messages.Reading = field(default_factory=messages.Reading)


class Jobs:
    def __init__(self, model: Any, tokenizer: Any, context: int) -> None:
        self._tokenizer, self._context = tokenizer, context
        self._defaults = {"temperature": 1.0} | sampling_defaults(model)
        self._response_template = messages.response_template(model, tokenizer)
        # Names that `chat_template_kwargs` must not set. `chat_template` would let a client run its own.
        self._reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages"}

    def completion(self, body: CompletionBody) -> Job:
        if body.best_of not in (None, body.n):
            raise Refusal("`best_of` is not supported; ask for `n` choices with `logprobs`", "best_of")
        prompts = prompts_of(body)
        for prompt in prompts:
            if not isinstance(prompt, str | list) or chats.is_chat(prompt):
                raise Refusal("`prompt` must be a text or token ids, or a list of either", "prompt")
            self._check_size(prompt, "prompt")
        options = self._options(body, COMPLETION_TOKENS if body.max_tokens is None else body.max_tokens)
        if body.logprobs is not None:
            options |= {"logprobs": True, "top_logprobs": body.logprobs, "prompt_logprobs": body.echo}
        return Job(prompts, options)

    def chat(self, body: ChatBody) -> Job:
        if body.top_logprobs and not body.logprobs:
            raise Refusal("`top_logprobs` needs `logprobs` to be true", "top_logprobs")
        limits = [limit for limit in (body.max_tokens, body.max_completion_tokens) if limit is not None]
        options = self._options(body, min(limits, default=None))
        options |= {"logprobs": body.logprobs, "top_logprobs": body.top_logprobs}

        variables = dict(body.chat_template_kwargs)
        if taken := sorted(self._reserved.intersection(variables)):
            raise Refusal(
                f"`{taken[0]}` is no variable of the template; leave it out", "chat_template_kwargs"
            )
        if body.reasoning_effort is not None:
            if "reasoning_effort" not in str(self._tokenizer.chat_template):
                raise Refusal("this model has no `reasoning_effort`; leave it out", "reasoning_effort")
            variables["reasoning_effort"] = body.reasoning_effort
        turns = _turns(body.messages)
        tools = (
            [] if body.tool_choice == "none" else [tool.model_dump(exclude_none=True) for tool in body.tools]
        )
        prompt = chats.render(self._tokenizer, turns, variables | {"tools": tools or None})
        self._check_size(prompt, "messages")

        reading = messages.Reading(one_call=not body.parallel_tool_calls)
        if options["json_schema"] is not None:
            if tools or body.tool_choice not in ("auto", "none"):
                raise Refusal(
                    '`response_format` leaves no room for a call; set `tool_choice` to "none"', "tools"
                )
        elif body.tool_choice not in ("auto", "none"):
            options["json_schema"], reading.is_call = _call_schema(body.tools, body.tool_choice), True
        else:
            if tools:
                self._check_free_calls(body, prompt == chats.render(self._tokenizer, turns, variables))
            if template := self._response_template:
                options["skip_special_tokens"] = False  # they may be what marks the parts
                reading.parser = lambda: self._tokenizer.get_response_parser(
                    template, prefix=prompt, tools=tools or None
                )
        return Job([chats.encode(self._tokenizer, prompt, add_special_tokens=False)], options, reading)

    def _options(self, body: Common, max_tokens: int | None) -> dict[str, Any]:
        given = body.model_dump(include=set(Sampled.model_fields), exclude_none=True)
        if given.get("top_k") == NO_TOP_K:
            given["top_k"] = 0
        wanted = body.response_format
        if (wanted.type == "json_schema") != (wanted.json_schema is not None):
            raise Refusal(
                '`json_schema` goes with the type "json_schema", which needs one', "response_format"
            )
        schema = {"type": "object"} if wanted.type == "json_object" else None
        return (self._defaults | given) | {
            "max_new_tokens": max_tokens,
            "logit_bias": {int(token): bias for token, bias in body.logit_bias.items()},
            "json_schema": wanted.json_schema.definition if wanted.json_schema else schema,
        }

    def _check_size(self, prompt: str | list, param: str) -> None:
        if len(prompt) > self._context * (CHARACTERS_PER_TOKEN if isinstance(prompt, str) else 1):
            message = (
                f"the prompt is longer than the {self._context:,} tokens that the model takes; shorten it"
            )
            raise Refusal(message, param, code="context_length_exceeded")

    def _check_free_calls(self, body: ChatBody, are_unseen: bool) -> None:
        """Checks that `tool_choice="auto"` can work, where the model calls tools in its own format."""
        remedy = 'set `tool_choice` to "required" or to a function'
        if are_unseen:
            raise Refusal(f"this model's chat template does not show it the tools; {remedy}", "tools")
        if "tool_calls" not in (self._response_template or {}).get("fields", ()):
            raise Refusal(
                f"this model has no `response_template` by which to read its calls; {remedy}", "tools"
            )
        if any(tool.function.strict for tool in body.tools):
            raise Refusal(
                f"`strict` holds only for a call that is forced; leave it out, or {remedy}", "tools"
            )


def prompts_of(body: CompletionBody) -> list[Any]:
    prompt = body.prompt
    return prompt if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else [prompt]


def _turns(given: list[Message]) -> chats.Chat:
    """The messages as chat templates take them. Few templates know OpenAI's role "developer"."""
    turns = [message.model_dump(exclude_none=True, exclude={"annotations", "parsed"}) for message in given]
    try:
        return chats.normalized(
            [one | {"role": "system"} if one["role"] == "developer" else one for one in turns]
        )
    except ArgumentError as error:
        raise Refusal(str(error), "messages") from None


def _call_schema(tools: list[Tool], choice: str | Tool) -> dict[str, Any]:
    """The JSON schema of one forced tool call. It needs no tool format of the model's own."""
    calls = []
    for index, function in enumerate(tool.function for tool in tools):
        if isinstance(choice, str) or choice.function.name == function.name:
            # With an $id of its own, its references still start from its own root.
            arguments = {"$id": f"urn:tool:{index}"} | (function.parameters or {"const": {}})
            fields = {"name": {"const": function.name}, "arguments": arguments}
            calls.append(
                {
                    "type": "object",
                    "properties": fields,
                    "required": list(fields),
                    "additionalProperties": False,
                }
            )
    if not calls:
        raise Refusal("`tool_choice` asks for a function that is not among the `tools`", "tool_choice")
    return {"anyOf": calls}
