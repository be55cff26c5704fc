"""GLM-4 since its 0414 release: norms before and after each part, and interleaved RoPE on half of a head."""

from typing import Any

from gemcut.engine.architectures import llama
from gemcut.engine.architectures.registry import architecture, text_model
from gemcut.engine.parts import RmsNorm, Rotary
from gemcut.engine.sandwich import SandwichBlock, SandwichNetwork


def _block(layer: Any, rotary: Rotary) -> SandwichBlock:
    return SandwichBlock(
        llama.attention(layer.self_attn, rotary),
        llama.gated_mlp(layer.mlp),
        before=(RmsNorm(layer.input_layernorm), RmsNorm(layer.post_attention_layernorm)),
        after=(RmsNorm(layer.post_self_attn_layernorm), RmsNorm(layer.post_mlp_layernorm)),
    )


@architecture("glm4", family="GLM-4-0414")
def read(model: Any) -> SandwichNetwork:
    trunk = text_model(model)
    rotary = Rotary(trunk.rotary_emb, interleaved=True)
    blocks = [_block(layer, rotary) for layer in trunk.layers]
    return SandwichNetwork(trunk.embed_tokens, blocks, RmsNorm(trunk.norm), model.lm_head)
