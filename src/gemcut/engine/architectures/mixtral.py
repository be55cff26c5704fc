"""Mixtral: Llama with experts in the place of every feed-forward block."""

from typing import Any

from gemcut.engine.architectures import llama
from gemcut.engine.architectures.registry import architecture
from gemcut.engine.network import Network
from gemcut.engine.parts import Mixture, Router, Selection


class MixtralBlock(llama.LlamaBlock):
    def feed_forward(self, layer: Any) -> Mixture:
        m = layer.mlp
        return Mixture(Router(m.gate, Selection(m.gate.top_k)), m.experts)


@architecture("mixtral", family="Mixtral", packed=("attention", "experts"))
def read(model: Any) -> Network:
    return llama.read(model, MixtralBlock)
