"""Granite: Llama with multipliers on the embeddings, on each residual addition and on the logits.

Granite MoE has experts in place of MLPs. Granite 4 has Mamba-2 in most blocks, and may have both.
"""

from typing import Any

import torch

from gemcut.engine.architectures import llama
from gemcut.engine.architectures.registry import architecture, text_model
from gemcut.engine.batch import Batch
from gemcut.engine.network import Network
from gemcut.engine.parts import Binding, GatedMlp, Mamba2, Mixture, RmsNorm, Rotary, Router, Selection
from gemcut.engine.stream import Stream


class GraniteBlock(llama.PreNormBlock):
    def __init__(self, layer: Any, rotary: Rotary | None) -> None:
        mamba = getattr(layer, "mamba", None)
        mixer = llama.attention(layer.self_attn, rotary) if mamba is None else Mamba2(mamba)
        super().__init__(layer, mixer, _feed_forward(layer))
        self.multiplier = layer.residual_multiplier

    def launches_torch(self, rows: int) -> bool:
        return self.multiplier != 1

    def __call__(self, h: Stream, batch: Batch) -> None:
        h.add(self.mixer(h.norm(self.norms[0]), batch), scale=self.multiplier)
        h.add(self.mlp(h.norm(self.norms[1])), scale=self.multiplier)


def _feed_forward(layer: Any) -> GatedMlp | Mixture:
    if m := getattr(layer, "mlp", None):
        return llama.gated_mlp(m)
    m, moe = getattr(layer, "shared_mlp", None), layer.block_sparse_moe
    shared = None if m is None else GatedMlp([m.input_linear], m.output_linear, m.activation)
    if shared and moe is None:
        return shared
    return Mixture(Router(moe.router, Selection(moe.router.top_k)), moe.experts, shared)


class Granite(Network):
    blocks: list[GraniteBlock]

    def bind(self, binding: Binding) -> None:
        """Folds the residual multiplier away, so that the additions can be fused as Llama's are.

        The residual stream is stored divided by the multiplier. An RMS norm then gives the same result once
        its epsilon is rescaled. In float16 the larger values could overflow, so there torch multiplies.
        """
        multiplier, *others = {block.multiplier for block in self.blocks}
        if binding.dtype != torch.float16 and multiplier > 0 and not others:
            self.embedding_scale /= multiplier
            for norm in self.find(RmsNorm):
                norm.epsilon /= multiplier**2
            for block in self.blocks:
                block.multiplier = 1
        super().bind(binding)


@architecture("granite", family="Granite")
@architecture("granitemoe", family="Granite MoE", packed=("attention", "experts"))
@architecture("granitemoehybrid", family="Granite 4", packed=("attention", "recurrent", "mlp", "experts"))
def read(model: Any) -> Network:
    trunk = text_model(model)
    rotary = None if trunk.rotary_emb is None else Rotary(trunk.rotary_emb)
    blocks = [GraniteBlock(layer, rotary) for layer in trunk.layers]
    network = Granite(trunk.embed_tokens, blocks, RmsNorm(trunk.norm), model.lm_head)
    network.embedding_scale, network.logit_divisor = trunk.embedding_multiplier, model.config.logits_scaling
    return network
