"""Mixtures of experts: each token through the experts that it chose, and their weighted sum."""

from gemcut.backend.torch.ops.experts.dispatch import multiply, route, route_of, takes_kernel, why_no_kernel
from gemcut.backend.torch.ops.experts.router import Router, Selection
from gemcut.backend.torch.ops.experts.stack import Activation, Biases, Stack, Weights, by_expert

__all__ = [
    "Activation",
    "Biases",
    "Router",
    "Selection",
    "Stack",
    "Weights",
    "by_expert",
    "multiply",
    "route",
    "route_of",
    "takes_kernel",
    "why_no_kernel",
]
