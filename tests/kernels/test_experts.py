"""The kernels for experts and routers: their edges, random problems, and their known faults."""

import itertools
import random

import pytest
import torch
from expert_ops import ACTIVATIONS, SPREADS, STACKABLE, Block, check_router
from reference import BF16, FP16, FP32

from gemcut import formats
from gemcut.backend.torch.ops.experts import Selection, native, selfcheck
from gemcut.errors import CoreError

pytestmark = pytest.mark.gpu
GPU = "cuda"
KERNELS = ("by_token", "grouped")
each_kernel = pytest.mark.parametrize("kernel", KERNELS)


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("kind", STACKABLE)
def test_every_kind_of_weight(kind, dtype):
    """Sizes that end within a strip and in either half of a tile, and enough tiles for every ring to wrap."""
    for hidden, width, bias in [(3400, 40, None), (72, 1099, dtype)]:
        block = Block(GPU, kind, 3, hidden, width, bias=bias)
        for kernel, tokens in [("by_token", 2), ("grouped", 20), ("grouped", 101)]:
            inputs = block.inputs(tokens, 2, dtype)
            block.check(block.run(kernel, *inputs), *inputs)


@pytest.mark.parametrize("seed", range(8))
def test_random_problems(seed):
    choose = random.Random(seed)
    for _ in range(8):
        sizes = (
            choose.choice([1, 2, 7, 33]),
            8 * choose.randint(8, 50),
            choose.choice([1, 16, 64, choose.randint(1, 400)]),
        )
        options = choose.choice(ACTIVATIONS), choose.random() < 0.7, choose.choice([None, BF16, FP16, FP32])
        block = Block(GPU, kind := choose.choice(STACKABLE), *sizes, *options)
        for kernel in (*KERNELS, "grouped"):
            tokens = choose.choice([1, 3] if kernel == "by_token" else [1, 16, 17, 65, 300])
            top_k = choose.choice([1, 2, 3, 8, 16 if kernel == "by_token" else 22])
            types = choose.choice([torch.int32, torch.int64]), choose.choice([BF16, FP16, FP32])
            call = tokens, top_k, choose.choice([BF16, FP16]), choose.choice(SPREADS), *types
            inputs = block.inputs(*call)
            try:
                block.check(block.run(kernel, *inputs), *inputs)
            except AssertionError as error:
                error.add_note(f"{kernel}, {kind}, {sizes}, {options}, {call}")
                raise


def test_more_experts_than_the_sort_has_threads():
    block = Block(GPU, "int4", 1100, 8, 8)
    inputs = block.inputs(1200, 8, BF16, "some none")
    block.check(block.run("grouped", *inputs), *inputs)


def test_tokens_beyond_the_scratch_memory_go_in_runs(monkeypatch):
    block = Block(GPU, "nvfp4", 4, 136, 48)
    inputs = block.inputs(100, 2, BF16)
    whole = block.run("grouped", *inputs)
    monkeypatch.setattr("gemcut.backend.torch.ops.native.SCRATCH_BYTES", 20_000)
    assert torch.equal(block.run("grouped", *inputs), whole)


@each_kernel
def test_a_tokens_bits_depend_on_no_other_token(kernel):
    """Not on their values either: what is not finite stays in its row."""
    block = Block(GPU, "int4-g64-zeros", 5, 520, 200, ACTIVATIONS[-1], bias=FP32)
    x, ids, routing = block.inputs(12 if kernel == "by_token" else 150, 3, FP16, "skewed")
    x[1, 0], x[-1, -1] = torch.nan, torch.inf
    whole = block.run(kernel, x, ids, routing)
    assert whole[1].isnan().all() and whole[2:-1].isfinite().all()
    for part in (slice(0, 1), slice(2, 9), slice(2, -1), slice(2, -1)):
        assert torch.equal(block.run(kernel, x[part], ids[part], routing[part]), whole[part])


@each_kernel
def test_a_graph_of_overlapping_launches_follows_the_routing(kernel):
    """Each block's x and routing are written by the kernels just before, in memory that is used again."""
    block = Block(GPU, "int4", 16, 1024, 256, ACTIVATIONS[-1], bias=BF16)
    router, start = check_router(GPU, BF16, 2 if kernel == "by_token" else 200, 1024, 16, Selection(4))

    def chain(pause):
        x = start
        for _ in range(12):
            choice = native.route(router, x)
            pause()
            x = block.run(kernel, x, *choice)
            pause()
        return x

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = chain(lambda: None)
    for _ in range(4):
        start.normal_()
        graph.replay()
        assert y.isfinite().all() and torch.equal(y, chain(torch.cuda.synchronize))


@each_kernel
def test_work_goes_to_the_current_stream(kernel):
    block = Block(GPU, "fp8-block", 4, 256, 128)
    filled = block.inputs(5, 2, BF16)
    expected, late = block.run(kernel, *filled), [torch.zeros_like(tensor) for tensor in filled]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        for target, source in zip(late, filled, strict=True):
            target.copy_(source)
        assert torch.equal(block.run(kernel, *late), expected)


@pytest.mark.parametrize(
    ("count", "selection", "bias", "correction"),
    [
        (128, Selection(8), None, None),
        (60, Selection(4, renormalize=False), None, None),
        (32, Selection(4), BF16, None),
        (3, Selection(3), FP32, FP16),
        (160, Selection(8, "sigmoid", scale=2.5), None, FP32),
        (256, Selection(8, "sigmoid", groups=8, top_groups=4), None, FP32),
        (1024, Selection(22, groups=512, top_groups=40), FP16, None),
    ],
    ids=str,
)
def test_router(count, selection, bias, correction):
    for (tokens, hidden), dtype in zip([(1, 2880), (9, 8), (70, 520)], itertools.cycle([BF16, FP16])):
        check_router(GPU, dtype, tokens, hidden, count, selection, bias, correction)


def test_a_router_names_distinct_experts_whatever_the_logits():
    router, x = check_router(GPU, BF16, 3, 64, 40, Selection(4, groups=4, top_groups=2))
    x[0], x[1, 5] = 0, torch.nan
    ids, routing = native.route(router, x)
    assert ids[0].tolist() == [0, 1, 2, 3] and routing[0].tolist() == [0.25] * 4
    assert len({*ids[1].tolist()} & {*range(40)}) == 4 and routing[1].isnan().all()


def test_the_self_check_passes_right_kernels_and_stops_a_wrong_one(monkeypatch):
    device = torch.device(GPU, 0)
    for format, dtype in zip(formats.FORMATS, itertools.cycle([BF16, FP16])):
        selfcheck.check_experts(format, dtype, device)
    selfcheck.check_router(BF16, device)
    monkeypatch.setattr(native.NativeExperts, "grouped", lambda self, biases, x, ids, routing: x)
    with pytest.raises(CoreError, match="is wrong on"):
        selfcheck.check_experts.__wrapped__("int4", BF16, device)
