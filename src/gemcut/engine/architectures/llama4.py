"""Llama 4: chunked attention, some layers without RoPE, and experts weighted on their input."""

from typing import Any

from torch import Tensor

from gemcut.backend.torch.ops import experts as ops
from gemcut.backend.torch.ops.attention import Sharpening
from gemcut.backend.torch.ops.elementwise import Norm
from gemcut.engine.architectures import llama
from gemcut.engine.architectures.registry import architecture
from gemcut.engine.network import Network
from gemcut.engine.parts import GatedMlp, Mixture, Rotary, Router, Selection, Unsupported
from gemcut.engine.parts.norm import read_epsilon


class InputWeightedMixture(Mixture):
    """The routing weight scales an expert's input, so torch makes a scaled copy of the token for each."""

    def launches_torch(self, rows: int) -> bool:
        return True

    def finish(self, scored: ops.Scored, residual: Tensor | None = None, norm: Norm | None = None) -> Any:
        x, (ids, weights) = scored.x, ops.choose(scored, self._binding.policy)
        copies = (x[:, None] * weights[..., None].to(x.dtype)).flatten(0, 1)
        y = self._binding.call(self._module, copies, ids.view(-1, 1), x.new_ones(len(copies), 1))
        y = y if len(y) == len(x) else y.unflatten(0, ids.shape).sum(1)
        shared = self.shared.of(x) if self.shared else None
        return ops.Ending(shared, None, residual, norm).apply(y.to(x.dtype))


class Llama4Block(llama.LlamaBlock):
    def __init__(self, layer: Any, rotary: Rotary, window: int | None) -> None:
        a = layer.self_attn
        is_chunked = a.config.layer_types[a.layer_idx] == "chunked_attention"
        super().__init__(layer, rotary, a.config.attention_chunk_size if is_chunked else None)

    def variant(self, a: Any) -> dict[str, Any]:
        sharpens = a.attn_temperature_tuning and not a.use_rope
        return {
            "chunked": True,
            # Llama 4 norms after RoPE and the kernels before. That is the same, as RoPE keeps lengths.
            "head_epsilon": read_epsilon(a.qk_norm) if hasattr(a, "qk_norm") else None,
            "sharpening": Sharpening(a.attn_scale, a.floor_scale, lead=1) if sharpens else None,
            "counts_padding": sharpens,
        }

    def feed_forward(self, layer: Any) -> GatedMlp | Mixture:
        m = layer.feed_forward
        if not layer.is_moe_layer:
            return llama.gated_mlp(m)
        if "down_proj" in m.experts._parameters:  # transformers' own module cannot run chosen experts
            raise Unsupported("its experts are not quantised")
        router = Router(m.router, Selection(m.top_k, "sigmoid", renormalize=False))
        return InputWeightedMixture(router, m.experts, llama.gated_mlp(m.shared_expert))


@architecture(
    "llama4_text",
    family="Llama 4",
    packed=("attention", "mlp", "experts"),
    caveat="a padded batch that may reach 8,192 tokens takes the stock loop",
)
def read(model: Any) -> Network:
    return llama.read(getattr(model, "language_model", model), Llama4Block, interleaved=True)
