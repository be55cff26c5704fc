"""From a prompt to a streamed and timed answer."""

import time
import warnings
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, TextStreamer

from gemcut.engine.options import GREEDY_BELOW
from gemcut.errors import ArgumentError, CheckpointError
from gemcut.models import chats


def encode(tokenizer: Any, prompt: str, raw: bool, system: str | None = None) -> list[int]:
    try:
        (prompt + (system or "")).encode()
    except UnicodeError:
        raise ArgumentError("the prompt is not valid UTF-8; check the terminal's encoding") from None
    if raw or not tokenizer.chat_template:
        if system is not None:
            raise ArgumentError("--system needs a chat template, and none is in use; put it in the prompt")
        return chats.encode(tokenizer, prompt, add_special_tokens=True)
    turns = [] if system is None else [{"role": "system", "content": system}]
    try:
        text = chats.render(tokenizer, [*turns, {"role": "user", "content": prompt}], name="the prompt")
    except ArgumentError as error:
        raise CheckpointError(f"{error}; --raw does without it") from error
    return chats.encode(tokenizer, text, add_special_tokens=False)


def set_sampling(model: PreTrainedModel, sampling: dict[str, Any]) -> None:
    """Puts options of `Engine` into the model's generation config."""
    settings, draws = model.generation_config, sampling.get("temperature", 0) >= GREEDY_BELOW
    settings.do_sample, settings.repetition_penalty = draws, float(sampling["repetition_penalty"])
    settings.temperature = float(sampling["temperature"]) if draws else None
    for name in ("top_k", "top_p", "min_p"):
        setattr(settings, name, sampling.get(name, 0 if name == "top_k" else None) if draws else None)
    if "seed" in sampling:
        torch.manual_seed(sampling["seed"])


def stream_answer(model: PreTrainedModel, tokenizer: Any, prompt: list[int], max_new_tokens: int) -> str:
    """Prints the answer as it comes, and returns a line about its speed."""
    if not model.can_generate():
        raise ArgumentError(f"{type(model).__name__} does not generate text; choose a language model")
    if not prompt or max(prompt) >= model.get_input_embeddings().weight.shape[0]:
        raise CheckpointError(
            "the tokenizer does not fit the model; use the original model's tokenizer files"
        )
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if context and not model.config.is_encoder_decoder and 0 < context < len(prompt) + max_new_tokens:
        if len(prompt) >= context:
            raise ArgumentError(
                f"the prompt has {len(prompt)} tokens and the model takes {context}; shorten it"
            )
        max_new_tokens = context - len(prompt)
        warnings.warn(f"the model's context leaves room for {max_new_tokens} new tokens", stacklevel=1)

    settings = model.generation_config
    settings.max_length, settings.num_beams, settings.num_return_sequences = None, 1, 1
    if settings.pad_token_id is None:
        settings.pad_token_id = tokenizer.pad_token_id or tokenizer.eos_token_id
    tokens, streamer = torch.tensor([prompt], device=model.device), _TimedStreamer(tokenizer)
    model.generate(
        tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=max_new_tokens, streamer=streamer
    )
    where = torch.cuda.get_device_name(model.device) if model.device.type == "cuda" else "the CPU"
    return f"{streamer.summary()}, on {where}"


class _TimedStreamer(TextStreamer):
    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.start = time.perf_counter()
        self.arrivals: list[tuple[float, int]] = []

    def put(self, value: Tensor) -> None:
        if not self.next_tokens_are_prompt:
            self.arrivals.append((time.perf_counter(), value.numel()))
        super().put(value)

    def summary(self) -> str:
        """The first token also pays for the prompt and the warm-up, so it is timed apart."""
        (first, early), last = self.arrivals[0], self.arrivals[-1][0]
        count = sum(tokens for _, tokens in self.arrivals)
        if last == first:
            return f"{count} token{'s' * (count > 1)} at {count / (first - self.start):.1f} tokens/s"
        rate = (count - early) / (last - first)
        return f"{count} tokens at {rate:.1f} tokens/s after the first, which took {first - self.start:.2f} s"
