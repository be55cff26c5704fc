"""Nemotron-H: each block has a single part, which is Mamba-2, attention without RoPE, an MLP or a mixture."""

from typing import Any

from gemcut.engine.architectures import deepseek_v3, llama
from gemcut.engine.architectures.registry import architecture, text_model
from gemcut.engine.batch import Batch
from gemcut.engine.network import Block, Network
from gemcut.engine.parts import GatedMlp, Mamba2, Mixer, Mixture, Part, Projection, RmsNorm
from gemcut.engine.sandwich import Ready, check_junction_width
from gemcut.engine.stream import Normed, Product, Stream, Sum


class NemotronBlock(Block):
    def __init__(self, layer: Any) -> None:
        self.norm, self.part = RmsNorm(layer.norm), _part(layer.mixer)

    def __call__(self, h: Stream, batch: Batch) -> None:
        x = h.norm(self.norm)
        h.add(self.part(x, batch) if isinstance(self.part, Mixer) else self.part(x))


class LatentMixture(Part):
    """The routed experts work on a narrower projection. The router and the shared expert read the input."""

    def __init__(self, m: Any) -> None:
        self.routed, self.shared = Mixture(deepseek_v3.router(m), m.experts), _mlp(m.shared_experts)
        self.narrow, self.widen = Projection(m.fc1_latent_proj), Projection(m.fc2_latent_proj)
        check_junction_width(self.widen.outputs)  # that kernel adds the shared expert's result

    def __call__(self, x: Normed) -> Sum:
        scored = self.routed(x).scored
        latent = self.routed.finish(scored._replace(x=self.narrow(scored.x)))
        return Sum(Product(self.widen, latent), self.shared(Ready(scored.x)))


def _part(m: Any) -> Mixer | GatedMlp | Mixture | LatentMixture:
    if hasattr(m, "conv1d"):
        return Mamba2(m)
    if hasattr(m, "q_proj"):
        return llama.attention(m, None)
    if not hasattr(m, "experts"):
        return _mlp(m)
    if getattr(m.config, "moe_latent_size", None):
        return LatentMixture(m)
    return Mixture(deepseek_v3.router(m), m.experts, _mlp(m.shared_experts))


def _mlp(m: Any) -> GatedMlp:
    return GatedMlp([m.up_proj], m.down_proj, m.act_fn)


@architecture("nemotron_h", family="Nemotron-H", packed=("attention", "recurrent", "mlp", "experts"))
def read(model: Any) -> Network:
    trunk = text_model(model)
    blocks = [NemotronBlock(layer) for layer in trunk.layers]
    return Network(trunk.embeddings, blocks, RmsNorm(trunk.norm_f), model.lm_head)
