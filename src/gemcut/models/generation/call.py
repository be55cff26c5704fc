"""A call of `generate`, as it reaches the token loop."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from transformers import DynamicCache, DynamicLayer
from transformers.cache_utils import DynamicSlidingWindowLayer

from gemcut.engine.parts import Unsupported
from gemcut.models import compat
from gemcut.models.generation import media

_SERVED_INPUTS = {
    *("attention_mask", "position_ids", "inputs_embeds", "use_cache", "logits_to_keep"),
    *("tokenizer", *compat.CACHE_NAMES),  # `stop_strings` brings the tokenizer
}


def holds_keys(layer: Any) -> bool:
    """Whether this layer of a cache holds keys and values, and nothing else."""
    return type(layer) in (DynamicLayer, DynamicSlidingWindowLayer)


def is_known(layer: Any) -> bool:
    return holds_keys(layer) or compat.is_recurrent_layer(layer) or compat.is_empty_layer(layer)


class Call(NamedTuple):
    """The arguments of `_sample`, in its order."""

    input_ids: Tensor
    processors: Any
    criteria: Any
    config: Any
    synced_gpus: bool
    streamer: Any
    inputs: dict[str, Any]  # for the model

    @property
    def new_tokens(self) -> int:
        """The most tokens to generate. A caller's own length criterion overrides the config's."""
        return max((self.criteria.max_length or self.config.max_length) - self.input_ids.shape[1], 1)

    @property
    def cache(self) -> Any:
        return next((self.inputs[name] for name in compat.CACHE_NAMES if name in self.inputs), None)

    @property
    def shows_cache(self) -> bool:
        """Whether the caller will see the cache afterwards."""
        is_returned = self.config.return_dict_in_generate and self.config.use_cache
        return bool(is_returned) or compat.is_callers_cache(self.cache)

    def with_cache(self, model: Any) -> "Call":
        """Adds a private KV cache if `use_cache` is off, as many checkpoints and trainers leave it."""
        if self.config.use_cache or self.cache is not None:
            return self
        cache = DynamicCache(config=model.config.get_text_config(decoder=True))
        return self._replace(inputs=self.inputs | {compat.cache_argument(model): cache, "use_cache": True})


@dataclass(frozen=True)
class Prompt:
    """What a call must prefill. Columns count from the start of its KV cache."""

    tokens: Tensor  # [rows, new] ids, or [rows, new, hidden size] embeddings
    past: int  # columns that the cache already holds
    mask: np.ndarray  # [rows, past + new] booleans
    positions: np.ndarray  # [rows, new]
    # Set for a prompt with media: prefills the call's cache by the model's own forward, and returns logits.
    forward: Callable[[], Tensor] | None = None


def read_prompt(call: Call, model: Any) -> Prompt:
    """Raises `Unsupported` for a call that only the stock loop can serve."""
    _check_settings(call, model)
    has_media = _check_inputs(call, model)
    device = model.device
    inputs, past = call.inputs, int(call.cache.get_seq_length())
    mask, positions, embeddings = map(inputs.get, ("attention_mask", "position_ids", "inputs_embeds"))
    width = compat.dropped_mask_length(call.config) if mask is None else mask.shape[-1]
    # As in transformers: embeddings include the cached tokens, and so do ids that are as long as the mask.
    if embeddings is not None and not call.config.is_assistant:
        tokens = embeddings[:, past:]
    else:
        tokens = call.input_ids[:, past:] if width == call.input_ids.shape[1] else call.input_ids
    rows, new = tokens.shape[:2]
    if tokens.numel() == 0 or tokens.device != device or call.input_ids.device != device:
        raise Unsupported("the prompt has no new token, or is not on the model's device")
    if mask is not None and mask.shape != (rows, past + new):
        raise Unsupported("the attention mask does not have one value for each cached and new token")
    if positions is not None and positions.dim() == 3 and media.inputs(model):
        axes = positions[-3:, :, -1 if has_media else -new :]  # M-RoPE's three axes, equal for text
        if not (axes == axes[0]).all():
            raise Unsupported("the text's position ids differ between their axes")
        positions = positions[-1]
    if (
        positions is None
        or positions.dim() != 2
        or len(positions) not in (1, rows)
        or positions.shape[1] < new
    ):
        raise Unsupported("the position ids are not one for each token")
    return Prompt(
        tokens,
        past,
        np.ones((rows, past + new), bool) if mask is None else mask.cpu().bool().numpy(),
        np.broadcast_to(positions[:, -new:].cpu().numpy(), (rows, new)),
        partial(forward_prompt, call, model) if has_media else None,
    )


def forward_prompt(call: Call, model: Any) -> Tensor:
    return compat.prefill(model, call.input_ids, call.config, call.inputs).logits[:, -1]


def check_no_restart(call: Call, prompt: Prompt, model: Any, is_fused: bool) -> None:
    """Raises `Unsupported` if the model may throw its cache away during the call."""
    length = compat.restart_length(model)
    if length is None or prompt.past > length or prompt.mask.shape[1] + call.new_tokens - 1 <= length:
        return
    # A prompt past that length is prefilled whole anyway, so only a caller's own cache would differ.
    if not (is_fused and call.input_ids.shape[1] > length and not compat.is_callers_cache(call.cache)):
        raise Unsupported(f"the model runs the whole text again once it has {length:,} tokens")


def _is_absent(value: Any) -> bool:
    """transformers 5.27 gives a multimodal model a dict of its towers' outputs even when there are none."""
    return all(map(_is_absent, value.values())) if type(value) is dict else value is None


def _check_settings(call: Call, model: Any) -> None:
    config, cache = call.config, call.cache
    if call.synced_gpus:
        raise Unsupported("several GPUs run in step")
    if not call.inputs.get("use_cache"):
        raise Unsupported("the call brings a cache, and use_cache is off")
    is_plain = type(cache) is DynamicCache and all(map(is_known, cache.layers))
    if not is_plain or cache.offloading or config.cache_implementation not in (None, "dynamic"):
        raise Unsupported("another kind of cache was asked for")
    if config.output_attentions or config.output_hidden_states:
        raise Unsupported("attentions or hidden states were asked for")


def _check_inputs(call: Call, model: Any) -> bool:
    """Raises `Unsupported` for an input that the fast loop would ignore. Returns whether there are media."""
    given = {name for name, value in call.inputs.items() if not _is_absent(value)}
    given -= {
        name for name in media.token_type_inputs(model) if name in given and not call.inputs[name].any()
    }
    if others := sorted(given - _SERVED_INPUTS - set(media.inputs(model))):
        raise Unsupported(f"the call passes {', '.join(others)}")
    return bool(given - _SERVED_INPUTS)
