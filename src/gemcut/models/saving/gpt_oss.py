"""Writes gpt-oss as it is published, which is the only quantised form of it that other tools read."""

from collections.abc import Container, Iterable
from typing import Any

import torch
from torch import nn

from gemcut.backend.torch.linear import Linear
from gemcut.backend.torch.ops.experts.stacking import join_gate
from gemcut.checkpoints.writer import Writer, Written
from gemcut.formats import Mxfp4Weight
from gemcut.formats.mxfp4 import GROUP
from gemcut.models.experts import PackedExperts, SeparateExperts, holds_experts

MODEL_TYPE = "gpt_oss"
FAULT = (
    "it reads gpt-oss's experts only plain, or as they are published",
    'quantise to "mxfp4" with skip="self_attn" and a plain head, or pass skip="experts"',
)
_PLAIN = ("model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head")
_SETTINGS = {"strategy": "group", "group_size": GROUP, "symmetric": True}


def has_published_layout(model: Any) -> bool:
    """Whether it is gpt-oss with every expert in whole groups of MXFP4, and nothing else quantised."""
    return model.config.model_type == MODEL_TYPE and all(map(_fits, model.modules()))


def _fits(module: nn.Module) -> bool:
    if not isinstance(module, PackedExperts):
        return not (isinstance(module, Linear | SeparateExperts) or holds_experts(module))
    layouts = [stack.packed.layout for stack in module.stacks]
    return all(layout.format == Mxfp4Weight.format and layout.k % GROUP == 0 for layout in layouts)


class GptOssWriter(Writer):
    def add_experts(self, name: str, experts: PackedExperts) -> None:
        weights = [[weight.to("cpu") for weight in experts.quantized(index)] for index in range(len(experts))]
        for field, suffix in (("codes", "blocks"), ("scales", "scales")):
            *inner, down = (
                torch.stack([getattr(one, field) for one in role]) for role in zip(*weights, strict=True)
            )
            for key, stack in (("gate_up_proj", join_gate(inner, "interleaved")), ("down_proj", down)):
                stack = stack.unflatten(2, (-1, GROUP // 2)) if field == "codes" else stack
                self.add(f"{name}.{key}_{suffix}", stack)
        for index, expert in enumerate(weights):
            for part, weight in zip(experts.names, expert, strict=True):
                layer = f"{name}.{index}.{part}"
                self.layers[layer] = Written(weight.format, _SETTINGS, weight.shape, (layer,), None)

    def finish(self, plain_layers: Iterable[str], heads: Container[str] = ()) -> dict[str, Any]:
        super().finish(plain_layers, heads)
        return {"quant_method": "mxfp4", "modules_to_not_convert": list(_PLAIN)}
