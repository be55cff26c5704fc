"""gpt-oss: attention with sinks, and a router with a bias. The experts hold their own biases and clamp."""

from typing import Any

from gemcut.engine.architectures import llama
from gemcut.engine.architectures.registry import architecture
from gemcut.engine.network import Network
from gemcut.engine.parts import Mixture, Router, Selection


class GptOssBlock(llama.LlamaBlock):
    def variant(self, a: Any) -> dict[str, Any]:
        return {"sinks": a.sinks}

    def feed_forward(self, layer: Any) -> Mixture:
        m = layer.mlp
        return Mixture(Router(m.router, Selection(m.router.top_k)), m.experts)


@architecture("gpt_oss", family="gpt-oss", packed=("attention", "experts"))
def read(model: Any) -> Network:
    return llama.read(model, GptOssBlock)
