"""GLM-4.5's mixture: dense blocks first, then DeepSeek-V3's router beside a shared expert."""

from typing import Any

from gemcut.engine.architectures import llama
from gemcut.engine.architectures.registry import architecture
from gemcut.engine.network import Network
from gemcut.engine.parts import GatedMlp, Mixture, Router, Selection


class Glm4MoeBlock(llama.LlamaBlock):
    def feed_forward(self, layer: Any) -> GatedMlp | Mixture:
        if not hasattr(m := layer.mlp, "experts"):
            return self.gated_mlp(m)
        config = m.config
        selection = Selection(
            config.num_experts_per_tok,
            "sigmoid",
            renormalize=config.norm_topk_prob,
            scale=config.routed_scaling_factor,
            groups=config.n_group,
            top_groups=config.topk_group,
        )
        router = Router(m.gate, selection, correction=m.gate.e_score_correction_bias)
        return Mixture(router, m.experts, self.gated_mlp(m.shared_experts))


@architecture("glm4_moe")
def read(model: Any) -> Network:
    return llama.read(model, Glm4MoeBlock)
