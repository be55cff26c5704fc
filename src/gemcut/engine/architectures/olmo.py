"""OLMo 2 and 3: norms after each part and none before, and QK norms over all heads together."""

from typing import Any

from gemcut.engine.architectures import llama
from gemcut.engine.architectures.registry import architecture, text_model
from gemcut.engine.parts import RmsNorm, Rotary
from gemcut.engine.sandwich import SandwichBlock, SandwichNetwork


def block(layer: Any, rotaries: dict[str | None, Rotary]) -> SandwichBlock:
    a = layer.self_attn
    rotary, window = rotaries[getattr(a, "attention_type", None)], getattr(a, "sliding_window", None)
    return SandwichBlock(
        llama.attention(a, rotary, window=window, wide_norms=(a.q_norm, a.k_norm)),
        llama.gated_mlp(layer.mlp),
        after=(RmsNorm(layer.post_attention_layernorm), RmsNorm(layer.post_feedforward_layernorm)),
    )


@architecture("olmo2", "olmo3", family="OLMo 2 and 3")
def read(model: Any) -> SandwichNetwork:
    trunk = text_model(model)
    kinds = trunk.rotary_emb.rope_type if isinstance(trunk.rotary_emb.rope_type, dict) else [None]
    rotaries = {kind: Rotary(trunk.rotary_emb, layer_type=kind) for kind in kinds}
    blocks = [block(layer, rotaries) for layer in trunk.layers]
    return SandwichNetwork(trunk.embed_tokens, blocks, RmsNorm(trunk.norm), model.lm_head)
