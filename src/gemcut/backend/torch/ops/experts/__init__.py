"""Mixtures of experts: each token through the experts that it chose, and their weighted sum."""

from gemcut.backend.torch.ops.experts.router import Router, Selection
from gemcut.backend.torch.ops.experts.router import route_reference as route
from gemcut.backend.torch.ops.experts.stack import Activation, Biases, Stack, Weights, by_expert
from gemcut.backend.torch.ops.experts.stack import multiply_in_turn as multiply

__all__ = [
    "READS_ROUTING_BACK",
    "Activation",
    "Biases",
    "Router",
    "Selection",
    "Stack",
    "Weights",
    "by_expert",
    "multiply",
    "route",
]

# Whether `multiply` waits for the GPU, so that no CUDA graph can hold it. `generate` and `explain` ask this.
READS_ROUTING_BACK = True
