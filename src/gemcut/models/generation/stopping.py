"""Stopping criteria. Length and end-of-text are checked on the host, which needs no kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import EosTokenCriteria, MaxLengthCriteria

from gemcut.backend.torch.ops.native import upload
from gemcut.models import compat
from gemcut.models.generation.call import Call


class Stopping:
    def __init__(self, call: Call) -> None:
        self._criteria, self._device = call.criteria, call.input_ids.device
        self._finished = [False] * len(call.input_ids)
        self._mask: Tensor | None = None  # the same on the GPU, once any row has finished
        pads = any(hasattr(criterion, "eos_token_id") for criterion in call.criteria)
        self._pad = compat.pad_token(call.config) if pads else None
        self._on_host = all(type(one) in (MaxLengthCriteria, EosTokenCriteria) for one in call.criteria)
        own = call.criteria if self._on_host else ()
        self._lengths = [one for one in own if type(one) is MaxLengthCriteria]
        self._ends = {
            token
            for one in own
            if type(one) is EosTokenCriteria
            for token in one.eos_token_id.view(-1).tolist()
        }

    def pad(self, tokens: Tensor) -> Tensor:
        """Rows that finished at an earlier step get the padding token."""
        return (
            tokens if self._pad is None or self._mask is None else torch.where(self._mask, self._pad, tokens)
        )

    def ask(self, input_ids: Callable[[], Tensor], scores: Any) -> Tensor | None:
        """Queues any criteria that need the GPU.

        The caller reads their verdicts back, and gives them to `update`.
        """
        if self._on_host:
            return None
        verdicts = torch.as_tensor(self._criteria(input_ids(), scores), dtype=torch.bool, device=self._device)
        return verdicts.expand(len(self._finished))

    def update(self, tokens: list[int], verdicts: list[int], length: int) -> bool:
        """Whether every row has now finished."""
        if self._on_host:
            shape = torch.empty(1, length, dtype=torch.uint8, device="cpu")  # only its length is read
            if any(criterion(shape, None).item() for criterion in self._lengths):
                return True
            verdicts = [token in self._ends for token in tokens]
        finished = [before or bool(now) for before, now in zip(self._finished, verdicts, strict=True)]
        if all(finished):
            return True
        if finished != self._finished:
            self._finished, self._mask = finished, upload(torch.tensor(finished, device="cpu"), self._device)
        return False
