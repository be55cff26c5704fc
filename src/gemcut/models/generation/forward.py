"""The graph loop, for an architecture that the engine lacks: the model's own forward over a static cache."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, DynamicLayer

from gemcut.core.graphs import CaptureInvalidatedError
from gemcut.engine.graphs import TRIES, Graphs
from gemcut.engine.parts import Unsupported
from gemcut.engine.parts.attention import fixed_rotary_length
from gemcut.formats.tiles import ceil_div
from gemcut.models import compat
from gemcut.models.generation.call import Call, Prompt, forward_prompt

CAPACITY_STEP = 256  # tokens
HEADROOM = 512  # tokens reserved at first; calls often stop far short of their limit
MOST_KEPT_BYTES = 1 << 28  # a larger cache is freed after the call, and the next call captures again
_TRIAL_TOKENS = 12


class _StaticLayer(DynamicLayer):
    """A cache layer of fixed capacity. Its length is a tensor, so that a graph can replay every step."""

    is_compileable = True  # which keeps transformers from reading the mask back

    def __init__(self, like: Any, capacity: int, length: Tensor) -> None:
        super().__init__()
        self.keys, self.values = (
            heads.new_empty(*heads.shape[:2], capacity, heads.shape[3]) for heads in (like.keys, like.values)
        )
        self.length, self.dtype, self.device, self.is_initialized = (
            length,
            like.keys.dtype,
            length.device,
            True,
        )

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        for kept, new in ((self.keys, keys), (self.values, values)):
            kept.index_copy_(2, self.length.view(1), new.to(kept.dtype))
        return self.keys, self.values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.keys.shape[2], 0

    def get_seq_length(self) -> Tensor:
        return self.length

    def get_max_length(self) -> int:
        return self.keys.shape[2]


class StaticBatch:
    """All that a captured step reads and writes. Caches are [rows, heads, capacity, head size]."""

    def __init__(self, rows: int, capacity: int, device: torch.device) -> None:
        self.rows, self.capacity = rows, capacity
        self.tokens, self.positions = torch.zeros(2, rows, 1, dtype=torch.long, device=device)
        self.length = self.tokens.new_zeros(())
        self.mask = torch.ones(rows, capacity, dtype=torch.bool, device=device)
        self.layers: list[_StaticLayer] = []
        self.logits: Tensor | None = None

    def take(self, layers: list[Any], mask: Tensor, positions: Tensor, empties: bool) -> None:
        """Copies a cache in. With `empties` it frees each source layer once copied, to save memory."""
        length = mask.shape[1]
        self.length.fill_(length)
        self.positions.copy_(positions)
        self.mask.fill_(True)[:, :length] = mask
        for index, theirs in enumerate(layers):
            if index == len(self.layers):
                self.layers.append(_StaticLayer(theirs, self.capacity, self.length))
            for kept, heads in (
                (self.layers[index].keys, theirs.keys),
                (self.layers[index].values, theirs.values),
            ):
                # Masked places must still be finite. A sliding layer has only its last tokens.
                kept.zero_()[:, :, length - heads.shape[2] : length] = heads
            if empties:
                theirs.keys = theirs.values = None

    def step(self, model: Any) -> None:
        places = torch.arange(self.capacity, device=self.mask.device)
        with _without_cached_casts():
            logits = model(
                input_ids=self.tokens,
                position_ids=self.positions,
                attention_mask=self.mask & (places <= self.length),
                use_cache=True,
                return_dict=True,
                **{compat.cache_argument(model): Cache(layers=list(self.layers))},
            ).logits[:, -1]
        self.logits = logits.clone() if self.logits is None else self.logits.copy_(logits)
        self.length += 1
        self.positions += 1

    @property
    def nbytes(self) -> int:
        return sum(layer.keys.nbytes + layer.values.nbytes for layer in self.layers)


class ForwardRunner:
    """Keeps one batch and its graph while calls fit them. It holds no reference to the model."""

    def __init__(self, model: Any, graphs: Graphs) -> None:
        self.graphs = graphs
        self.batch: StaticBatch | None = None
        self.fixed_length = min(map(fixed_rotary_length, model.modules()))

    def replace(self, batch: StaticBatch | None) -> None:
        self.graphs.clear()
        self.batch = batch


class ForwardDecoding:
    def __init__(self, model: Any, runner: ForwardRunner, call: Call, prompt: Prompt) -> None:
        self._model, self._runner, self._call, self._prompt = model, runner, call, prompt
        self._length = prompt.mask.shape[1]  # of the cache
        self._limit = self._length + call.new_tokens
        self._position = int(prompt.positions[:, -1].max()) + 1  # the greatest of the next step
        if self._position + call.new_tokens - 1 > runner.fixed_length:
            raise Unsupported("the rotary embedding may rescale itself within the length asked for")
        self._learned_positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)

    def prefill(self) -> Tensor:
        call, runner, (rows, _) = self._call, self._runner, self._prompt.mask.shape
        capacity, kept = self._capacity(), runner.batch
        if kept and not (kept.rows == rows and capacity <= kept.capacity <= 4 * capacity):
            runner.replace(None)
        del kept
        logits = forward_prompt(call, self._model)
        # Not inference tensors, since a later call may write to the batch outside inference mode.
        with torch.inference_mode(False), torch.no_grad():
            mask = torch.tensor(self._prompt.mask, device=logits.device)
            positions = torch.tensor(self._prompt.positions[:, -1:] + 1, device=logits.device)
            batch, runner.batch = runner.batch, None  # until it is whole again
            if batch is None:
                runner.graphs.clear()
                batch = StaticBatch(rows, capacity, logits.device)
            batch.take(call.cache.layers, mask, positions, empties=not call.shows_cache)
        self._batch = batch
        runner.batch = batch if batch.nbytes <= MOST_KEPT_BYTES else None
        return logits

    @torch.inference_mode(False)
    @torch.no_grad()
    def advance(self, tokens: Tensor) -> Tensor:
        if self._length == self._batch.capacity:
            self._grow()
        batch = self._batch
        batch.tokens.copy_(tokens[:, None])
        self._runner.graphs.run("step", lambda: batch.step(self._model), lambda: False)
        self._length, self._position = self._length + 1, self._position + 1
        assert batch.logits is not None
        return batch.logits

    def can_run_ahead(self) -> bool:
        """Not past a table of learned positions, where the step would end in a device-side assert."""
        return not self._learned_positions or self._position < self._learned_positions

    def fill_cache(self, steps: int) -> None:
        new = slice(first := self._prompt.mask.shape[1], first + steps)
        for index, layer in enumerate(self._batch.layers if steps else ()):
            self._call.cache.update(layer.keys[:, :, new], layer.values[:, :, new], index)

    def _capacity(self) -> int:
        wanted = self._length + max(HEADROOM, self._length // 4)
        # A caller's criterion may go past the length that it named.
        return (
            ceil_div(min(wanted, self._limit) if self._length < self._limit else wanted, CAPACITY_STEP)
            * CAPACITY_STEP
        )

    def _grow(self) -> None:
        old = self._batch
        self._runner.replace(None)
        self._batch = StaticBatch(old.rows, self._capacity(), old.mask.device)
        self._batch.take(old.layers, old.mask, old.positions, empties=True)


@torch.inference_mode(False)
@torch.no_grad()
def try_capture(model: Any, graphs: Graphs) -> None:
    """Raises `Unsupported` unless the model's step runs over a static cache, and can be captured."""
    ids = torch.arange(1, _TRIAL_TOKENS + 1, device=graphs.device)[None]
    cache = DynamicCache(config=model.config.get_text_config(decoder=True))
    try:
        model(input_ids=ids % 2, use_cache=True, **{compat.cache_argument(model): cache})
        if not cache.layers or any(layer.get_seq_length() != _TRIAL_TOKENS for layer in cache.layers):
            raise Unsupported("not every block caches one key and value for each token")
        batch = StaticBatch(1, 2 * _TRIAL_TOKENS, graphs.device)
        batch.take(cache.layers, ids > 0, ids[:, -1:], empties=True)
        batch.step(model)
        if graphs.device.type == "cuda":
            _capture_once(model, batch, graphs)
    except (Unsupported, torch.OutOfMemoryError):
        raise
    except Exception as error:  # an architecture may want other inputs; the stock loop will know
        raise Unsupported(f"a trial of its forward on a few tokens failed ({error!s:.150})") from None


def _capture_once(model: Any, batch: StaticBatch, graphs: Graphs) -> None:
    """Tries a capture. If other threads invalidate every try, steps run uncaptured until one succeeds."""
    for _ in range(TRIES):
        try:
            graphs.record(lambda: batch.step(model), is_own=False)
            return
        except CaptureInvalidatedError as error:
            if "not permitted" in str(error):  # CUDA's error in the thread that synchronised
                raise Unsupported("its forward waits for the GPU, so it cannot be captured") from None


@contextmanager
def _without_cached_casts() -> Iterator[None]:
    """autocast frees the casts of weights that it has cached, and a graph would go on reading them."""
    torch.clear_autocast_cache()
    try:
        yield
    finally:
        torch.clear_autocast_cache()
