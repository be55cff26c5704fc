"""OLMo 2 and 3: norms after each part and none before, and one over all queries and one over all keys."""

from typing import Any

from gemcut.engine.architectures import llama
from gemcut.engine.architectures.registry import architecture, text_model
from gemcut.engine.batch import Batch
from gemcut.engine.parts import RmsNorm, Rotary
from gemcut.engine.sandwich import Sandwich, SandwichBlock, SandwichNetwork


class OlmoBlock(SandwichBlock):
    def __init__(self, layer: Any, rotaries: dict[str | None, Rotary]) -> None:
        a, m = layer.self_attn, layer.mlp
        rotary, window = rotaries[getattr(a, "attention_type", None)], getattr(a, "sliding_window", None)
        self.attention = llama.attention(a, rotary, window=window, wide_norms=(a.q_norm, a.k_norm))
        self.mlp = llama.gated_mlp(m)
        self.norms = [RmsNorm(layer.post_attention_layernorm), RmsNorm(layer.post_feedforward_layernorm)]

    def __call__(self, h: Sandwich, batch: Batch) -> None:
        h.add((self.attention(h.plain(), batch), self.norms[0]))
        h.add((self.mlp(h.plain()), self.norms[1]))


@architecture("olmo2", "olmo3", family="OLMo 2 and 3")
def read(model: Any) -> SandwichNetwork:
    trunk = text_model(model)
    kinds = trunk.rotary_emb.rope_type if isinstance(trunk.rotary_emb.rope_type, dict) else [None]
    rotaries = {kind: Rotary(trunk.rotary_emb, layer_type=kind) for kind in kinds}
    blocks = [OlmoBlock(layer, rotaries) for layer in trunk.layers]
    return SandwichNetwork(trunk.embed_tokens, blocks, RmsNorm(trunk.norm), model.lm_head)
