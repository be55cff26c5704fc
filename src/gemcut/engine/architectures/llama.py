"""Llama, and the families that differ only in biases, windows, head norms and the rotary embedding."""

from typing import Any

from gemcut.engine.architectures.registry import architecture, text_model
from gemcut.engine.batch import Batch
from gemcut.engine.network import Block, Network
from gemcut.engine.parts import Attention, GatedMlp, Mixture, RmsNorm, Rotary
from gemcut.engine.stream import Stream


def attention(a: Any, rotary: Rotary | None, **more: Any) -> Attention:
    """For a module that has Llama's names. `more` are further arguments of `Attention`."""
    qkv = a.q_proj, a.k_proj, a.v_proj
    return Attention(
        qkv, a.o_proj, layer=a.layer_idx, head_size=a.head_dim, scale=a.scaling, rotary=rotary, **more
    )


def gated_mlp(m: Any) -> GatedMlp:
    return GatedMlp((m.gate_proj, m.up_proj), m.down_proj, m.act_fn)


class LlamaBlock(Block):
    QKV: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    GATE_UP: tuple[str, ...] = ("gate_proj", "up_proj")
    ACTIVATION = "act_fn"
    SINKS: str | None = None

    def __init__(self, layer: Any, rotary: Rotary, window: int | None) -> None:
        a = layer.self_attn
        self.attention = Attention(
            [getattr(a, name) for name in self.QKV],
            a.o_proj,
            layer=a.layer_idx,
            head_size=a.head_dim,
            scale=a.scaling,
            rotary=rotary if getattr(a, "use_rope", True) else None,
            window=getattr(a, "sliding_window", window),
            sinks=getattr(a, self.SINKS) if self.SINKS else None,
            head_norms=(a.q_norm, a.k_norm) if hasattr(a, "q_norm") else None,
            **self.variant(a),
        )
        self.mlp = self.feed_forward(layer)
        self.norms = [RmsNorm(layer.input_layernorm), RmsNorm(layer.post_attention_layernorm)]

    def variant(self, a: Any) -> dict[str, Any]:
        """Further arguments of `Attention`."""
        return {}

    def feed_forward(self, layer: Any) -> GatedMlp | Mixture:
        return self.gated_mlp(layer.mlp)

    def gated_mlp(self, m: Any) -> GatedMlp:
        return GatedMlp([getattr(m, name) for name in self.GATE_UP], m.down_proj, getattr(m, self.ACTIVATION))

    def __call__(self, h: Stream, batch: Batch) -> None:
        h.add(self.attention(h.norm(self.norms[0]), batch))
        h.add(self.mlp(h.norm(self.norms[1])))


@architecture("llama", family="Llama")
@architecture("mistral", "ministral", family="Mistral")
@architecture("qwen2", "qwen3", family="Qwen2 and 3")
@architecture("smollm3", family="SmolLM3")
def read(model: Any, block: type[LlamaBlock] = LlamaBlock, interleaved: bool = False) -> Network:
    trunk = text_model(model)
    window, rotary = getattr(trunk.config, "sliding_window", None), Rotary(trunk.rotary_emb, interleaved)
    blocks = [block(layer, rotary, window) for layer in trunk.layers]
    return Network(trunk.embed_tokens, blocks, RmsNorm(trunk.norm), model.lm_head)


@architecture("ernie4_5", family="ERNIE 4.5")
@architecture("helium", family="Helium")
def read_interleaved(model: Any) -> Network:
    return read(model, interleaved=True)
