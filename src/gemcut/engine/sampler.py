"""From a batch's logits to its next tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gemcut.backend.torch.ops import sampling
from gemcut.backend.torch.ops.sampling import Sampling


class Sampler:
    """Draws from torch's generator just as `torch.multinomial` does, so a seed gives the same tokens."""

    def __init__(
        self, settings: Sequence[Sampling], draws: bool, seen: Tensor | None, device: torch.device
    ) -> None:
        """Greedy unless `draws`. `seen` marks the tokens for the repetition penalty, and is updated."""
        self._settings, self._draws, self._seen = sampling.pack(settings, device), draws, seen
        self.failed = torch.zeros(1, dtype=torch.long, device=device)  # set if a row cannot be sampled

    def __call__(self, logits: Tensor, use_kernel: bool = True) -> Tensor:
        noise = None
        if self._draws:
            noise = torch.empty(logits.shape, dtype=torch.float32, device=logits.device).exponential_()
        op = sampling.sample if use_kernel else sampling.sample_reference
        return op(logits, self._settings, noise, self._seen, self.failed)
