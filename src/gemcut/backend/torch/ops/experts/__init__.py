"""Mixtures of experts: each token through the experts that it chose, and their weighted sum."""

from gemcut.backend.torch.ops.experts.stack import Activation, Biases, Stack, Weights, by_expert
from gemcut.backend.torch.ops.experts.stack import multiply_in_turn as multiply

__all__ = ["Activation", "Biases", "Stack", "Weights", "by_expert", "multiply"]
