"""Which experts each token takes, and with what weights. Routers differ only in their settings."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import linear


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
    """The tensors are contiguous, in any float type."""

    selection: Selection
    weight: Tensor  # [experts, hidden]
    bias: Tensor | None = None  # added to the logits
    correction: Tensor | None = None  # added to the scores for the choice, and not for the weights


def route_reference(router: Router, x: Tensor) -> tuple[Tensor, Tensor]:
    """int64 ids and float32 weights, each [tokens, top_k]. It computes in float32, and reads nothing back."""
    selection, bias = router.selection, None if router.bias is None else router.bias.float()
    with torch.autocast(x.device.type, enabled=False):
        logits = linear(x.float(), router.weight.float(), bias)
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
    return ids, weights * selection.scale
