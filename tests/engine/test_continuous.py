"""Continuous batching over a tiny cache, with a mock model whose next token is a hash of all that it sees.

It reads what it sees from the pages, so a page that is lost, stale or shared wrongly changes an answer.
"""

import random
from array import array
from collections import Counter

import pytest
import torch

from gemcut.backend.torch.ops.recurrent import ZEROS, RecurrentState
from gemcut.core.abi import PAGE_TOKENS
from gemcut.engine import executor, sizing
from gemcut.engine.batch import GRAPH_ROWS, shape_of
from gemcut.engine.cache import KeysAndValues
from gemcut.engine.continuous import Counts, Scheduler
from gemcut.engine.drafts import Backoff, Speculation, look_up
from gemcut.engine.draws import Drawer
from gemcut.engine.options import Options
from gemcut.engine.pipeline import Pipeline
from gemcut.engine.prefixes import PrefixCache
from gemcut.engine.request import Request
from gemcut.engine.snapshots import SnapshotCache

CPU, VOCABULARY, EOS = torch.device("cpu"), 5, 4
WINDOWS = {"full": [None], "sliding": [40], "mixed": [None, 20, 3], "hybrid": [None, 20]}


def next_token(seen):
    """`seen` has each layer's visible cells. A cell stands for its token and all that came before."""
    value = hash(tuple(map(tuple, seen))) % 50
    return EOS if value == 0 else value % 2 if value > 6 else value % EOS


def alone(prompt, most, windows):
    tokens, cells = list(prompt), []
    while len(tokens) < len(prompt) + most and EOS not in tokens[len(prompt) :]:
        for token in tokens[len(cells) :]:
            cells.append(hash((cells[-1] if cells else 0, token)))
        tokens.append(next_token([cells[-window:] if window else cells for window in windows]))
    return tokens[len(prompt) :]


