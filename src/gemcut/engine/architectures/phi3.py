"""Phi-3 and Phi-4: Llama with its projections stored already joined."""

from typing import Any

from gemcut.engine.architectures import llama
from gemcut.engine.architectures.registry import architecture
from gemcut.engine.network import Network


class Phi3Block(llama.LlamaBlock):
    QKV, GATE_UP, ACTIVATION = ("qkv_proj",), ("gate_up_proj",), "activation_fn"


@architecture("phi3", family="Phi-3 and 4")
def read(model: Any) -> Network:
    return llama.read(model, Phi3Block)
