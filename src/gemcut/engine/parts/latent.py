"""Multi-head latent attention (MLA), which caches one latent a token in place of its keys and values.

The projection from the latent to each head's keys is folded into the queries, and that to its values is
applied after the attention.
"""

from typing import Any

from torch import nn

from gemcut.backend.torch.ops import latent
from gemcut.backend.torch.ops.latent_projection import UpProjection, has_kernels
from gemcut.core.latent import LATENT_WIDTH, ROTARY_WIDTH
from gemcut.engine.batch import Batch
from gemcut.engine.parts import adapters
from gemcut.engine.parts.attention import Rotary
from gemcut.engine.parts.base import Binding, Input, Mixer, Unsupported
from gemcut.engine.parts.norm import read_norm
from gemcut.engine.parts.projection import Projection
from gemcut.engine.stream import Product


class LatentAttention(Mixer):
    cached: latent.Latents

    def __init__(self, a: Any, rotary: Rotary) -> None:
        has_rank = a.q_lora_rank is not None
        self.layer, self.rotary, self._module = a.layer_idx, rotary, a
        self.cached = latent.Latents(a.kv_lora_rank, a.qk_rope_head_dim)
        self.compress = Projection(a.q_a_proj if has_rank else a.q_proj, a.kv_a_proj_with_mqa)
        self.queries, self.out = Projection(a.q_b_proj) if has_rank else None, Projection(a.o_proj)
        self._norms = [read_norm(norm) for norm in (a.kv_a_layernorm, a.q_a_layernorm)[: 1 + has_rank]]
        sizes = a.kv_lora_rank, a.qk_rope_head_dim, self.compress.outputs
        if (
            any(size % 8 for size in sizes)
            or sizes[0] > LATENT_WIDTH
            or not rotary.size == sizes[1] <= ROTARY_WIDTH
        ):
            raise Unsupported(
                f"its latents and rotary keys have {sizes[0]} and {sizes[1]} values, and the kernels take "
                f"multiples of 8 up to {LATENT_WIDTH} and {ROTARY_WIDTH}"
            )
        up, adapted = adapters.unwrap(a.kv_b_proj)
        if adapted or not isinstance(up, nn.Linear) or up.bias is not None:
            raise Unsupported("its kv_b_proj has an adapter or a bias, and cannot be folded into the queries")
        self._up: nn.Linear = up

    def attach(self, binding: Binding) -> None:
        a, (latent_norm, *query_norm) = (
            self._module,
            [(binding.mirror(gain), eps) for gain, eps in self._norms],
        )
        self._variant = latent.Variant(
            self.cached, a.num_heads, a.scaling, self.rotary.op, latent_norm, next(iter(query_norm), None)
        )

    def launches_torch(self, rows: int) -> bool:
        return not has_kernels(self._up, self._module.num_heads, self._module.qk_nope_head_dim, rows)

    def __call__(self, x: Input, batch: Batch) -> Product:
        paged, variant, key_size = batch.paged(self.layer), self._variant, self._module.qk_nope_head_dim
        queries = latent.append(variant, x.feed(self.compress), paged)
        queries = (self.queries(queries) if self.queries else queries).unflatten(1, (variant.heads, -1))
        up = UpProjection(self._up, variant.heads, key_size, len(queries), queries.dtype)
        mixed = latent.attend(variant, up.absorb(queries[..., :key_size]), queries[..., key_size:], paged)
        return Product(self.out, up.expand(mixed))
