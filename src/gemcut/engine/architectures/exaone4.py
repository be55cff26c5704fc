"""EXAONE 4: norms after each part and none before. Beside sliding layers, the full ones have no RoPE."""

from typing import Any

from gemcut.engine.architectures import llama
from gemcut.engine.architectures.registry import architecture, text_model
from gemcut.engine.parts import RmsNorm, Rotary
from gemcut.engine.sandwich import SandwichBlock, SandwichNetwork


def _block(layer: Any, rotary: Rotary) -> SandwichBlock:
    a = layer.self_attn
    rotates, window = a.is_sliding or a.sliding_window is None, a.sliding_window if a.is_sliding else None
    return SandwichBlock(
        llama.attention(a, rotary if rotates else None, window=window, head_norms=(a.q_norm, a.k_norm)),
        llama.gated_mlp(layer.mlp),
        after=(RmsNorm(layer.post_attention_layernorm), RmsNorm(layer.post_feedforward_layernorm)),
    )


@architecture("exaone4", family="EXAONE 4")
def read(model: Any) -> SandwichNetwork:
    trunk = text_model(model)
    rotary = Rotary(trunk.rotary_emb)
    blocks = [_block(layer, rotary) for layer in trunk.layers]
    return SandwichNetwork(trunk.embed_tokens, blocks, RmsNorm(trunk.norm), model.lm_head)
