"""Multi-head latent attention (MLA), which caches one latent a token in place of its keys and values.

The projection from the latent to each head's keys is folded into the queries, and that to its values is
applied after the attention. Both need its weights head by head, so they are expanded for the step.
"""

from typing import Any

import torch
from torch import Tensor

from gemcut.backend.torch.linear import Linear
from gemcut.backend.torch.ops import latent
from gemcut.core.latent import LATENT_WIDTH, ROTARY_WIDTH
from gemcut.engine.batch import Batch
from gemcut.engine.parts import adapters
from gemcut.engine.parts.attention import Rotary
from gemcut.engine.parts.base import Binding, Input, Mixer, Unsupported
from gemcut.engine.parts.norm import read_norm
from gemcut.engine.parts.projection import Projection, linear_layer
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
        self._up, adapted = adapters.unwrap(a.kv_b_proj)
        if adapted or linear_layer(self._up) is not self._up or self._up.bias is not None:
            raise Unsupported("its kv_b_proj has an adapter or a bias, and cannot be folded into the queries")

    def attach(self, binding: Binding) -> None:
        a, (latent_norm, *query_norm) = (
            self._module,
            [(binding.mirror(gain), eps) for gain, eps in self._norms],
        )
        self._variant = latent.Variant(
            self.cached, a.num_heads, a.scaling, self.rotary.op, latent_norm, next(iter(query_norm), None)
        )
        self._dtype = binding.dtype
        packed = self._up.packed if isinstance(self._up, Linear) else None
        self._stored_order = (
            None if packed is None or packed.order is None else _inverse(packed.order, self.cached.size)
        )

    def launches_torch(self, rows: int) -> bool:
        return True

    def __call__(self, x: Input, batch: Batch) -> Product:
        paged, variant, key_size = batch.paged(self.layer), self._variant, self._module.qk_nope_head_dim
        queries = latent.append(variant, x.feed(self.compress), paged)
        queries = (self.queries(queries) if self.queries else queries).unflatten(1, (variant.heads, -1))
        to_keys, to_values = self._expanded().unflatten(0, (variant.heads, -1)).tensor_split([key_size], 1)
        absorbed = torch.bmm(queries[..., :key_size].transpose(0, 1), to_keys)
        mixed = latent.attend(variant, absorbed, queries[..., key_size:], paged)
        out = mixed.new_empty(len(mixed), variant.heads, to_values.shape[1])
        torch.bmm(mixed.transpose(0, 1), to_values.mT, out=out.transpose(0, 1))
        return Product(self.out, out.flatten(1))

    def _expanded(self) -> Tensor:
        """kv_b_proj's weight."""
        up: Any = self._up
        if not isinstance(up, Linear):
            return up.weight.to(self._dtype)
        if not up.codes.is_cuda:
            return up.dequantize().to(self._dtype)
        order = self._stored_order
        columns = up.in_features if order is None else up.packed.columns
        weight = up.matmul.native.dequantize(0, up.out_features, self._dtype, columns)
        return weight if order is None else weight.index_select(1, order)


def _inverse(order: Tensor, inputs: int) -> Tensor:
    """Where each input is stored in a layer with act-order, whose padding is -1."""
    return order.argsort()[-inputs:]
