"""The model writes its own calibration text."""

import random
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList

from gemcut.errors import ArgumentError
from gemcut.formats.tiles import ceil_div
from gemcut.models.calibration.prompts import prompt
from gemcut.models.corpus.documents import Document
from gemcut.models.corpus.windows import Reader
from gemcut.models.generation.switch import set_fast_generate
from gemcut.models.progress import track
from gemcut.models.shadow import free_bytes, shadow, size_of

_GPU_LENGTH, _CPU_LENGTH = 512, 256
_MOST_ROWS = 256
_CPU_CACHE_BYTES = 1 << 30
_FREE_SHARE = 3  # every third text has no prompt, and goes on from a random token
_NO_ROOM = (
    'the model and its KV cache do not fit on the GPU, so calibration="self" cannot write there; '
    "calibrate on a file or on texts, which needs room for only one block"
)


def write(model: Any, reader: Reader, tokens: int, seed: int, device: torch.device) -> list[list[int]]:
    """Samples texts of one length from the model's own distribution.

    They run on past the end of an answer.
    """
    is_gpu = device.type == "cuda"
    length = min(reader.fitted(_GPU_LENGTH if is_gpu else _CPU_LENGTH), tokens)
    draws = random.Random(seed)
    openings = [_opening(reader, draws, row)[: length - 1] for row in range(tokens // length)]
    if is_gpu and model.device != device and size_of(model) > free_bytes(device):
        raise ArgumentError(_NO_ROOM)
    try:
        return _continued(shadow(model, device), openings, length, torch.Generator(device).manual_seed(seed))
    except torch.OutOfMemoryError:
        pass  # raised below, since this exception's traceback would keep the GPU's copy alive
    raise ArgumentError(_NO_ROOM)


def _opening(reader: Reader, draws: random.Random, row: int) -> list[int]:
    if row % _FREE_SHARE == _FREE_SHARE - 1:
        # Tokenizers number the commonest pieces first.
        return [*reader.start, draws.randrange(max(min(len(reader.tokenizer), reader.vocabulary) // 8, 1))]
    if not reader.tokenizer.chat_template:
        return reader.encode(Document(f"{prompt(draws)}\n\n", "gemcut's prompt"))
    chat = Document([{"role": "user", "content": prompt(draws)}], "gemcut's prompt")
    return reader.encode(chat, add_generation_prompt=True)


def _continued(
    twin: Any, openings: list[list[int]], length: int, generator: torch.Generator
) -> list[list[int]]:
    device, config = generator.device, twin.config.get_text_config(decoder=True)
    twin.generation_config = GenerationConfig()  # without the model's penalties, filters and stop tokens
    room = _CPU_CACHE_BYTES
    if device.type == "cuda":
        set_fast_generate(twin)
        room = free_bytes(device) // 3
    heads = getattr(config, "num_attention_heads", None) or 1
    width = config.hidden_size * (getattr(config, "num_key_value_heads", None) or heads) // heads
    row_bytes = 2 * config.num_hidden_layers * width * length * twin.dtype.itemsize + 16 * config.vocab_size
    rounds = ceil_div(len(openings), max(1, min(_MOST_ROWS, room // row_bytes)))
    steps = track(range(rounds * (length - 1)), "Writing text to calibrate on")
    texts: list[list[int]] = []
    for rows in (openings[first::rounds] for first in range(rounds)):
        forced = torch.tensor([row + [-1] * (length - len(row)) for row in rows], device=device)
        written = twin.generate(
            forced[:, :1],
            attention_mask=torch.ones_like(forced[:, :1]),
            max_new_tokens=length - 1,
            logits_processor=LogitsProcessorList([_Draw(forced, generator, steps)]),
        )
        texts += written.tolist()
    next(steps, None)
    return texts


class _Draw(LogitsProcessor):
    """Does the sampling inside greedy search, by masking all tokens but the prompt's next or a drawn one.

    So prompts of different lengths need no padding, and the draws come from a private generator.
    """

    def __init__(self, forced: Tensor, generator: torch.Generator, steps: Iterator[int]) -> None:
        self._forced, self._generator, self._steps = forced, generator, steps

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        next(self._steps, None)
        mass = scores.softmax(1, dtype=torch.float32).cumsum(1)
        draws = torch.rand(len(ids), 1, generator=self._generator, device=ids.device, dtype=torch.float32)
        drawn = torch.searchsorted(mass, draws * mass[:, -1:], right=True).clamp_(max=scores.shape[1] - 1)
        forced = self._forced[:, ids.shape[1], None]
        return torch.full_like(scores, -torch.inf).scatter_(1, forced.where(forced >= 0, drawn), 0.0)
