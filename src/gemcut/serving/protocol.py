"""Request bodies, and errors in OpenAI's form. A field that is not here is refused, and null means absent."""

import json
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictBool, ValidationError, model_validator
from pydantic_core import ErrorDetails, from_json

from gemcut.engine.options import MOST_TOP_LOGPROBS

MOST_CHOICES = 128  # for one prompt
Body = TypeVar("Body", bound="Strict")
_SHOULD_BE = "Input should be "  # how most of pydantic's messages begin
_WISHES = {"model_type": "a JSON object", "dict_type": "a JSON object"}  # where its own name Python's types
_ERROR_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class Refusal(Exception):
    """An error that is sent to the client, in OpenAI's form."""

    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        kind = _ERROR_TYPES.get(status, "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return (
            {key: value for key, value in given.items() if value is not None}
            if type(given) is dict
            else given
        )


class Lenient(Strict):
    """Ignores unknown fields, since clients add their own to the tool calls that they send back."""

    model_config = ConfigDict(extra="ignore")


class Called(Lenient):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(Lenient):
    id: str | None = None
    type: Literal["function"] = "function"
    function: Called


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[dict[str, Any]] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] = []
    tool_call_id: str | None = None
    annotations: Any = None
    parsed: Any = None


class Function(Strict):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Strict):
    type: Literal["function"]
    function: Function


class JsonSchema(Strict):
    name: str = ""
    description: str = ""
    definition: dict[str, Any] = Field(alias="schema")
    strict: bool = True  # it is enforced either way


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None


class StreamOptions(Strict):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Sampled(Strict):
    """The options that go to the engine unchanged. It checks their ranges."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    ignore_eos: bool | None = None


class Common(Sampled):
    model: str | None = None
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], float] = {}
    response_format: ResponseFormat = ResponseFormat()
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # These change no answer.
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    metadata: dict[str, str] | None = None
    store: Literal[False] = False
    service_tier: Literal["auto", "default"] = "auto"


class ChatBody(Common):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: Annotated[int, Field(ge=0)] | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tools: list[Tool] = []
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    modalities: list[Literal["text"]] = []
    chat_template_kwargs: dict[str, StrictBool | int | float | str] = {}


class CompletionBody(Common):
    prompt: Any  # checked by the engine, whose errors are clearer than pydantic's
    echo: bool = False
    logprobs: Annotated[int, Field(ge=0, le=MOST_TOP_LOGPROBS)] | None = None
    best_of: int | None = None
    suffix: Literal[""] = ""


def parse(kind: type[Body], data: bytes) -> Body:
    try:
        values = from_json(data.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        raise Refusal(f"the body is not JSON in UTF-8 ({error})") from None
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise _refusal_for(error, values) from None


def _refusal_for(error: ValidationError, body: Any) -> Refusal:
    """Names the first field at fault.

    For a field that may have several types, pydantic reports one error for each. The deepest is of the type
    that the client meant; if several are as deep, the value has none of the types.
    """
    found = [(_path(one, body), one) for one in error.errors(include_url=False)]
    field = found[0][0]
    path = max((other for other, _ in found if other[: len(field)] == field), key=len)
    faults, param = [one for other, one in found if other == path], ".".join(map(str, path))[:200]
    if faults[0]["type"] == "extra_forbidden":
        return Refusal(f"`{param}` is not supported; leave it out", param)
    wishes = dict.fromkeys(_WISHES.get(one["type"], one["msg"]).removeprefix(_SHOULD_BE) for one in faults)
    problem = " or ".join(wishes)
    if faults[0]["msg"].startswith(_SHOULD_BE):
        problem = f"it must be {problem}, not {json.dumps(faults[0]['input'], ensure_ascii=False):.80}"
    return Refusal(f"{f'`{param}`' if param else 'the body'}: {problem}", param or None)


def _path(error: ErrorDetails, value: Any) -> tuple[str | int, ...]:
    """The error's place in the body, without the names of types that pydantic puts among its steps."""
    path, is_missing = [], error["type"] == "missing"
    for step in error["loc"][: -1 if is_missing else None]:
        if (isinstance(value, dict) and step in value) or (isinstance(value, list) and isinstance(step, int)):
            path.append(step)
            value = value[step]  # type: ignore[index]
    return (*path, error["loc"][-1]) if is_missing else tuple(path)
