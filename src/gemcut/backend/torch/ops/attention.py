"""Causal attention over a paged KV cache, with head norms, rotary embedding and cache write."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gemcut.backend.torch.ops import pages as paging
from gemcut.backend.torch.ops.native import TYPE_CODES, address, launch, limits
from gemcut.core import abi
from gemcut.core.abi import PAGE_TOKENS
from gemcut.formats.tiles import ceil_div

BUNDLE = 8  # query heads that a block of the decode kernel takes
MOST_SHARES = 32
COUNTERS = 4096  # no batch with more blocks than this is split


@dataclass(frozen=True)
class Rotation:
    frequencies: Tensor  # float32; twice as many leading dimensions of a head are rotated
    scale: float = 1.0  # of cosines and sines
    interleaved: bool = False  # neighbouring dimensions pair up, and not the two halves


@dataclass(frozen=True)
class HeadNorms:
    query_gain: Tensor  # float32 [head size]
    key_gain: Tensor
    epsilon: float
    offset: float = 0.0  # added to the gains
    values: bool = False  # they have one too, without a gain


class Sharpening(NamedTuple):
    """Queries are multiplied by 1 + slope * log(1 + (position + lead) // period)."""

    slope: float
    period: int
    lead: int = 0


@dataclass(frozen=True)
class Variant:
    """What one layer's attention computes."""

    heads: int
    key_heads: int
    head_size: int
    scale: float
    window: int | None = None  # tokens that one sees, itself included
    soft_cap: float | None = None
    sinks: Tensor | None = None  # float32 [heads]
    rotation: Rotation | None = None
    norms: HeadNorms | None = None
    key_scale: float = 1.0  # the cache holds keys / key_scale
    value_scale: float = 1.0
    chunked: bool = False  # the window starts at a multiple of its length, and does not slide
    sharpening: Sharpening | None = None
    gated: bool = False  # each query is followed by a gate, whose sigmoid multiplies its head's output
    keys_are_values: bool = False  # as they are before their norm. qkv then has no values
    borrows: bool = False  # an earlier layer has written the new tokens to the pages. qkv has only queries

    @property
    def input_heads(self) -> list[int]:
        """How many heads of qkv are queries or gates, keys, and values."""
        keys = 0 if self.borrows else self.key_heads
        return [self.heads << self.gated, keys, 0 if self.keys_are_values else keys]


@dataclass(frozen=True)
class Paged:
    """Where a batch's tokens stand in one layer's cache. gemcut.h describes the int32 arrays."""

    pages: Tensor
    address: Tensor  # int64 [1]: that of `pages`
    decodes: Tensor  # [count, 4]: spans of one token
    prompts: Tensor  # [count, 4]: the others
    tables: Tensor
    positions: Tensor
    slots: Tensor
    counters: Tensor  # [COUNTERS] zeros


def attend(variant: Variant, qkv: Tensor, paged: Paged, prefill: str = "prefill") -> Tensor:
    """Also writes the new keys and values to the cache. qkv, and rows in no span, end up undefined.

    `prefill` names the kernel for prompts.
    """
    if not qkv.is_cuda:
        return attend_reference(variant, qkv, paged)
    out = qkv.new_empty(len(qkv), variant.heads * variant.head_size)
    call = _describe(variant, qkv, out, paged)
    if count := len(paged.prompts):
        call.spans, call.span_count = address(paged.prompts), count
        launch("append", qkv, call)
        launch(prefill, qkv, call)
    if count := len(paged.decodes):
        bundles = variant.key_heads * ceil_div(variant.heads // variant.key_heads, BUNDLE)
        call.shares, call.least_pages = split_kv(count * bundles, limits(qkv.get_device()).multiprocessors)
        shape = count * (call.shares > 1), variant.heads, call.shares, paged.pages.shape[-1] + abi.PART_TAIL
        parts = qkv.new_empty(shape, dtype=torch.float32)
        call.spans, call.span_count, call.parts = address(paged.decodes), count, address(parts)
        launch("attend", qkv, call)
    return out


def split_kv(blocks: int, sms: int) -> tuple[int, int]:
    """The most shares of a sequence's pages, and the fewest pages in one, given the unsplit blocks."""
    # Latency counts: one block to an SM, or for a few more sequences all three, and a page to a warp.
    if blocks <= sms:
        room = sms * (1 if blocks <= sms // 4 else 3)
        return min(MOST_SHARES, room // blocks), 4
    # Bandwidth counts: enough blocks to even out ragged lengths, each with enough pages to be worth a merge.
    return (ceil_div(6 * sms, blocks) if blocks <= COUNTERS else 1), 32


def _describe(variant: Variant, qkv: Tensor, out: Tensor, paged: Paged) -> abi.Attention:
    call = abi.Attention(
        qkv=address(qkv),
        out=address(out),
        pages=address(paged.address),
        tables=address(paged.tables),
        positions=address(paged.positions),
        slots=address(paged.slots),
        sinks=address(variant.sinks),
        counters=address(paged.counters),
        scale=variant.scale,
        soft_cap=variant.soft_cap or 0,
        key_scale=variant.key_scale,
        value_scale=variant.value_scale,
        type=TYPE_CODES[qkv.dtype],
        fp8=paged.pages.dtype == paging.E4M3,
        rows=len(qkv),
        heads=variant.heads,
        key_heads=variant.key_heads,
        head_size=variant.head_size,
        window=min(variant.window or 0, 1 << 30),
        chunked=variant.chunked,
        gated=variant.gated,
        keys_are_values=variant.keys_are_values,
        borrows=variant.borrows,
    )
    if variant.sharpening:
        call.sharpening, call.sharpening_period, call.sharpening_lead = variant.sharpening
    if rotation := variant.rotation:
        call.frequencies, call.rotary_size = address(rotation.frequencies), 2 * len(rotation.frequencies)
        call.rotary_scale, call.interleaved = rotation.scale, rotation.interleaved
    if norms := variant.norms:
        call.query_gain, call.key_gain = address(norms.query_gain), address(norms.key_gain)
        call.epsilon, call.gain_offset, call.normed_values = norms.epsilon, norms.offset, norms.values
    return call


def attend_reference(variant: Variant, qkv: Tensor, paged: Paged) -> Tensor:
    queries, keys, values = qkv.float().unflatten(1, (-1, variant.head_size)).split(variant.input_heads, 1)
    queries, gates = (queries[:, ::2], queries[:, 1::2].sigmoid()) if variant.gated else (queries, None)
    if variant.keys_are_values:
        values = keys
    if norms := variant.norms:
        queries = _normalized(queries, norms.epsilon) * (norms.query_gain + norms.offset)
        keys = _normalized(keys, norms.epsilon) * (norms.key_gain + norms.offset)
        values = _normalized(values, norms.epsilon) if norms.values else values
    if variant.sharpening:
        slope, period, lead = variant.sharpening
        queries = queries * (1 + slope * ((paged.positions + lead) // period).float().log1p())[:, None, None]
    if rotation := variant.rotation:
        queries, keys = (_rotated(heads, paged.positions, rotation) for heads in (queries, keys))
    queries, keys, values = queries.to(qkv.dtype), keys / variant.key_scale, values / variant.value_scale

    out = torch.zeros_like(queries)
    # A sequence's spans are in order, so each finds those before it in the cache.
    for first, tokens, cached, table in torch.cat((paged.prompts, paged.decodes)).tolist():
        if tokens == 0:
            continue
        begin = max(0, cached + 1 - variant.window) if variant.window else 0
        index, rows = torch.arange(begin, cached + tokens, device=qkv.device), slice(first, first + tokens)
        page, place = paged.tables[table + index // PAGE_TOKENS], index % PAGE_TOKENS
        seen = []
        for half, heads in ((paging.KEYS, keys), (paging.VALUES, values)):
            if not variant.borrows:
                paging.write(paged.pages, page[-tokens:], place[-tokens:], half, heads[rows])
            seen.append(paging.read(paged.pages, page, place, half, variant.head_size, torch.float32))
        result = _attend_span(variant, index, queries[rows].float(), *seen)
        out[rows] = result if gates is None else result * gates[rows]
    return out.flatten(1)


def _attend_span(variant: Variant, index: Tensor, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """`index` has each key's place in its sequence. The queries are those of the last keys."""
    grouped = queries.unflatten(1, (variant.key_heads, -1))
    scores = torch.einsum("qhgd,khd->hgqk", grouped, keys) * (variant.scale * variant.key_scale)
    if variant.soft_cap:
        scores = torch.tanh(scores / variant.soft_cap) * variant.soft_cap
    newest = index[-len(queries) :, None]
    reach = newest % variant.window + 1 if variant.window and variant.chunked else variant.window or len(keys)
    scores = scores.masked_fill((index > newest) | (newest - index >= reach), -torch.inf)
    if variant.sinks is not None:
        sinks = variant.sinks.view(variant.key_heads, -1, 1, 1).expand(*scores.shape[:3], 1)
        scores = torch.cat((scores, sinks), 3)
    weights = scores.softmax(3)[..., : len(keys)]
    return torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1, 2) * variant.value_scale


def _normalized(heads: Tensor, epsilon: float) -> Tensor:
    return heads * torch.rsqrt(heads.square().mean(2, keepdim=True) + epsilon)


def _rotated(heads: Tensor, positions: Tensor, rotation: Rotation) -> Tensor:
    angles, half = positions.float()[:, None, None] * rotation.frequencies, len(rotation.frequencies)
    cos, sin = angles.cos() * rotation.scale, angles.sin() * rotation.scale
    if rotation.interleaved:
        low, high = slice(0, 2 * half, 2), slice(1, 2 * half, 2)
    else:
        low, high = slice(0, half), slice(half, 2 * half)
    result = heads.clone()
    result[..., low] = heads[..., low] * cos - heads[..., high] * sin
    result[..., high] = heads[..., high] * cos + heads[..., low] * sin
    return result
