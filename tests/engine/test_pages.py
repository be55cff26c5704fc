"""The scheduler, the buckets and the paged cache, none of which needs a model."""

import subprocess
import sys
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gemcut.core.abi import PAGE_TOKENS
from gemcut.engine import scheduler
from gemcut.engine.batch import GRAPH_ROWS, bucket
from gemcut.engine.cache import KeysAndValues, PagedCache, Pool
from gemcut.routing.crossovers import FUSED_ROWS, W8A16_ROWS

CPU = torch.device("cpu")
LAYERS = [KeysAndValues(1, 8, window) for window in (None, 20, None, 1)]


@given(st.lists(st.integers(1, 40), max_size=9), st.integers(1, 50))
def test_steps_run_every_token_once_and_in_order(waiting, budget):
    steps = list(scheduler.steps(waiting, budget))
    chunks = [chunk for step in steps for chunk in step]
    assert [c.sequence for c in chunks for _ in range(c.tokens)] == [
        i for i, n in enumerate(waiting) for _ in range(n)
    ]
    assert [c.is_last for c in chunks] == [
        a.sequence != b for a, b in zip(chunks, [*(c.sequence for c in chunks[1:]), None], strict=False)
    ]
    sizes = [sum(chunk.tokens for chunk in step) for step in steps]
    assert set(sizes[:-1]) <= {budget} and max(sizes, default=0) <= budget


def test_buckets_are_few_and_tight_and_cross_no_change_of_kernel():
    for count in range(1, GRAPH_ROWS + 1):
        assert count <= bucket(count) <= max(count + 15, count * 9 // 8)
        assert all(
            (count <= limit) == (bucket(count) <= limit) for limit in (FUSED_ROWS, W8A16_ROWS, GRAPH_ROWS)
        )
    assert len(set(map(bucket, range(1, GRAPH_ROWS + 1)))) < 50


def cells(cache, sequence, layer, first):
    table = sequence.tables[cache.groups[layer]]
    index = torch.arange(first, sequence.length)
    return (
        torch.tensor(table.pages, dtype=torch.long)[index // PAGE_TOKENS - table.first],
        0,
        0,
        index % PAGE_TOKENS,
        0,
    )


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["open", "add", "add", "fork", "close"]), st.integers(0, 99), st.integers(1, 40)
        ),
        max_size=25,
    )
)
def test_no_page_is_lost_or_shared_wrongly(actions):
    """Each token holds a number of its own, and each sequence must always find those that it can see."""
    cache, live, numbers = PagedCache(LAYERS, torch.float32, CPU), [], iter(range(10**6))
    for action, pick, count in actions:
        if action == "open" or not live:
            live.append((cache.open(), []))
        sequence, tokens = live[pick % len(live)]
        if action == "add":
            cache.make_room(sequence, count)
            tokens += [next(numbers) for _ in range(count)]
            sequence.length += count
            for layer in range(len(LAYERS)):
                cache.pages(layer)[cells(cache, sequence, layer, sequence.length - count)] = torch.tensor(
                    tokens[-count:]
                ).float()
        elif action == "fork":
            live += [(twin, list(tokens)) for twin in cache.fork([sequence], 3)[1:]]
        elif action == "close":
            cache.close(live.pop(pick % len(live))[0])

        for layer, declared in enumerate(LAYERS):
            for sequence, tokens in live:
                first = max(0, sequence.length + 1 - declared.window) if declared.window else 0
                assert cache.pages(layer)[cells(cache, sequence, layer, first)].tolist() == tokens[first:]
        for group, pool in enumerate(cache.pools):
            held = Counter(page for sequence, _ in live for page in sequence.tables[group].pages)
            assert sorted([*held, *pool.free]) == list(range(len(pool.users)))
            assert all(pool.users[page] == users for page, users in held.items())


def test_a_window_holds_only_its_window():
    cache = PagedCache(LAYERS, torch.float32, CPU)
    cache.reserve([5000], 1, 64, 100)
    sequence = cache.open()
    for count in [100] * 50 + [1] * 64:
        cache.make_room(sequence, count)
        sequence.length += count
    assert [len(cache.pages(layer)) for layer in range(3)] == [317, 10, 317]


def test_a_pool_does_without_spare_pages_when_memory_is_short(monkeypatch):
    def resize(self, count, resize=Pool._resize):
        if count > 12:
            raise torch.OutOfMemoryError
        resize(self, count)

    monkeypatch.setattr(Pool, "_resize", resize)
    cache = PagedCache(LAYERS[:1], torch.float32, CPU)
    cache.reserve([10 * PAGE_TOKENS], 1, 500, 100)
    assert len(cache.pages(0)) == 10
    with pytest.raises(torch.OutOfMemoryError):
        cache.make_room(cache.open(), 13 * PAGE_TOKENS)


def test_the_engine_imports_no_transformers():
    program = (
        "import sys, gemcut.engine.selfcheck, gemcut.engine.sampler; assert 'transformers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
