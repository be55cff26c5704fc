"""Mixtures of experts: each token through the experts that it chose, and their weighted sum."""

from gemcut.backend.torch.ops.experts.dispatch import (
    choose,
    is_by_token,
    mix,
    multiply,
    route_of,
    score,
    takes_kernel,
    takes_shared,
    why_no_kernel,
)
from gemcut.backend.torch.ops.experts.ending import Ending
from gemcut.backend.torch.ops.experts.router import Router, Scored, Selection
from gemcut.backend.torch.ops.experts.stack import Activation, Biases, Stack, Weights, by_expert

__all__ = [
    "Activation",
    "Biases",
    "Ending",
    "Router",
    "Scored",
    "Selection",
    "Stack",
    "Weights",
    "by_expert",
    "choose",
    "is_by_token",
    "mix",
    "multiply",
    "route_of",
    "score",
    "takes_kernel",
    "takes_shared",
    "why_no_kernel",
]
