"""Which experts each token takes, and with what weights. Routers differ only in their settings."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from gemcut.backend.torch.ops.fused import HalfNormed


@dataclass(frozen=True)
class Selection:
    """The `top_k` experts by score, weighted by their scores times `scale`.

    A softmax over the chosen logits alone is the same as a softmax over all that is then renormalised.
    """

    top_k: int
    scores: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool = True  # the chosen scores are made to sum to one
    scale: float = 1.0
    groups: int = 1  # equal runs of experts, each ranked by the sum of its two best scores
    top_groups: int = 1  # only the experts of so many can be chosen


@dataclass(frozen=True, eq=False)
class Router:
    """The tensors are contiguous."""

    selection: Selection
    weight: Tensor  # [experts, hidden]
    bias: Tensor | None = None  # added to the logits
    correction: Tensor | None = None  # float32: added to the scores for the choice, and not for the weights
    scales: Tensor | None = None  # float32: by which each expert's weight is multiplied last
    shared_gate: Tensor | None = None  # [1, hidden]: a shared expert's weight is the sigmoid of this logit


class Scored(NamedTuple):
    """Tokens that have their logits, and have yet to choose."""

    router: Router
    x: Tensor  # with all of its norm
    logits: Tensor  # float32 [tokens, experts]
    shared_routing: Tensor | None  # float32 [tokens]


def score_reference(router: Router, x: Tensor | HalfNormed) -> Scored:
    values, dtype = (
        (x.float(), x.dtype) if isinstance(x, Tensor) else (x.gained * x.row_factors(), x.gained.dtype)
    )
    with torch.autocast(values.device.type, enabled=False):
        logits = linear(values, router.weight.float(), None if router.bias is None else router.bias.float())
        shared = (
            None if router.shared_gate is None else linear(values, router.shared_gate.float())[:, 0].sigmoid()
        )
    return Scored(router, values.to(dtype), logits, shared)


def choose_reference(scored: Scored) -> tuple[Tensor, Tensor]:
    """int64 ids and float32 weights, each [tokens, top_k]. It reads nothing back."""
    router, logits, selection = scored.router, scored.logits, scored.router.selection
    scores = logits.softmax(1) if selection.scores == "softmax" else logits.sigmoid()
    ranks = scores if router.correction is None else scores + router.correction
    if selection.top_groups < selection.groups:
        grouped = ranks.unflatten(1, (selection.groups, -1))
        best = grouped.topk(2).values.sum(2).topk(selection.top_groups).indices
        is_open = torch.zeros_like(grouped[..., 0], dtype=torch.bool).scatter_(1, best, True)
        ranks = grouped.where(is_open[..., None], -torch.inf).flatten(1)
    ids = ranks.topk(selection.top_k).indices
    weights = scores.gather(1, ids)
    if selection.renormalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)  # every sigmoid may be zero
    return ids, weights * selection.scale * (1 if router.scales is None else router.scales[ids])
