"""Gemma 3's text model: a norm after each part too, gains that count from 1, and two rotary embeddings."""

from typing import Any

from gemcut.engine.architectures import llama
from gemcut.engine.architectures.registry import architecture, text_model
from gemcut.engine.batch import Batch
from gemcut.engine.parts import RmsNorm, Rotary
from gemcut.engine.sandwich import Sandwich, SandwichBlock, SandwichNetwork

_NORMS = (
    "input_layernorm",
    "post_attention_layernorm",
    "pre_feedforward_layernorm",
    "post_feedforward_layernorm",
)


class Gemma3Block(SandwichBlock):
    def __init__(self, layer: Any, rotaries: dict[str, Rotary]) -> None:
        a, m = layer.self_attn, layer.mlp
        self.attention = llama.attention(
            a, rotaries[a.layer_type], window=a.sliding_window, head_norms=(a.q_norm, a.k_norm), gain_offset=1
        )
        self.mlp = llama.gated_mlp(m)
        self.norms = [RmsNorm(getattr(layer, name), offset=1) for name in _NORMS]

    def __call__(self, h: Sandwich, batch: Batch) -> None:
        h.add((self.attention(h.norm(self.norms[0]), batch), self.norms[1]))
        h.add((self.mlp(h.norm(self.norms[2])), self.norms[3]))


@architecture("gemma3_text", family="Gemma 3")
def read(model: Any) -> SandwichNetwork:
    trunk = text_model(model)
    rotaries = {kind: Rotary(trunk.rotary_emb, layer_type=kind) for kind in trunk.rotary_emb.rope_type}
    blocks = [Gemma3Block(layer, rotaries) for layer in trunk.layers]
    return SandwichNetwork(trunk.embed_tokens, blocks, RmsNorm(trunk.norm, offset=1), model.lm_head)
