"""Ministral 3: Llama whose queries grow with the position, so that attention stays sharp in a long text."""

from typing import Any

from gemcut.backend.torch.ops.attention import Sharpening
from gemcut.engine.architectures import llama
from gemcut.engine.architectures.registry import architecture
from gemcut.engine.network import Network


class Ministral3Block(llama.LlamaBlock):
    def variant(self, a: Any) -> dict[str, Any]:
        rope = a.config.rope_parameters
        return {
            "sharpening": Sharpening(rope["llama_4_scaling_beta"], rope["original_max_position_embeddings"])
        }


@architecture("ministral3", family="Ministral 3")
def read(model: Any) -> Network:
    return llama.read(model, Ministral3Block)
