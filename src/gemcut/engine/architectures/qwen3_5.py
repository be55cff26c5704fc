"""Qwen 3.5 and Qwen3-Next: Gated DeltaNet in most blocks, and attention with an output gate in the rest.

Their RMS norms multiply by 1 + weight.
"""

from typing import Any

from gemcut.engine.architectures import llama, qwen_moe
from gemcut.engine.architectures.registry import architecture, text_model
from gemcut.engine.network import Block, Network
from gemcut.engine.parts import Attention, GatedDeltaNet, RmsNorm, Rotary


def _block(layer: Any, rotary: Rotary) -> Block:
    is_linear = hasattr(layer, "linear_attn")
    mixer = _delta_net(layer.linear_attn) if is_linear else _attention(layer.self_attn, rotary)
    return llama.PreNormBlock(layer, mixer, qwen_moe.feed_forward(layer.mlp), gain_offset=1)


def _delta_net(m: Any) -> GatedDeltaNet:
    if hasattr(m, "in_proj_qkvz"):
        return GatedDeltaNet(m, [m.in_proj_qkvz], [m.in_proj_ba], interleaved=True)
    return GatedDeltaNet(m, [m.in_proj_qkv, m.in_proj_z], [m.in_proj_b, m.in_proj_a])


def _attention(a: Any, rotary: Rotary) -> Attention:
    return llama.attention(a, rotary, head_norms=(a.q_norm, a.k_norm), gain_offset=1, gated=True)


@architecture("qwen3_5_text", family="Qwen 3.5", packed=("attention", "recurrent", "mlp"))
@architecture("qwen3_5_moe_text", family="Qwen 3.5 MoE", packed=("attention", "recurrent", "mlp", "experts"))
@architecture("qwen3_next", family="Qwen3-Next", packed=("attention", "recurrent", "mlp", "experts"))
def read(model: Any) -> Network:
    trunk = text_model(model)
    rotary = Rotary(trunk.rotary_emb)
    blocks = [_block(layer, rotary) for layer in trunk.layers]
    return Network(trunk.embed_tokens, blocks, RmsNorm(trunk.norm, offset=1), model.lm_head)