class HashingModel:
    device = CPU

    def __init__(self, cache):
        self.cache, self.cells, self.steps = cache, [{} for _ in cache.pools], []
        self.states = {ZEROS: 0}

    def run(self, step, tokens, positions):
        self.steps.append(step)
        rows, chosen = iter(zip(tokens.tolist(), positions.tolist(), strict=True)), []
        for work in step:
            sequence = work.request.sequence
            self.cache.make_room(sequence, work.rows)
            state = self.states[sequence.slots.current]
            for _ in range(work.rows):
                token, position = next(rows)
                assert position == sequence.length
                chosen.append(
                    next_token([self.attend(group, sequence, token) for group in range(len(self.cells))])
                )
                sequence.length += 1
                if self.cache.states:
                    state = self.recur(sequence, state, token)
            if self.cache.states:
                self.cache.states.advance(sequence)
        return torch.tensor(chosen)

    def recur(self, sequence, state, token):
        """A state is a cell too, so it must be what the pages have for the same token."""
        pool, table, index = self.cache.slots, sequence.tables[0], sequence.length - 1
        state = hash((state, token))
        assert state == self.cells[0][table.pages[index // PAGE_TOKENS], index % PAGE_TOKENS]
        if (slot := sequence.slots.planned.get(sequence.length)) is not None:
            assert pool.users[slot] == 1 and slot not in pool.names, "a shared state is written"
            self.states[slot] = state
        return state

    def attend(self, group, sequence, token):
        pool, table, cells = self.cache.pools[group], sequence.tables[group], self.cells[group]
        first = max(0, sequence.length + 1 - pool.window) if pool.window else 0
        assert first // PAGE_TOKENS >= table.first
        *old, new = [
            (table.pages[index // PAGE_TOKENS - table.first], index % PAGE_TOKENS)
            for index in range(first, sequence.length + 1)
        ]
        assert pool.users[new[0]] == 1 and new[0] not in pool.names, "a shared page is written"
        cells[new] = hash((cells[old[-1]] if old else 0, token))
        return [cells[place] for place in (*old, new)]

    def logits(self, states):
        return torch.nn.functional.one_hot(states, VOCABULARY).float()


def make(kind="full", pages=64, step_tokens=64, sequences=8, drafts=0, slots=8):
    layers = [KeysAndValues(1, 8, window) for window in WINDOWS[kind]]
    sizes = sizing.pool_sizes(layers, pages, sequences, step_tokens)
    if kind == "hybrid":
        layers.append(RecurrentState("mamba", 1, 1, 8, 8))
        cache = SnapshotCache(layers, torch.float16, torch.device("meta"), sizes, slots)
    else:
        cache = PrefixCache(layers, torch.float16, torch.device("meta"), sizes)
    model, drawer = HashingModel(cache), Drawer(CPU, False)
    speculation = Speculation(drafts, drawer) if drafts else None
    return Pipeline(model, Scheduler(cache, step_tokens, sequences, Counts()), drawer, speculation), model


def add(pipeline, prompt, most, eos=(EOS,)):
    pipeline.add(request := Request(prompt, Options(most), 10**6, eos), 10**6)
    return request


def drain(pipeline):
    while pipeline.requests:
        pipeline.step()


def check_pages(scheduler):
    sequences, cache = [request.sequence for request in scheduler.running], scheduler.cache
    holdings = [
        [page for one in sequences for page in one.tables[group].pages] for group in range(len(cache.pools))
    ]
    slots = [
        slot
        for one in sequences
        for slot in (one.slots.current, *one.slots.earlier.values())
        if slot != ZEROS
    ]
    for pool, held in zip((*cache.pools, cache.slots), map(Counter, (*holdings, slots)), strict=True):
        assert sorted([*held, *pool.free, *pool.idle]) == list(range(len(pool.users)))
        assert pool.users == [held[page] for page in range(len(pool.users))]
        assert pool.names == {page: key for key, page in pool.named.items()}
        assert set(pool.idle) <= set(pool.names) and not set(pool.free) & set(pool.names)


@pytest.mark.parametrize("kind", WINDOWS)
def test_requests_are_apart_and_no_page_is_lost_and_nothing_starves(kind):
    totals = Counter()
    for seed in range(8):
        rng = random.Random(seed)
        pages, step_tokens = rng.randint(5, 9), rng.choice([3, 17, 40, 200])
        pipeline, model = make(
            kind, pages, step_tokens, rng.randint(2, 6), rng.choice([0, 3]), 1 + seed * seed // 3
        )
        texts, requests, stalled = [[rng.randrange(EOS) for _ in range(50)] for _ in range(2)], [], 0
        while len(requests) < 12 or pipeline.requests:
            if len(requests) < 12 and rng.random() < 0.3:
                earlier = [*texts, *(list(one.tokens) for one in requests[-2:])]
                prompt = rng.choice(earlier)[: rng.randint(1, 60)] + [0] * rng.randint(0, 2)
                requests.append(add(pipeline, prompt, rng.randint(0, pages * PAGE_TOKENS - len(prompt))))
            if requests and rng.random() < 0.01:
                pipeline.cancel(rng.choice(requests))
            if rng.random() < 0.003:
                pipeline.restart()
            head = next(iter(pipeline.scheduler.running or pipeline.scheduler.waiting), None)
            count = len(model.steps)
            pipeline.step()
            ran = [work for step in model.steps[count:] for work in step]
            assert head is None or head.answer.finish_reason or head in [work.request for work in ran]
            assert sum(work.rows for work in ran) <= step_tokens and (stalled := stalled + 1) < 5000
            check_pages(pipeline.scheduler)

        for request in requests:
            answer = request.answer
            expected = alone(answer.prompt, request.options.max_new_tokens, WINDOWS[kind])
            if answer.finish_reason == "cancelled":
                assert answer.tokens == expected[: len(answer.tokens)]
            else:
                assert answer.tokens == expected
                assert answer.finish_reason == ("stop" if EOS in expected else "length")
        assert all(pool.available == len(pool.users) for pool in (*model.cache.pools, model.cache.slots))
        totals.update(vars(pipeline.scheduler.counts))
    assert min(totals.values()) > 3, "each of the counted things must have happened"


@pytest.mark.parametrize("kind", WINDOWS)
def test_a_shared_prefix_is_computed_once_even_among_requests_that_come_together(kind):
    pipeline, model = make(kind, step_tokens=100)
    requests = [add(pipeline, [1, 2] * 80 + [tail], 1) for tail in range(4)] + [add(pipeline, [3] * 9, 1)]
    drain(pipeline)
    assert [request.answer.cached_tokens for request in requests] == [0, 160, 160, 160, 0]
    assert sum(work.rows for step in model.steps for work in step) == 160 + 4 + 9


def test_a_hybrid_starts_from_the_end_of_a_prompt_or_an_answer_and_from_where_two_prompts_have_parted():
    pipeline, _ = make("hybrid", slots=16)

    def run(prompt, most=1):
        request = add(pipeline, prompt, most, eos=())
        drain(pipeline)
        return request.answer

    system = [1, 2, 3] * 14
    first = run(system + [0] * 30, 40)
    assert run(first.prompt).cached_tokens == 64
    assert run(first.prompt + first.tokens + [1] * 9).cached_tokens == 96
    assert [run(system + [tail] * 30).cached_tokens for tail in (1, 2, 3)] == [0, 32, 32]


def test_a_long_prompt_runs_between_the_others_decoding_steps():
    pipeline, model = make(step_tokens=32)
    short = add(pipeline, [1], 30, eos=())
    pipeline.step()
    long = add(pipeline, [2] * 100, 1)
    drain(pipeline)
    assert [[(work.request, work.rows) for work in step] for step in model.steps[1:5]] == [
        [(short, 1), (long, rows)] for rows in (31, 31, 31, 7)
    ]


def test_a_forward_is_queued_before_the_last_tokens_are_read():
    pipeline, model = make()
    request, known, run = add(pipeline, [1, 2], 5, eos=()), [], model.run
    model.run = lambda *step: known.append(len(request.answer.tokens)) or run(*step)
    drain(pipeline)
    assert known == [0, 0, 1, 2, 3]


def test_the_pages_unused_for_longest_are_evicted_first():
    pipeline, _ = make(pages=7)

    def cached(token):
        request = add(pipeline, [token] * 33, 1)
        drain(pipeline)
        return request.answer.cached_tokens

    assert [cached(token) for token in (0, 1, 2, 0, 3, 0, 2, 1)] == [0, 0, 0, 32, 0, 32, 32, 0]


def test_windows_give_way_so_that_one_whole_context_fits():
    layers = [KeysAndValues(1, 64, None), *[KeysAndValues(1, 64, 256)] * 5]
    size = sizing.page_bytes(layers[0], torch.float16)
    settings = {"sequences": 512, "step_tokens": 64}
    short, long = (
        sizing.fitting_sizes(layers, torch.float16, 6000 * size, context=context, **settings)
        for context in (1024, 48000)
    )
    assert short == {None: 1000, 256: 1000}
    assert long[None] >= 3000 and long[None] + 5 * long[256] == 6000


def test_mixed_steps_need_few_graphs():
    steps = [
        [(None, 1)] * decodes + [(None, rows)] for decodes in range(1, 513, 13) for rows in range(2, 1000, 23)
    ]
    steps = [step for step in steps if shape_of(step).rows <= GRAPH_ROWS]
    for step in steps:
        assert all(
            ours >= least for ours, least in zip(executor.coarse_shape_of(step), shape_of(step), strict=True)
        )
    assert len(set(map(executor.coarse_shape_of, steps))) < 200 < len(set(map(shape_of, steps))) // 2


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1, 2, 3, 4, 5, 9, 2, 3, 7, 1, 2, 3], [4, 5, 9]),  # the longer match, though it is the earlier
        ([2, 3, 4, 2, 3, 5, 6, 2, 3], [5, 6, 2]),
        ([7, 8, 7, 8], [7, 8, 7]),
        ([1, 2, 1], []),
        ([5], []),
        ([1 << 8, 2 << 8, 0, 9, 1, 2], []),  # its bytes match, across tokens
    ],
)
def test_prompt_lookup(tokens, expected):
    assert look_up(array("i", tokens), 3) == expected


def test_drafts_that_miss_become_rare_and_one_hit_brings_them_back():
    backoff, drafted = Backoff(), []
    for step in range(110):
        if backoff.allows():
            drafted.append(step)
            backoff.judge(step > 100)
    assert drafted == [0, 1, 3, 6, 11, 20, 37, 70, *range(103, 110)]
