"""From a caller's prompts and options to checked requests, so that a mistake never reaches a shared step."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np

from gemcut.engine.options import Options, check_names, number
from gemcut.engine.request import Request
from gemcut.errors import ArgumentError, ContextError
from gemcut.models import chats
from gemcut.models.batching.opening import Context, vocabulary_of
from gemcut.models.batching.schemas import Schemas
from gemcut.models.batching.text import Detokenizer

_LISTS = ("stop", "stop_tokens")  # options whose one value is a list


class RequestMaker:
    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._model, self._tokenizer = model, tokenizer
        self.read_model()

    def read_model(self) -> None:
        """Takes the model's present vocabulary and end-of-text tokens."""
        self._vocabulary = vocabulary_of(self._model)
        self._eos_tokens = _eos_tokens(self._model, self._tokenizer)

    def make(self, prompt: Any, copies: int, given: dict[str, Any], context: Context) -> list[Request]:
        """One request for each of the prompt's `copies`, with consecutive seeds."""
        options, tokenizer = Options.checked(given, self._vocabulary), self._tokenizer
        ids = _token_ids(prompt, tokenizer, self._model.get_input_embeddings().weight.shape[0])
        self._check(ids, options, context)
        requests = []
        for copy in range(copies):
            request = Request(list(ids), options, context.tokens, self._eos_tokens)
            if tokenizer is not None:
                request.write_with(Detokenizer(tokenizer, ids, options.stop, options.skip_special_tokens))
            if options.json_schema is not None:
                request.constraint = self._schemas.compile(options.json_schema)
            if options.seed is not None:
                request.seed = options.seed + copy
            requests.append(request)
        return requests

    def make_all(self, prompts: Iterable[Any], options: dict[str, Any], context: Context) -> list[Request]:
        """For `Engine.generate`: `n` and each option are one value, or a list with one for each prompt."""
        if isinstance(prompts, Mapping) and "input_ids" in prompts:
            raise ArgumentError(
                "`prompts` is a tokenizer's output; pass its unpadded `input_ids`, or the texts"
            )
        if isinstance(prompts, str | Mapping) or chats.is_chat(prompts) or not isinstance(prompts, Iterable):
            raise ArgumentError("`prompts` is a list of prompts; put a single one in a list")
        prompts = list(prompts)
        check_names({name: value for name, value in options.items() if name != "n"})
        columns = {name: _for_each(name, value, len(prompts)) for name, value in options.items()}
        requests = []
        for index, prompt in enumerate(prompts):
            own = {name: values[index] for name, values in columns.items()}
            try:
                requests += self.make(prompt, number("n", own.pop("n")), own, context)
            except ArgumentError as error:
                raise type(error)(f"prompt {index}: {error}") from None
        return requests

    def _check(self, ids: list[int], options: Options, context: Context) -> None:
        if len(ids) + (options.max_new_tokens != 0) > context.tokens:
            raise ContextError(
                f"the prompt has {len(ids):,} tokens, and the engine takes {context.tokens:,} with the "
                f"answer ({context.reason}); shorten it"
            )
        if options.prompt_logprobs and max(ids) >= self._vocabulary:
            raise ArgumentError(f"the model gives token {max(ids)} no probability; leave out prompt_logprobs")
        if self._tokenizer is None and (options.stop or options.json_schema is not None):
            raise ArgumentError("`stop` and `json_schema` need text; pass `tokenizer=` to the engine")
        if options.json_schema is not None and options.ignore_eos:
            raise ArgumentError("JSON ends with the end-of-text token; leave out `ignore_eos`")

    @cached_property
    def _schemas(self) -> Schemas:
        return Schemas(self._tokenizer, self._vocabulary, self._eos_tokens)


def _token_ids(prompt: Any, tokenizer: Any, vocabulary: int) -> list[int]:
    """The prompt is a text, a chat, or token ids in a list, an array or a tensor."""
    if isinstance(prompt, str) or chats.is_chat(prompt):
        if tokenizer is None:
            raise ArgumentError("the engine has no tokenizer; pass `tokenizer=` to it, or give token ids")
        is_text = isinstance(prompt, str)  # a chat template adds the special tokens itself
        text = prompt if is_text else chats.render(tokenizer, chats.normalized(prompt))
        prompt = chats.encode(tokenizer, text, add_special_tokens=is_text)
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


def _eos_tokens(model: Any, tokenizer: Any) -> list[int]:
    stated = model.generation_config.eos_token_id
    tokens = [
        *(stated if isinstance(stated, Iterable) else [stated]),
        getattr(tokenizer, "eos_token_id", None),
    ]
    return [int(token) for token in dict.fromkeys(tokens) if token is not None]


def _for_each(name: str, value: Any, count: int) -> list:
    """An option's value for each of `count` prompts."""
    value = value.tolist() if hasattr(value, "tolist") else value
    is_list = isinstance(value, list | tuple | range)
    if not is_list or (name in _LISTS and all(isinstance(one, str | Integral) for one in value)):
        return [value] * count
    if len(value) != count:
        raise ArgumentError(
            f"`{name}` has {len(value)} values for {count} prompts; give one, or one for each"
        )
    return list(value)
