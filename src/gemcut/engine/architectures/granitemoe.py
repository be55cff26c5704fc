"""Granite's mixture: Mixtral with multipliers on the embeddings, on each addition and on the logits."""

from typing import Any

from gemcut.engine.architectures import llama
from gemcut.engine.architectures.registry import architecture, text_model
from gemcut.engine.batch import Batch
from gemcut.engine.network import Network
from gemcut.engine.parts import Mixture, Rotary, Router, Selection
from gemcut.engine.stream import Stream


class GraniteMoeBlock(llama.LlamaBlock):
    def __init__(self, layer: Any, rotary: Rotary, window: int | None) -> None:
        super().__init__(layer, rotary, window)
        self.multiplier = layer.residual_multiplier

    def feed_forward(self, layer: Any) -> Mixture:
        m = layer.block_sparse_moe
        return Mixture(Router(m.router, Selection(m.router.top_k)), m.experts)

    def launches_torch(self, rows: int) -> bool:
        return self.multiplier != 1

    def __call__(self, h: Stream, batch: Batch) -> None:
        h.add(self.attention(h.norm(self.norms[0]), batch), scale=self.multiplier)
        h.add(self.mlp(h.norm(self.norms[1])), scale=self.multiplier)


@architecture("granitemoe", family="Granite MoE", packed=("attention", "experts"))
def read(model: Any) -> Network:
    network = llama.read(model, GraniteMoeBlock)
    network.embedding_scale = text_model(model).embedding_multiplier
    network.logit_divisor = model.config.logits_scaling
    return network
