"""Qwen2's and Qwen3's mixtures. Some blocks may be dense, and Qwen2 adds a gated shared expert."""

from typing import Any

from gemcut.engine.architectures import llama
from gemcut.engine.architectures.registry import architecture
from gemcut.engine.network import Network
from gemcut.engine.parts import GatedMlp, Mixture, Rotary, Router, Selection


def feed_forward(m: Any) -> GatedMlp | Mixture:
    if not hasattr(m, "experts"):
        return llama.gated_mlp(m)
    router = Router(m.gate, Selection(m.gate.top_k, renormalize=getattr(m.gate, "norm_topk_prob", True)))
    if not hasattr(m, "shared_expert"):
        return Mixture(router, m.experts)
    return Mixture(router, m.experts, llama.gated_mlp(m.shared_expert), m.shared_expert_gate)


class QwenMoeBlock(llama.LlamaBlock):
    def __init__(self, layer: Any, rotary: Rotary, window: int | None) -> None:
        super().__init__(layer, rotary, None)  # the config's window is only for the layers that name it

    def feed_forward(self, layer: Any) -> GatedMlp | Mixture:
        return feed_forward(layer.mlp)


@architecture("qwen2_moe", "qwen3_moe", family="Qwen2 and 3 MoE", packed=("attention", "mlp", "experts"))
def read(model: Any) -> Network:
    return llama.read(model, QwenMoeBlock)
