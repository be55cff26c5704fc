"""Self-attention, and its rotary embedding."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from gemcut.backend.torch.dispatch import device_for
from gemcut.backend.torch.ops.attention import HeadNorms, Rotation, Variant, attend
from gemcut.backend.torch.ops.elementwise import Norm
from gemcut.backend.torch.ops.junction import Branch, join
from gemcut.backend.torch.ops.pages import E4M3, WIDTHS
from gemcut.core.elementwise import MOST_JUNCTION_WIDTH
from gemcut.engine.batch import Batch
from gemcut.engine.cache import KeysAndValues
from gemcut.engine.parts.base import Binding, Input, Mixer, Part, Unsupported
from gemcut.engine.parts.norm import read_norm
from gemcut.engine.parts.projection import Projection
from gemcut.engine.stream import Product
from gemcut.routing.attention import prefill_method


def fixed_rotary_length(module: Any) -> float:
    """The positions that a RoPE module covers before it changes its frequencies (LongRoPE, dynamic NTK)."""
    kind = vars(module).get("rope_type")
    if kind == "longrope":
        return module.config.rope_parameters["original_max_position_embeddings"]
    return module.original_max_seq_len - 1 if kind == "dynamic" else math.inf


class Rotary(Part):
    def __init__(self, module: Any, interleaved: bool = False, layer_type: str | None = None) -> None:
        """`layer_type` picks the frequencies, where one module has a set for sliding and for full layers."""
        prefix = f"{layer_type}_" if layer_type else ""
        if layer_type and module.rope_type[layer_type] in ("dynamic", "longrope"):
            raise Unsupported(f"the rotary embedding of its {layer_type} layers rescales itself")
        self._module, self._interleaved, self._buffer = module, interleaved, f"{prefix}inv_freq"
        self.size = 2 * len(getattr(module, self._buffer))
        self._scale = float(getattr(module, f"{prefix}attention_scaling"))
        self.fixed_length = fixed_rotary_length(module)
        if self.size % 4:
            raise Unsupported(
                f"it rotates {self.size} dimensions of a head, and the kernels take multiples of 4"
            )

    def attach(self, binding: Binding) -> None:
        self.op = Rotation(
            binding.mirror(getattr(self._module, self._buffer)), self._scale, self._interleaved
        )

    def follow(self, position: int) -> None:
        """Lets the module rescale itself for a step's greatest position, and takes its frequencies."""
        frequencies = self.op.frequencies
        self._module(frequencies, torch.tensor([[position]], device=frequencies.device))
        frequencies.copy_(getattr(self._module, self._buffer))


class Attention(Mixer):
    cached: KeysAndValues

    def __init__(
        self,
        qkv: Sequence[nn.Module],
        out: nn.Module,
        *,
        layer: int,
        head_size: int,
        scale: float,
        rotary: Rotary | None,
        window: int | None = None,
        sinks: Tensor | None = None,
        head_norms: tuple[nn.Module, nn.Module] | None = None,
        head_epsilon: float | None = None,
        gain_offset: float = 0,
        normed_values: bool = False,
        wide_norms: Sequence[nn.Module] = (),
        lender: "Attention | None" = None,
        counts_padding: bool = False,
        **layout: Any,
    ) -> None:
        """Causal attention with GQA.

        Args:
            qkv: The layers whose outputs, side by side, are the queries, keys and values.
            layer: Its index in the KV cache.
            window: The sliding window, in tokens.
            sinks: An attention sink's logit for each head (gpt-oss).
            head_norms: QK norm: the RMS norms of each query head and each key head.
            head_epsilon: QK norm without gains, in place of `head_norms` (Llama 4).
            gain_offset: Added to the gains of `head_norms`.
            normed_values: With `head_norms`, each value head has an RMS norm too, without a gain.
            wide_norms: QK norm over all query heads together, and over all key heads (OLMo).
            lender: An earlier layer whose KV cache this one reads. `qkv` then has only the queries.
            counts_padding: The model scales its queries by a token's index in the padded batch, where the
                kernels use its position (Llama 4).
            layout: Further fields of `Variant`, such as `gated` or `soft_cap`.
        """
        self.qkv, self.out, self.rotary, self.layer = Projection(*qkv), Projection(out), rotary, layer
        if head_size % 8 or head_size > WIDTHS[-1]:
            raise Unsupported(
                f"its head size is {head_size}, and the kernels take multiples of 8 up to {WIDTHS[-1]}"
            )
        heads = self.out.inputs // head_size
        queries, *cached = Variant(heads, 1, head_size, scale, **layout).input_heads
        key_heads, rest = divmod(self.qkv.outputs - queries * head_size, sum(cached) * head_size)
        if lender:
            key_heads, self.layer = lender.cached.key_heads, lender.layer
        if (
            rest
            or key_heads < 1
            or heads % key_heads
            or not scale > 0
            or (rotary and rotary.size > head_size)
        ):
            raise Unsupported("its attention is not made of equal heads of queries, keys and values")
        self._wide_norms = [
            read_norm(norm, count * head_size)
            for norm, count in zip(wide_norms, (heads, key_heads), strict=False)
        ]
        if any(len(gain) > MOST_JUNCTION_WIDTH for gain, _ in self._wide_norms):
            raise Unsupported(
                f"its queries' norm is over more than the {MOST_JUNCTION_WIDTH} values that the kernels take"
            )
        self._norms = [read_norm(norm, head_size) for norm in head_norms or ()]
        self._head_epsilon, self.counts_padding = head_epsilon, counts_padding
        self._sinks, self._gain_offset, self._normed_values = sinks, gain_offset, normed_values
        self.variant = Variant(heads, key_heads, head_size, scale, window, borrows=bool(lender), **layout)
        self.cached = KeysAndValues(key_heads, head_size, window)

    def attach(self, binding: Binding) -> None:
        norms, one = None, binding.zeros(1) + 1
        self._wide = [Norm(binding.mirror(gain), one, epsilon) for gain, epsilon in self._wide_norms]
        if self._norms:
            (query_gain, epsilon), (key_gain, _) = self._norms
            norms = HeadNorms(
                binding.mirror(query_gain),
                binding.mirror(key_gain),
                epsilon,
                self._gain_offset,
                self._normed_values,
            )
        elif self._head_epsilon is not None:
            ones = binding.zeros(self.variant.head_size) + 1
            norms = HeadNorms(ones, ones, self._head_epsilon)
        sinks = None if self._sinks is None else binding.mirror(self._sinks)
        rotation = self.rotary.op if self.rotary else None
        self.variant = replace(self.variant, norms=norms, sinks=sinks, rotation=rotation)
        self._device, self._policy = device_for(binding.device, binding.policy), binding.policy

    def scale_cache(self, key_scale: float, value_scale: float) -> None:
        """An FP8 cache then holds keys and values divided by these."""
        self.variant = replace(self.variant, key_scale=key_scale, value_scale=value_scale)

    def __call__(self, x: Input, batch: Batch) -> Product:
        paged = batch.paged(self.layer)
        prefill = prefill_method(self.cached.head_size, paged.pages.dtype == E4M3, self._device, self._policy)
        qkv, end = x.feed(self.qkv), 0
        for norm in self._wide:
            columns = qkv[:, end : (end := end + len(norm.gain))]
            join(columns, None, [Branch(columns, norm)])
        return Product(self.out, attend(self.variant, qkv, paged, prefill.call))
