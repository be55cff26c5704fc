"""Builds an engine's pipeline for a model: the executor, the scheduler, and a KV cache that fits."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from gemcut.backend.torch.dispatch import device_for
from gemcut.backend.torch.ops.pages import E4M3
from gemcut.core.abi import PAGE_TOKENS
from gemcut.engine import executor, scheduler, sizing
from gemcut.engine.cache import Cached, KeysAndValues, paged
from gemcut.engine.continuous import Counts, Scheduler
from gemcut.engine.drafts import MOST_SEQUENCES, Assistant, Speculation
from gemcut.engine.draws import Drawer
from gemcut.engine.graphs import Graphs
from gemcut.engine.network import Network
from gemcut.engine.parts import LatentAttention
from gemcut.engine.parts.attention import fixed_rotary_length
from gemcut.engine.pipeline import Pipeline
from gemcut.engine.prefixes import PrefixCache
from gemcut.engine.runner import Runner
from gemcut.engine.snapshots import SnapshotCache
from gemcut.errors import ArgumentError
from gemcut.formats.tiles import ceil_div
from gemcut.models import slow_paths
from gemcut.models.batching import scales
from gemcut.models.batching.unfused import UnfusedExecutor
from gemcut.models.generation import changes, choice
from gemcut.models.generation.decoder import stock_class_of
from gemcut.models.generation.prepared import Prepared, prepare
from gemcut.models.quantizing.policies import policy_of

UNSTATED_CONTEXT = 32768  # for a model whose config names none
UNFUSED_SEQUENCES = 8  # they run one after another, so more would only take memory
# An unfused model keeps its own KV cache. The scheduler counts its tokens in pages on the meta device.
_UNFUSED_LEDGER: list[Cached] = [KeysAndValues(1, 8, None)]
_LOGIT_BYTES, _ACTIVATION_BYTES = 24, 64  # a step's scratch, for each logit and each hidden value


@dataclass(frozen=True)
class Settings:
    is_fp8: bool
    context: int | None
    cache_tokens: int | None
    max_sequences: int
    draft_tokens: int
    assistant: Any


class Context(NamedTuple):
    """The most tokens that a prompt and its answer can have together."""

    tokens: int
    reason: str  # what sets the limit and how to raise it, for the error about a longer prompt


@dataclass
class Opened:
    """What an engine holds between opening and `close`."""

    pipeline: Pipeline
    context: Context
    prepared: dict[Any, Prepared]  # by model; they keep alive the weights that the graphs point at

    def is_current(self) -> bool:
        """Whether the model is fused, and still has the modules and weight addresses that were bound."""
        return all(
            one.network and changes.fingerprint(model) == one.fingerprint
            for model, one in self.prepared.items()
        )

    def refresh(self) -> None:
        """Rereads the weights that the kernels keep copies of, such as norms."""
        for network in (one.network for one in self.prepared.values() if one.network):
            network.refresh()
            # Some RoPE types rescale with the length. Requests share a step, so all use the context's scale.
            for rotary in (one for one in network.rotaries if one.fixed_length < math.inf):
                rotary.follow(0)  # resets dynamic RoPE, which remembers the longest text so far
                rotary.follow(self.context.tokens - 1)


def open_pipeline(model: Any, settings: Settings, counts: Counts) -> Opened:
    context = _context(model, settings.context)
    prepared = {model: _prepare(model)}
    drawer = Drawer(model.device, prepared[model].has_sampler)
    if (network := prepared[model].network) is None:
        pipeline = _unfused(model, prepared[model].unfused, settings, context.tokens, drawer, counts)
    else:
        small = None
        if (assistant := settings.assistant) is not None:
            prepared[assistant] = prepared.get(assistant) or _prepare(assistant)
            if (small := prepared[assistant].network) is None:
                cause = prepared[assistant].unfused
                raise ArgumentError(f"the assistant_model is not fused ({cause}); choose one that is")
        pipeline = _fused(model, network, small, settings, context.tokens, drawer, counts)
    if (room := cache_tokens(pipeline.scheduler.cache)) < context.tokens and _is_bounded_by_cache(pipeline):
        context = Context(
            room, "its cache holds no more; raise `cache_tokens`, free memory or use an FP8 cache"
        )
    opened = Opened(pipeline, context, prepared)
    opened.refresh()
    return opened


def cache_tokens(cache: PrefixCache) -> int:
    return max(len(pool.users) for pool in cache.pools) * PAGE_TOKENS


def vocabulary_of(model: Any) -> int:
    """How many tokens the model gives logits for."""
    head = model.get_output_embeddings()
    return getattr(head, "out_features", None) or model.config.get_text_config(decoder=True).vocab_size


def _is_bounded_by_cache(pipeline: Pipeline) -> bool:
    """Whether the cache limits a text's length. It does not if every layer has a sliding window that fits."""
    cache, step_tokens = pipeline.scheduler.cache, pipeline.scheduler.step_tokens
    return not cache.can_hold(cache.open(), 1 << 40, step_tokens)


