"""The slow path: each request goes alone through the model's own forward, over the model's own cache."""

import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gemcut.engine.continuous import Work
from gemcut.models import compat

_CACHE_NAMES = (*compat.CACHE_NAMES, "cache_params", "state")  # the last two are Mamba's and RWKV's


class UnfusedExecutor:
    """It takes no chunked prefill, since a recurrent layer may be unable to continue a prompt."""

    def __init__(self, model: Any) -> None:
        self._model, self.device = model, model.device
        parameters = inspect.signature(model.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in parameters), None)
        self._keeps_last = {"logits_to_keep": 1} if "logits_to_keep" in parameters else {}

    def run(self, step: list[Work], tokens: Tensor, positions: np.ndarray) -> Tensor:
        """In place of hidden states, returns each row's index into the logits, which `logits` looks up."""
        kept, places, count = [], [], 0
        for work, ids in zip(step, tokens.split([work.rows for work in step]), strict=True):
            kept.append(logits := self._forward(work, ids))
            count += len(logits)
            places.append(torch.arange(count - work.rows, count, device=self.device))
        self._logits = torch.cat(kept)
        return torch.cat(places)

    def logits(self, states: Tensor) -> Tensor:
        return self._logits[states]

    def _forward(self, work: Work, ids: Tensor) -> Tensor:
        request, name = work.request, self._cache_name
        assert request.sequence is not None
        request.sequence.length += work.rows
        cache, uncached = request.state or (None, ids[:0])
        ids, is_scoring = torch.cat((uncached, ids)), request.unscored is not None
        inputs = ({name: cache, "use_cache": True} if name else {}) | ({} if is_scoring else self._keeps_last)
        output = self._model(input_ids=ids[None], return_dict=True, **inputs)
        cache = getattr(output, name, None) if name else None
        request.state = cache, ids if cache is None else ids[:0]  # without one it runs the whole text again
        return output.logits[0, -work.rows if is_scoring else -1 :].to(self.device, copy=True)
