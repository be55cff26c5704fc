"""Qwen 3.5 and Qwen3-Next: Gated DeltaNet in most blocks, gated attention in the rest, and gains from 1."""

from typing import Any

from gemcut.engine.architectures import llama
from gemcut.engine.architectures.registry import architecture, text_model
from gemcut.engine.batch import Batch
from gemcut.engine.network import Block, Network
from gemcut.engine.parts import (
    Attention,
    GatedDeltaNet,
    Mixture,
    RmsNorm,
    Rotary,
    Router,
    Selection,
)
from gemcut.engine.stream import Stream


class Qwen35Block(Block):
    def __init__(self, layer: Any, rotary: Rotary) -> None:
        is_linear = hasattr(layer, "linear_attn")
        self.mixer = _delta_net(layer.linear_attn) if is_linear else _attention(layer.self_attn, rotary)
        self.mlp = _mixture(layer.mlp) if hasattr(layer.mlp, "experts") else llama.gated_mlp(layer.mlp)
        self.norms = [
            RmsNorm(norm, offset=1) for norm in (layer.input_layernorm, layer.post_attention_layernorm)
        ]

    def __call__(self, h: Stream, batch: Batch) -> None:
        h.add(self.mixer(h.norm(self.norms[0]), batch))
        h.add(self.mlp(h.norm(self.norms[1])))


def _delta_net(m: Any) -> GatedDeltaNet:
    if hasattr(m, "in_proj_qkvz"):
        return GatedDeltaNet(m, [m.in_proj_qkvz], [m.in_proj_ba], interleaved=True)
    return GatedDeltaNet(m, [m.in_proj_qkv, m.in_proj_z], [m.in_proj_b, m.in_proj_a])


def _attention(a: Any, rotary: Rotary) -> Attention:
    return llama.attention(a, rotary, head_norms=(a.q_norm, a.k_norm), gain_offset=1, gated=True)


def _mixture(m: Any) -> Mixture:
    selection = Selection(m.gate.top_k, renormalize=getattr(m.gate, "norm_topk_prob", True))
    return Mixture(
        Router(m.gate, selection), m.experts, llama.gated_mlp(m.shared_expert), m.shared_expert_gate
    )


@architecture("qwen3_5_text", family="Qwen 3.5", packed=("attention", "recurrent", "mlp"))
@architecture("qwen3_5_moe_text", family="Qwen 3.5 MoE", packed=("attention", "recurrent", "mlp", "experts"))
@architecture("qwen3_next", family="Qwen3-Next", packed=("attention", "recurrent", "mlp", "experts"))
def read(model: Any) -> Network:
    trunk = text_model(model)
    rotary = Rotary(trunk.rotary_emb)
    blocks = [Qwen35Block(layer, rotary) for layer in trunk.layers]
    return Network(trunk.embed_tokens, blocks, RmsNorm(trunk.norm, offset=1), model.lm_head)
