"""Gemma 4: a norm after each part, a factor after each block, and heads that differ with the kind of layer.

Its mixture runs experts beside the dense MLP. Its small models have per-layer embeddings, and their last
blocks share the KV caches of earlier ones.
"""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from gemcut.engine.architectures import llama
from gemcut.engine.architectures.registry import architecture, text_model
from gemcut.engine.batch import GRAPH_ROWS, Batch
from gemcut.engine.parts import (
    Attention,
    Binding,
    Mixture,
    Part,
    Projection,
    RmsNorm,
    Rotary,
    Router,
    Selection,
)
from gemcut.engine.parts.norm import read_epsilon
from gemcut.engine.sandwich import Sandwich, SandwichNetwork
from gemcut.engine.stream import Product


class LayerInputs(Part):
    """Per-layer embeddings. transformers computes them before the CUDA graph runs, into a fixed buffer."""

    def __init__(self, trunk: Any) -> None:
        self._trunk, self._shape = trunk, (len(trunk.layers), trunk.hidden_size_per_layer_input)

    def attach(self, binding: Binding) -> None:
        self._binding, self._kept = binding, binding.zeros(GRAPH_ROWS, *self._shape, dtype=binding.dtype)
        self.values = self._kept

    def compute(self, tokens: Tensor, embeddings: Tensor) -> None:
        trunk, ids = self._trunk, None if tokens.is_floating_point() else tokens[None]
        own = trunk.get_per_layer_inputs(ids, embeddings[None])
        values = self._binding.call(trunk.project_per_layer_inputs, embeddings[None], own)[0]
        self.values = values.to(embeddings.dtype) if len(values) > GRAPH_ROWS else self._kept
        if len(values) <= GRAPH_ROWS:
            self._kept[: len(values)] = values


class LayerInput(Part):
    """A block's third part: a small gated MLP, with the per-layer embedding in place of an up-projection."""

    def __init__(self, layer: Any, inputs: LayerInputs) -> None:
        self.gate, self.down = Projection(layer.per_layer_input_gate), Projection(layer.per_layer_projection)
        self.norm, self.inputs = RmsNorm(layer.post_per_layer_input_norm), inputs
        self._activation, self._index = layer.act_fn, layer.layer_idx

    def launches_torch(self, rows: int) -> bool:
        return True

    def __call__(self, x: Tensor) -> Product:
        return Product(self.down, self._activation(self.gate(x)) * self.inputs.values[: len(x), self._index])


class Gemma4Block(Part):
    def __init__(self, layer: Any, attention: Attention, inputs: LayerInputs | None) -> None:
        m, self.attention, self._scalar = layer.mlp, attention, layer.layer_scalar
        self.mlp = llama.gated_mlp(m)
        self.own_input = LayerInput(layer, inputs) if inputs else None
        self.before_attention, self.after_attention = _norms(
            layer, "input_layernorm", "post_attention_layernorm"
        )
        self.before_mlp, self.after_mlp = _norms(
            layer, "pre_feedforward_layernorm", "post_feedforward_layernorm"
        )
        self.experts = None
        if getattr(layer, "enable_moe_block", False):
            self.mlp.down.follows_small_matmul = True  # beside experts, the dense MLP is narrow
            r = layer.router
            router = Router(r.proj, Selection(r.config.top_k_experts), scales=r.per_expert_scale)
            self.experts = Mixture(router, layer.experts)
            router_norm = RmsNorm(
                SimpleNamespace(weight=r.scale, eps=read_epsilon(r.norm)), scale=r.scalar_root_size
            )
            self.before_experts = [router_norm, *_norms(layer, "pre_feedforward_layernorm_2")]
            self.after_each = _norms(layer, "post_feedforward_layernorm_1", "post_feedforward_layernorm_2")

    def attach(self, binding: Binding) -> None:
        self._factor = binding.mirror(self._scalar)

    def __call__(self, h: Sandwich, batch: Batch) -> None:
        h.add((self.attention(h.norm(self.before_attention), batch), self.after_attention))
        factor = None if self.own_input else self._factor
        if self.experts:
            dense, routed, x = h.norms(self.before_mlp, *self.before_experts)
            by_mlp = self.mlp(dense).compute(), self.after_each[0]
            by_experts = self.experts.apart(routed.x, x.x), self.after_each[1]
            h.add(by_mlp, by_experts, through=self.after_mlp, factor=factor)
        else:
            h.add((self.mlp(h.norm(self.before_mlp)), self.after_mlp), factor=factor)
        if self.own_input:
            h.add((self.own_input(h.plain().x), self.own_input.norm), factor=self._factor)


class Gemma4(SandwichNetwork):
    inputs: LayerInputs | None
    placeholders: dict[int, int]  # the multimodal model embeds the tokens that stand for media as padding

    def attach(self, binding: Binding) -> None:
        self._embedded = None
        if self.placeholders:
            self._embedded = torch.arange(len(self.embedding.get_parameter("weight")), device=binding.device)
            for token, padding in self.placeholders.items():
                self._embedded[token : token + 1] = padding

    def embed(self, tokens: Tensor, out: Tensor) -> None:
        if self._embedded is not None and not tokens.is_floating_point():
            tokens = self._embedded.index_select(0, tokens)
        super().embed(tokens, out)
        if self.inputs:
            self.inputs.compute(tokens, out)


def _norms(layer: Any, *names: str) -> list[RmsNorm]:
    return [RmsNorm(getattr(layer, name)) for name in names]


def _attentions(trunk: Any) -> list[Attention]:
    rotaries = {kind: Rotary(trunk.rotary_emb, layer_type=kind) for kind in trunk.rotary_emb.rope_type}
    found = []
    owners: dict[str, Attention] = {}
    for a in (layer.self_attn for layer in trunk.layers):
        borrows = a.is_kv_shared_layer
        layers = [a.q_proj] if borrows else [one for one in (a.q_proj, a.k_proj, a.v_proj) if one is not None]
        attention = Attention(
            layers,
            a.o_proj,
            layer=a.layer_idx,
            head_size=a.head_dim,
            scale=a.scaling,
            rotary=rotaries[a.layer_type],
            window=a.sliding_window,
            head_norms=(a.q_norm, a.q_norm if borrows else a.k_norm),
            normed_values=True,
            lender=owners[a.layer_type] if borrows else None,
            keys_are_values=len(layers) == 2,
        )
        found.append(attention)
        if not borrows:
            owners[a.layer_type] = attention
    return found


@architecture("gemma4_text", "gemma4_unified_text", family="Gemma 4", packed=("attention", "mlp", "experts"))
def read(model: Any) -> Gemma4:
    trunk = text_model(model)
    inputs = LayerInputs(trunk) if getattr(trunk, "hidden_size_per_layer_input", 0) else None
    blocks = [Gemma4Block(*pair, inputs) for pair in zip(trunk.layers, _attentions(trunk), strict=True)]
    network = Gemma4(trunk.embed_tokens, blocks, RmsNorm(trunk.norm), model.lm_head)
    media = [getattr(model.config, f"{kind}_token_id", None) for kind in ("image", "video", "audio")]
    network.inputs, network.logit_cap = inputs, trunk.config.final_logit_softcapping
    network.placeholders = {token: trunk.config.pad_token_id for token in media if token is not None}
    return network
