"""A decoding step for any architecture: the model's own forward, over a cache of fixed size."""

import inspect
import warnings
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicLayer

from gemcut.models.generation.session import State, Unsupported


def cache_argument(model: Any) -> str:
    """transformers has renamed it."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


class _FixedLayer(DynamicLayer):
    """Its length is a tensor, so nothing that changes from step to step is frozen into a graph."""

    is_compileable = True  # which keeps transformers from reading the mask back

    def __init__(self, keys: Tensor, values: Tensor, length: Tensor) -> None:
        super().__init__()
        self.keys, self.values, self.length = keys, values, length
        self.dtype, self.device, self.is_initialized = keys.dtype, keys.device, True

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        place = self.length.view(1)
        return self.keys.index_copy_(2, place, keys), self.values.index_copy_(2, place, values)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.keys.shape[2], 0

    def get_seq_length(self) -> Tensor:
        return self.length

    def get_max_length(self) -> int:
        return self.keys.shape[2]


class ForwardStep:
    def __init__(self, state: State) -> None:
        self._state = state
        self._places = torch.arange(state.capacity, device=state.tokens.device)
        pairs = zip(state.keys, state.values, strict=True)
        self._cache = Cache(layers=[_FixedLayer(keys, values, state.length) for keys, values in pairs])

    def prepare(self, model: Any, limit: int) -> None:
        """It derives nothing from the model."""

    def __call__(self, model: Any) -> Tensor:
        state = self._state
        outputs = model(
            input_ids=state.tokens[:, None],
            position_ids=(state.length - state.starts)[:, None],
            attention_mask=(self._places >= state.starts[:, None]) & (self._places <= state.length),
            use_cache=True,
            return_dict=True,
            **{cache_argument(model): self._cache},
        )
        return outputs.logits[:, -1]


def check_capturable(model: Any, state: State) -> None:
    """Finds out beforehand, because a capture that fails leaves torch's allocator in disorder."""
    if not getattr(model, "_can_compile_fullgraph", False):
        raise Unsupported("transformers does not run this architecture over a static cache")
    step, mode = ForwardStep(state), torch.cuda.get_sync_debug_mode()
    try:
        step(model)  # a first call may wait for good reasons
        with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
            torch.cuda.set_sync_debug_mode("error")
        step(model)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise Unsupported(f"its forward cannot be captured ({error!s:.120})") from error
    finally:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.set_sync_debug_mode(mode)
