"""Nemotron-H: each block has a single part, which is Mamba-2, attention without RoPE, an MLP or a mixture."""

from typing import Any

from gemcut.engine.architectures import deepseek_v3, llama
from gemcut.engine.architectures.registry import architecture, text_model
from gemcut.engine.batch import Batch
from gemcut.engine.network import Block, Network
from gemcut.engine.parts import GatedMlp, Mamba2, Mixer, Mixture, RmsNorm, Unsupported
from gemcut.engine.stream import Stream


class NemotronBlock(Block):
    def __init__(self, layer: Any) -> None:
        self.norm, self.part = RmsNorm(layer.norm), _part(layer.mixer)

    def __call__(self, h: Stream, batch: Batch) -> None:
        x = h.norm(self.norm)
        h.add(self.part(x, batch) if isinstance(self.part, Mixer) else self.part(x))


def _part(m: Any) -> Mixer | GatedMlp | Mixture:
    if hasattr(m, "conv1d"):
        return Mamba2(m)
    if hasattr(m, "q_proj"):
        return llama.attention(m, None)
    if not hasattr(m, "experts"):
        return _mlp(m)
    if getattr(m.config, "moe_latent_size", None):
        raise Unsupported("its experts work on a latent of the hidden states")
    return Mixture(deepseek_v3.router(m), m.experts, _mlp(m.shared_experts))


def _mlp(m: Any) -> GatedMlp:
    return GatedMlp([m.up_proj], m.down_proj, m.act_fn)


@architecture(
    "nemotron_h",
    family="Nemotron-H",
    packed=("attention", "recurrent", "mlp", "experts"),
    caveat="a model with latent experts (moe_latent_size) takes the stock loop",
)
def read(model: Any) -> Network:
    trunk = text_model(model)
    blocks = [NemotronBlock(layer) for layer in trunk.layers]
    return Network(trunk.embeddings, blocks, RmsNorm(trunk.norm_f), model.lm_head)
