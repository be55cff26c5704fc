"""Repetition penalty, temperature, top-k, top-p, min-p and the draw, in one kernel."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gemcut.backend.torch.ops.native import TYPE_CODES, launch, upload
from gemcut.core import abi


class Sampling(NamedTuple):
    """One row's settings, in the order in which they apply. Each means what transformers' does."""

    penalty: float = 1.0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


def pack(settings: Sequence[Sampling], device: torch.device) -> Tensor:
    """int32 [rows, 5], with the bits of a gemcut_sampling in each row."""
    records = bytearray().join(bytes(abi.Sampling(*row)) for row in settings)
    return upload(torch.frombuffer(records, dtype=torch.int32).view(len(settings), -1), device)


def sample(
    logits: Tensor, settings: Tensor, noise: Tensor | None, seen: Tensor | None, failed: Tensor
) -> Tensor:
    """A token for each row of logits.

    Args:
        settings: From `pack`.
        noise: Exponential, in float32 and of the logits' shape. None takes the greatest score.
        seen: Marks the tokens to penalise, in booleans of the logits' shape, and gets the new ones.
        failed: An int64 that is set if some row is no distribution. That row's token is 0.
    """
    if not logits.is_cuda:
        return sample_reference(logits, settings, noise, seen, failed)
    logits, tokens = logits.contiguous(), logits.new_empty(len(logits), dtype=torch.long)
    arguments = logits, TYPE_CODES[logits.dtype], settings, noise, seen, tokens, failed
    launch("sample", logits, *arguments, *logits.shape)
    return tokens


def sample_reference(
    logits: Tensor, settings: Tensor, noise: Tensor | None, seen: Tensor | None, failed: Tensor
) -> Tensor:
    penalty, temperature, _, top_p, min_p = settings.view(torch.float32).split(1, 1)
    scores = logits.float()
    if seen is not None:
        scores = torch.where(seen, scores * torch.where(scores < 0, penalty, 1 / penalty), scores)
    scores = scores * (1 / temperature)
    if noise is None:
        tokens = scores.argmax(1)
    else:
        weights = _kept_weights(scores, settings[:, 2:3].long(), top_p, min_p)
        broken = ~scores.amax(1).isfinite()
        tokens = (weights / noise).argmax(1).masked_fill(broken, 0)
        failed |= broken.any()
    if seen is not None:
        seen.scatter_(1, tokens[:, None], True)
    return tokens


def _kept_weights(scores: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> Tensor:
    ascending, order = scores.sort(stable=True)
    size = scores.shape[1]
    least = ascending.gather(1, (size - torch.where(top_k > 0, top_k, size)).clamp(min=0))
    weights = torch.exp(ascending - ascending[:, -1:]).masked_fill(ascending < least, 0)
    mass = weights.cumsum(1, dtype=torch.float64)
    dropped = (mass <= (1 - top_p) * mass[:, -1:]) | (weights < min_p)
    dropped[:, -1] = False
    return torch.empty_like(weights).scatter_(1, order, weights.masked_fill(dropped, 0))
