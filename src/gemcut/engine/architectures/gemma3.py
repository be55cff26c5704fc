"""Gemma 3: norms before and after each part that multiply by 1 + weight, and two sets of RoPE."""

from functools import partial
from typing import Any

from gemcut.engine.architectures import llama
from gemcut.engine.architectures.registry import architecture, text_model
from gemcut.engine.parts import RmsNorm, Rotary
from gemcut.engine.sandwich import SandwichBlock, SandwichNetwork


def _block(layer: Any, rotaries: dict[str, Rotary]) -> SandwichBlock:
    a, norm = layer.self_attn, partial(RmsNorm, offset=1)
    options = {"window": a.sliding_window, "head_norms": (a.q_norm, a.k_norm), "gain_offset": 1}
    return SandwichBlock(
        llama.attention(a, rotaries[a.layer_type], **options),
        llama.gated_mlp(layer.mlp),
        before=(norm(layer.input_layernorm), norm(layer.pre_feedforward_layernorm)),
        after=(norm(layer.post_attention_layernorm), norm(layer.post_feedforward_layernorm)),
    )


@architecture("gemma3_text", family="Gemma 3")
def read(model: Any) -> SandwichNetwork:
    trunk = text_model(model)
    rotaries = {kind: Rotary(trunk.rotary_emb, layer_type=kind) for kind in trunk.rotary_emb.rope_type}
    blocks = [_block(layer, rotaries) for layer in trunk.layers]
    return SandwichNetwork(trunk.embed_tokens, blocks, RmsNorm(trunk.norm, offset=1), model.lm_head)
