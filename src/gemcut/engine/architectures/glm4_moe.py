"""GLM-4.5's mixture: dense blocks first, then DeepSeek-V3's router beside a shared expert."""

from typing import Any

from gemcut.engine.architectures import deepseek_v3, llama
from gemcut.engine.architectures.registry import architecture
from gemcut.engine.network import Network
from gemcut.engine.parts import GatedMlp, Mixture


class Glm4MoeBlock(llama.LlamaBlock):
    def feed_forward(self, layer: Any) -> GatedMlp | Mixture:
        return deepseek_v3.feed_forward(layer.mlp)


@architecture("glm4_moe", family="GLM-4.5", packed=("attention", "mlp", "experts"))
def read(model: Any) -> Network:
    return llama.read(model, Glm4MoeBlock)
