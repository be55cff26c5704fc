"""Multi-head latent attention (MLA) over a paged cache of latents. kernels/latent/latent.h has the layout."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from gemcut.backend.torch.ops.attention import Paged, Rotation
from gemcut.backend.torch.ops.native import TYPE_CODES, address, launch, limits
from gemcut.backend.torch.ops.pages import KEYS, VALUES
from gemcut.core.abi import PAGE_TOKENS, PART_TAIL, SPAN_TOKENS
from gemcut.core.latent import LATENT_ROWS, LATENT_WIDTH, ROTARY_WIDTH, LatentAttention
from gemcut.formats.tiles import ceil_div

MOST_SHARES = 64


@dataclass(frozen=True)
class Latents:
    """What a layer of latent attention declares that it caches.

    As in transformers' cache, the latents count as one head of KEYS, and the rotated keys as its VALUES.
    """

    size: int
    rotary_size: int

    window = None
    key_heads = 1
    page_shape = PAGE_TOKENS, LATENT_WIDTH + ROTARY_WIDTH

    @property
    def head_sizes(self) -> tuple[int, int]:
        return self.size, self.rotary_size

    def write(self, pages: Tensor, page: Tensor, place: Tensor, half: int, heads: Tensor) -> None:
        part = pages.split(LATENT_WIDTH, 2)[half]
        part[page, place] = pad(heads[..., 0, :], (0, part.shape[2] - heads.shape[-1])).to(pages.dtype)

    def read(self, pages: Tensor, page: Tensor, place: Tensor, half: int) -> Tensor:
        return pages.split(LATENT_WIDTH, 2)[half][page, place, : self.head_sizes[half]].unsqueeze(-2)


@dataclass(frozen=True)
class Variant:
    """What one layer computes."""

    cached: Latents
    heads: int
    scale: float
    rotation: Rotation
    latent_norm: tuple[Tensor, float]  # a float32 gain, and an epsilon
    query_norm: tuple[Tensor, float] | None  # if the queries have a latent too


def append(variant: Variant, compressed: Tensor, paged: Paged) -> Tensor:
    """Writes the last columns, a latent and a key, to the cache. Returns the others, after their norm."""
    queries = compressed[:, : -sum(variant.cached.head_sizes)]
    if not compressed.is_cuda:
        return append_reference(variant, compressed, paged)
    call = _describe(variant, compressed, paged)
    call.compressed, call.query_rank = address(compressed), queries.shape[1]
    call.latent_gain, call.latent_epsilon = address(variant.latent_norm[0]), variant.latent_norm[1]
    if norm := variant.query_norm:
        queries = queries.new_empty(queries.shape)
        call.normed_queries, call.query_gain, call.query_epsilon = address(queries), address(norm[0]), norm[1]
    for _ in _each_kind_of_span(call, paged):
        launch("latent_append", compressed, call)
    return queries


def attend(variant: Variant, absorbed: Tensor, rotary: Tensor, paged: Paged) -> Tensor:
    """Queries as [heads, rows, latent size] and [rows, heads, rotary size] -> [rows, heads, latent size]."""
    if not absorbed.is_cuda:
        return attend_reference(variant, absorbed, rotary, paged)
    out, call = absorbed.new_empty(*rotary.shape[:2], variant.cached.size), _describe(variant, rotary, paged)
    call.absorbed, call.rotary, call.out = address(absorbed), address(rotary), address(out)
    call.rotary_row_stride, call.rotary_head_stride = rotary.stride()[:2]
    for count, tokens in _each_kind_of_span(call, paged):
        # Two blocks fit an SM, and twice that many even out ragged lengths.
        blocks = count * ceil_div(variant.heads, LATENT_ROWS)
        sms = limits(out.get_device()).multiprocessors
        call.shares = 1 if tokens > 1 else min(MOST_SHARES, ceil_div(4 * sms, blocks))
        shape = count * (call.shares > 1), variant.heads, call.shares, LATENT_WIDTH + PART_TAIL
        parts = out.new_empty(shape, dtype=torch.float32)
        call.parts = address(parts)
        launch("latent_attend", out, call)
    return out


def _each_kind_of_span(call: LatentAttention, paged: Paged) -> Iterator[tuple[int, int]]:
    """Points the call at them in turn, and yields how many there are and how long they may be."""
    for spans, tokens in ((paged.prompts, SPAN_TOKENS), (paged.decodes, 1)):
        if len(spans):
            call.spans, call.span_count, call.span_tokens = address(spans), len(spans), tokens
            yield len(spans), tokens


def _describe(variant: Variant, rows: Tensor, paged: Paged) -> LatentAttention:
    return LatentAttention(
        pages=address(paged.address),
        tables=address(paged.tables),
        positions=address(paged.positions),
        frequencies=address(variant.rotation.frequencies),
        scale=variant.scale,
        rotary_scale=variant.rotation.scale,
        type=TYPE_CODES[rows.dtype],
        rows=len(rows),
        heads=variant.heads,
        latent_size=variant.cached.size,
        rotary_size=variant.cached.rotary_size,
        interleaved=variant.rotation.interleaved,
    )


def append_reference(variant: Variant, compressed: Tensor, paged: Paged) -> Tensor:
    cached = variant.cached
    queries, latents, keys = compressed.tensor_split([-sum(cached.head_sizes), -cached.rotary_size], 1)
    latents = _normalized(latents, *variant.latent_norm)[:, None]
    keys = _rotated(keys[:, None], paged.positions, variant.rotation)
    for rows, page, place in _spans(paged):
        for half, values in ((KEYS, latents[rows]), (VALUES, keys[rows])):
            cached.write(paged.pages, page[-len(values) :], place[-len(values) :], half, values)
    return _normalized(queries, *variant.query_norm) if variant.query_norm else queries


def attend_reference(variant: Variant, absorbed: Tensor, rotary: Tensor, paged: Paged) -> Tensor:
    queries = torch.cat((absorbed.transpose(0, 1), _rotated(rotary, paged.positions, variant.rotation)), 2)
    out = torch.zeros_like(queries[..., : variant.cached.size])
    for rows, page, place in _spans(paged):
        latents, keys = (
            variant.cached.read(paged.pages, page, place, half)[:, 0].float() for half in (KEYS, VALUES)
        )
        scores = queries[rows].float() @ torch.cat((latents, keys), 1).T * variant.scale
        index = torch.arange(len(keys), device=keys.device)
        is_later = index > index[-len(scores) :, None, None]
        out[rows] = scores.masked_fill(is_later, -torch.inf).softmax(2) @ latents
    return out


def _spans(paged: Paged) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each one's rows, and the pages and places of its sequence's tokens up to its last."""
    for first, tokens, cached, table in torch.cat((paged.prompts, paged.decodes)).tolist():
        if tokens:
            index = torch.arange(cached + tokens, device=paged.tables.device)
            yield (
                slice(first, first + tokens),
                paged.tables[table + index // PAGE_TOKENS],
                index % PAGE_TOKENS,
            )


def _normalized(x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    return torch.rms_norm(x.float(), gain.shape, gain, epsilon).to(x.dtype)


def _rotated(heads: Tensor, positions: Tensor, rotation: Rotation) -> Tensor:
    angles = positions.float()[:, None, None] * rotation.frequencies
    cos, sin = angles.cos() * rotation.scale, angles.sin() * rotation.scale
    low, high = (heads[..., ::2], heads[..., 1::2]) if rotation.interleaved else heads.chunk(2, 2)
    return torch.cat((low * cos - high * sin, high * cos + low * sin), 2).to(heads.dtype)
