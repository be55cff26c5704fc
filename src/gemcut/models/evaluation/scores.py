"""Perplexity, and the distance of a model's predictions from its original's."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import kl_div, nll_loss

from gemcut.errors import ArgumentError
from gemcut.models.evaluation.texts import Texts
from gemcut.models.progress import track

_LARGEST_EXPONENT = 700.0  # math.exp overflows soon after


@dataclass(frozen=True)
class Scores:
    """Means over the predictions, of which a window has one for each token but its first."""

    tokens: int
    perplexity: float
    original_perplexity: float | None = None
    kl: float | None = None  # KL(original || model), in nats
    agreement: float | None = None  # the share of predictions with the same likeliest token


@torch.no_grad()
def score(model: Any, original: Any, texts: Texts) -> tuple[Scores, dict[str, Scores]]:
    """Returns the scores over all the text, and for each kind of text. `original` may be None."""
    sums = {kind: torch.zeros(6, dtype=torch.float64, device="cpu") for kind in texts}
    for kind, window in track([(kind, one) for kind, found in texts.items() for one in found], "Measuring"):
        ours = log_probabilities(model, window, "the model")
        following = torch.tensor(window[1:], device=ours.device)
        found: list[Any] = [len(window), len(following), nll_loss(ours, following, reduction="sum"), 0, 0, 0]
        if original is not None:
            theirs = log_probabilities(original, window, "the original").to(ours.device)
            agreeing = (ours.argmax(1) == theirs.argmax(1)).sum()
            found[3:] = nll_loss(theirs, following, reduction="sum"), divergence(ours, theirs), agreeing
        sums[kind] += sums[kind].new_tensor([float(value) for value in found])

    def means(totals: Tensor) -> Scores:
        tokens, count, *rest = totals.tolist()
        loss, original_loss, kl, agreement = (value / count for value in rest)
        ours, theirs = (math.exp(min(value, _LARGEST_EXPONENT)) for value in (loss, original_loss))
        return Scores(int(tokens), ours, *(() if original is None else (theirs, max(kl, 0.0), agreement)))

    return means(torch.stack(list(sums.values())).sum(0)), {kind: means(one) for kind, one in sums.items()}


def log_probabilities(model: Any, window: list[int], name: str) -> Tensor:
    """float32 [tokens - 1, vocabulary]."""
    ids = torch.tensor([window], device=model.get_input_embeddings().weight.device)
    logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits[0, :-1]
    # Some models mask tokens with minus infinity, which would make the KL divergence NaN.
    found = logits.log_softmax(1, dtype=torch.float32).clamp(min=-1e4)
    if found.isnan().any():
        raise ArgumentError(
            f"{name} gives logits that are not finite; if it is float16, use --dtype bfloat16"
        )
    return found


def divergence(ours: Tensor, theirs: Tensor) -> Tensor:
    return kl_div(ours, theirs, reduction="sum", log_target=True)
