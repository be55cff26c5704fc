"""A whole decoder-only model, bound to the weights of the modules that it was read from."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gemcut.backend.torch.dispatch import device_for
from gemcut.engine.batch import Batch
from gemcut.engine.cache import Cached, paged
from gemcut.engine.parts import Attention, Binding, Gains, Mixer, Part, RmsNorm, Rotary, Unsupported
from gemcut.engine.stream import Stream


class Block(Part):
    """One layer of an architecture."""

    def __call__(self, h: Stream, batch: Batch) -> None:
        raise NotImplementedError


class Network(Part):
    """An embedding, blocks, a final norm and a head.

    The constructor only inspects the modules, so `explain` can use it without weights. `bind` then joins
    their weights and allocates what the kernels need.
    """

    dtype: torch.dtype
    embedding_scale: float = 1
    logit_divisor: float = 1
    logit_cap: float | None = None

    def __init__(self, embedding: nn.Module, blocks: Sequence[Any], norm: RmsNorm, head: nn.Module) -> None:
        self.embedding, self.blocks, self.norm, self.head = embedding, list(blocks), norm, head
        self.width = norm.width
        if any(other.width != norm.width for other in self.find(RmsNorm)):
            raise Unsupported("its norms differ in width")
        self.rotaries = self.find(Rotary)
        # From this padded length on, transformers' result depends on a row's padding, and the engine's not.
        sharpenings = (one.variant.sharpening for one in self.find(Attention) if one.counts_padding)
        self.padding_counts_from = min((one.period for one in sharpenings if one), default=math.inf)
        self.cached: list[Cached] = [_cached(block, index) for index, block in enumerate(self.blocks)]
        self.check()

    def check(self) -> None:
        if not paged(self.cached):
            raise Unsupported("it has no attention")

    def bind(self, binding: Binding) -> None:
        self.dtype, self._binding = binding.dtype, binding
        self._gains = Gains(self.find(RmsNorm), self._binding)
        for part in self.find(Part):
            part.attach(self._binding)
        self._launches_torch = [part.launches_torch for part in self.find(Part) if part is not self]
        # On an untested GPU any new step may start a kernel's self-check, which cannot run in a recording.
        self.checks_kernels = not device_for(binding.device, binding.policy).tested

    def refresh(self) -> None:
        """Updates the kernels' copies of norm gains, biases and adapters, which training may have changed."""
        self._binding.refresh()
        self._gains.rescale()

    def is_own(self, rows: int) -> bool:
        """Whether `forward` launches only gemcut's kernels, so that its graph needs no stream capture."""
        return not (self.launches_torch(rows) or any(inner(rows) for inner in self._launches_torch))

    def embed(self, tokens: Tensor, out: Tensor) -> None:
        """`tokens` are ids, or embeddings already."""
        embedding = self.embedding
        if tokens.is_floating_point():
            out.copy_(tokens)
        elif (
            type(embedding) is nn.Embedding
            and embedding.max_norm is None
            and embedding.weight.dtype == out.dtype
        ):
            torch.index_select(embedding.weight, 0, tokens, out=out)  # one launch, where the module takes two
        else:
            out.copy_(self._binding.call(embedding, tokens))
        if self.embedding_scale != 1:
            out *= self.embedding_scale

    def forward(self, hidden: Tensor, batch: Batch) -> None:
        """From embeddings to the last hidden states, in place."""
        h = Stream(hidden)
        for block in self.blocks:
            block(h, batch)
        h.norm(self.norm).values(out=hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self._binding.call(self.head, hidden)
        if cap := self.logit_cap:
            logits = logits.div_(cap).tanh_().mul_(cap)
        return logits if self.logit_divisor == 1 else logits / self.logit_divisor


def _cached(block: Part, index: int) -> Cached:
    """What a block caches: None if it has no mixer, or shares an earlier block's KV cache."""
    mixers = [mixer for mixer in block.find(Mixer) if mixer.layer >= index]
    if [mixer.layer for mixer in mixers] not in ([], [index]):
        raise Unsupported("its blocks do not each have one layer of the cache")
    return mixers[0].cached if mixers else None