def _context(model: Any, asked: int | None) -> Context:
    config = model.config.get_text_config(decoder=True)
    stated = max(getattr(config, "max_position_embeddings", None) or 0, 0)
    if asked:
        if stated and asked > stated:
            raise ArgumentError(f"`context` is {asked:,} and the model takes {stated:,} tokens; lower it")
        return Context(asked, "that is the `context` that was asked for")
    fixed = min(map(fixed_rotary_length, model.modules()))
    if fixed < stated - 1:
        reason = f"beyond that its rotary embedding rescales; a `context` up to {stated:,} allows it"
        return Context(int(fixed), reason)
    if not stated:
        return Context(UNSTATED_CONTEXT, "the model states no limit, so a larger `context` may be asked for")
    return Context(int(min(stated, fixed)), "that is the model's context")


def _prepare(model: Any) -> Prepared:
    stock_class = stock_class_of(model)
    device = device_for(model.device, policy_of(model))
    autocast = choice.autocast_dtype(model, model.device.type)
    if len({tensor.device for tensor in (*model.parameters(), *model.buffers())}) > 1:
        obstacle: str | None = "it is not on one device"
    else:
        stock = choice.stock_loop(model, stock_class, autocast or model.dtype, device)
        obstacle = stock.reason if stock else None
    return prepare(model, stock_class, (), autocast, device, obstacle)


def _unfused(
    model: Any, cause: str | None, settings: Settings, context: int, drawer: Drawer, counts: Counts
) -> Pipeline:
    if settings.is_fp8 or settings.draft_tokens:
        wish = "an FP8 cache" if settings.is_fp8 else "speculation"
        raise ArgumentError(f"{wish} needs a fused model, and this is not one: {cause}. Leave it out")
    slowness = f"Engine runs this model's requests one at a time, through its own forward: {cause}"
    slow_paths.report(slowness, policy_of(model).strict, stacklevel=6)
    sequences = min(settings.max_sequences, UNFUSED_SEQUENCES)
    pages = ceil_div(settings.cache_tokens or sequences * (context + PAGE_TOKENS), PAGE_TOKENS)
    ledger = PrefixCache(_UNFUSED_LEDGER, torch.float16, torch.device("meta"), {None: pages}, shares=False)
    return Pipeline(UnfusedExecutor(model), Scheduler(ledger, sequences * context, sequences, counts), drawer)


def _fused(
    model: Any,
    network: Network,
    small: Network | None,
    settings: Settings,
    context: int,
    drawer: Drawer,
    counts: Counts,
) -> Pipeline:
    device, layers, vocabulary = model.device, list(paged(network.cached).values()), vocabulary_of(model)
    sequences, step_tokens = settings.max_sequences, scheduler.STEP_TOKENS
    dtype = E4M3 if settings.is_fp8 else network.dtype
    if settings.is_fp8:
        if network.find(LatentAttention):
            raise ArgumentError("this model caches latents, which have no FP8 form; leave out `kv_cache`")
        scales.apply_scales(network, scales.stored_scales(model))

    slot_bytes, small_layers = sizing.slot_bytes(network.cached), small.cached if small else []
    small_slots = min(sequences, MOST_SEQUENCES) * (settings.draft_tokens + 1)

    # In a hybrid model, the recurrent states get at most as much memory as the KV pages.
    if settings.cache_tokens:
        pages = ceil_div(settings.cache_tokens, PAGE_TOKENS)
        sizes = sizing.pool_sizes(layers, pages, sequences, step_tokens)
        share = sum(sizes[one.window] * sizing.page_bytes(one, dtype) for one in layers)
        share = max(share, (sizing.FEWEST_SLOTS + settings.draft_tokens) * slot_bytes)
        slots = sizing.slot_count(network.cached, share, sequences, settings.draft_tokens)
    else:
        scratch = sequences * vocabulary * _LOGIT_BYTES + step_tokens * network.width * _ACTIVATION_BYTES
        budget = sizing.cache_budget(device, scratch + small_slots * sizing.slot_bytes(small_layers))
        slots = sizing.slot_count(network.cached, budget // 2, sequences, settings.draft_tokens)
        sizes = sizing.fitting_sizes(
            layers,
            dtype,
            budget - slots * slot_bytes,
            context=context,
            sequences=sequences,
            step_tokens=step_tokens,
            other_page_bytes=sum(sizing.page_bytes(one, small.dtype) for one in paged(small_layers).values())
            if small
            else 0,
        )
    if not sizes[None]:
        raise torch.OutOfMemoryError(
            "no memory is left for the engine's KV cache; free some, or lower `max_sequences`"
        )
    with _advising_on_size(settings.cache_tokens):
        if slots:
            cache: PrefixCache = SnapshotCache(network.cached, dtype, device, sizes, slots)
        else:
            cache = PrefixCache(network.cached, dtype, device, sizes)

    def runner(network: Network) -> Runner:
        return Runner(network, Graphs(device), executor.coarse_shape_of)

    assistant = Assistant(runner(small), vocabulary, sizes[None], small_slots) if small else None
    speculation = Speculation(settings.draft_tokens, drawer, assistant) if settings.draft_tokens else None
    steps = Scheduler(cache, step_tokens, sequences, counts)
    return Pipeline(executor.FusedExecutor(runner(network), cache), steps, drawer, speculation)


@contextmanager
def _advising_on_size(cache_tokens: int | None) -> Iterator[None]:
    """The CPU's allocator fails with a plain RuntimeError, which says nothing of the setting at fault."""
    try:
        yield
    except RuntimeError as error:
        if not cache_tokens or "DefaultCPUAllocator" not in str(error):
            raise
        raise ArgumentError(
            f"a cache of {cache_tokens:,} tokens does not fit in memory; lower `cache_tokens`"
        ) from error
