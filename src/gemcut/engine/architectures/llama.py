"""Llama, and the families that differ only in biases, sliding windows, QK norms and RoPE.

The other architectures build on its blocks and its readers of modules.
"""

from typing import Any

from gemcut.engine.architectures.registry import architecture, text_model
from gemcut.engine.batch import Batch
from gemcut.engine.network import Block, Network
from gemcut.engine.parts import Attention, GatedMlp, Mixer, Mixture, RmsNorm, Rotary
from gemcut.engine.stream import Stream


def attention(a: Any, rotary: Rotary | None, **more: Any) -> Attention:
    """Reads a module with Llama's names, or Phi-3's. `more` are further arguments of `Attention`."""
    qkv = [a.qkv_proj] if hasattr(a, "qkv_proj") else [a.q_proj, a.k_proj, a.v_proj]
    return Attention(
        qkv, a.o_proj, layer=a.layer_idx, head_size=a.head_dim, scale=a.scaling, rotary=rotary, **more
    )


def gated_mlp(m: Any) -> GatedMlp:
    """Reads a module with Llama's names, or Phi-3's."""
    gate_up = [m.gate_up_proj] if hasattr(m, "gate_up_proj") else [m.gate_proj, m.up_proj]
    return GatedMlp(gate_up, m.down_proj, m.activation_fn if hasattr(m, "activation_fn") else m.act_fn)


class PreNormBlock(Block):
    """The usual decoder layer: h += mixer(norm(h)), then h += mlp(norm(h))."""

    def __init__(self, layer: Any, mixer: Mixer, mlp: GatedMlp | Mixture, gain_offset: float = 0) -> None:
        self.mixer, self.mlp = mixer, mlp
        modules = layer.input_layernorm, layer.post_attention_layernorm
        self.norms = [RmsNorm(module, gain_offset) for module in modules]

    def __call__(self, h: Stream, batch: Batch) -> None:
        h.add(self.mixer(h.norm(self.norms[0]), batch))
        h.add(self.mlp(h.norm(self.norms[1])))


class LlamaBlock(PreNormBlock):
    """A close relative of Llama overrides `variant` or `feed_forward`, and passes its class to `read`."""

    def __init__(self, layer: Any, rotary: Rotary, window: int | None) -> None:
        """`window` is the config's sliding window, for an attention module that does not name its own."""
        a = layer.self_attn
        options = {
            "window": getattr(a, "sliding_window", window),
            "head_norms": (a.q_norm, a.k_norm) if hasattr(a, "q_norm") else None,
        }
        mixer = attention(a, rotary if getattr(a, "use_rope", True) else None, **options | self.variant(a))
        super().__init__(layer, mixer, self.feed_forward(layer))

    def variant(self, a: Any) -> dict[str, Any]:
        """Arguments of `Attention` that add to Llama's, or replace them."""
        return {}

    def feed_forward(self, layer: Any) -> GatedMlp | Mixture:
        return gated_mlp(layer.mlp)


@architecture("llama", family="Llama")
@architecture("mistral", "ministral", family="Mistral")
@architecture("phi3", family="Phi-3 and 4")
@architecture("qwen2", "qwen3", family="Qwen2 and 3")
@architecture("smollm3", family="SmolLM3")
def read(model: Any, block: type[LlamaBlock] = LlamaBlock, interleaved: bool = False) -> Network:
    trunk = text_model(model)
    window, rotary = getattr(trunk.config, "sliding_window", None), Rotary(trunk.rotary_emb, interleaved)
    blocks = [block(layer, rotary, window) for layer in trunk.layers]
    return Network(trunk.embed_tokens, blocks, RmsNorm(trunk.norm), model.lm_head)


@architecture("ernie4_5", family="ERNIE 4.5")
@architecture("glm", family="GLM-4")
@architecture("helium", family="Helium")
def read_interleaved(model: Any) -> Network:
    """For RoPE that pairs neighbouring dimensions of a head, where Llama's pairs its two halves."""
    return read(model, interleaved=True)
