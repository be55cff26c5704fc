"""DeepSeek-V3 and GLM-4.7-Flash: latent attention, and mixtures with a shared expert."""

from typing import Any

from gemcut.engine.architectures.llama import PreNormBlock, gated_mlp
from gemcut.engine.architectures.registry import architecture, text_model
from gemcut.engine.network import Network
from gemcut.engine.parts import GatedMlp, LatentAttention, Mixture, RmsNorm, Rotary, Router, Selection


def feed_forward(m: Any) -> GatedMlp | Mixture:
    """The first few blocks have a dense MLP."""
    return (
        Mixture(router(m), m.experts, gated_mlp(m.shared_experts)) if hasattr(m, "experts") else gated_mlp(m)
    )


def router(m: Any) -> Router:
    """Group-limited routing by sigmoid scores, with a load-balancing bias that affects only the choice."""
    c = m.config
    selection = Selection(
        c.num_experts_per_tok,
        "sigmoid",
        renormalize=c.norm_topk_prob,
        scale=c.routed_scaling_factor,
        groups=c.n_group,
        top_groups=c.topk_group,
    )
    return Router(m.gate, selection, correction=m.gate.e_score_correction_bias)


@architecture("deepseek_v3", family="DeepSeek-V3", packed=("attention", "mlp", "experts"))
@architecture("glm4_moe_lite", family="GLM-4.7-Flash", packed=("attention", "mlp", "experts"))
def read(model: Any) -> Network:
    trunk = text_model(model)
    rotary = Rotary(trunk.rotary_emb, trunk.config.rope_interleave)
    blocks = [
        PreNormBlock(layer, LatentAttention(layer.self_attn, rotary), feed_forward(layer.mlp))
        for layer in trunk.layers
    ]
    return Network(trunk.embed_tokens, blocks, RmsNorm(trunk.norm), model.lm_head)
