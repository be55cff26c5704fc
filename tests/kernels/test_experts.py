"""The kernels for experts and routers: their edges, random problems, and their known faults."""

import itertools
import random

import pytest
import torch
from expert_ops import ACTIVATIONS, SPREADS, STACKABLE, Block, check_mixture, check_router, kinds_for, runs
from reference import BF16, FP16, FP32

import gemcut
from gemcut import formats
from gemcut.backend.torch.ops.experts import Selection, native, selfcheck
from gemcut.errors import CoreError

pytestmark = pytest.mark.gpu
GPU = "cuda"
KERNELS = ("by_token", "grouped", "grouped_wgmma", "grouped_w8a8", "grouped_w4a8")


@pytest.fixture(params=KERNELS)
def kernel(request):
    if not runs(request.param):
        pytest.skip("this GPU, or the code that it runs, has no wgmma")
    return request.param


def kind_for(kernel, kind):
    return "fp8-block" if kernel == "grouped_w8a8" else kind


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("kind", STACKABLE)
def test_every_kind_of_weight(kind, dtype):
    """Sizes that end within a strip and in either half of a tile, and enough tiles for every ring to wrap."""
    kernels = [one for one in KERNELS if runs(one) and kind in kinds_for(one)]
    for hidden, width, bias in [(3400, 40, None), (72, 1099, dtype)]:
        block = Block(GPU, kind, 3, hidden, width, bias=bias)
        for kernel in kernels:
            for tokens in [2] if kernel == "by_token" else [20, 101]:
                block.check_kernel(kernel, *block.inputs(tokens, 2, dtype))


@pytest.mark.parametrize("gated", [True, False])
def test_every_size_of_group(kernel, gated):
    """Expert e has the e-th of these counts of tokens."""
    counts = torch.tensor([0, 1, 8, 9, 17, 24, 25, 32, 33, 49, 64, 65, 81, 97, 113, 128, 129, 144, 145, 300])
    block = Block(GPU, kind_for(kernel, "int4"), len(counts), 384, 272, gated=gated)
    x, _, routing = block.inputs(int(counts.sum()), 1, BF16)
    ids = torch.repeat_interleave(counts)[torch.randperm(len(x)), None].to(GPU)
    block.check_kernel(kernel, x, ids, routing)


@pytest.mark.parametrize("seed", range(8))
def test_random_problems(kernel, seed):
    choose = random.Random(f"{kernel} {seed}")
    for _ in range(5):
        sizes = (
            choose.choice([1, 2, 7, 33]),
            8 * choose.randint(8, 50),
            choose.choice([1, 16, 64, choose.randint(1, 400)]),
        )
        options = choose.choice(ACTIVATIONS), choose.random() < 0.7, choose.choice([None, BF16, FP16, FP32])
        kind = choose.choice(kinds_for(kernel))
        block = Block(GPU, kind, *sizes, *options)
        for _ in range(2):
            tokens = choose.choice([1, 3, 17] if kernel == "by_token" else [1, 16, 17, 65, 300])
            top_k = choose.choice([1, 2, 3, 8, 22, 31 if kernel == "by_token" else 40])
            types = choose.choice([torch.int32, torch.int64]), choose.choice([BF16, FP16, FP32])
            call = tokens, top_k, choose.choice([BF16, FP16]), choose.choice(SPREADS), *types
            try:
                block.check_kernel(kernel, *block.inputs(*call))
            except AssertionError as error:
                error.add_note(f"{kind}, {sizes}, {options}, {call}")
                raise


@pytest.mark.parametrize("shared", [None, "result"])
def test_a_mixture_between_two_norms(kernel, shared):
    tokens = 3 if kernel == "by_token" else 40
    check_mixture(kernel, kind_for(kernel, "int4"), BF16, tokens, 1088, 80, 9, Selection(2), shared)


@pytest.mark.parametrize(
    ("kind", "shared", "dtype", "tokens", "count", "selection"),
    [
        ("int4", None, BF16, 1, 128, Selection(8)),
        ("int4-g64-zeros", "result", FP16, 2, 5, Selection(2, renormalize=False)),
        ("int4", "int4-zeros-fp16", BF16, 3, 160, Selection(6, "sigmoid", scale=2.5, groups=8, top_groups=3)),
        ("fp8-block", "fp8-channel", FP16, 1, 33, Selection(31)),
        ("nvfp4", "nvfp4", BF16, 16, 256, Selection(4)),
    ],
    ids=str,
)
def test_few_tokens_choose_for_themselves(kind, shared, dtype, tokens, count, selection):
    check_mixture("by_logits", kind, dtype, tokens, 256, 128, count, selection, shared)


def test_weights_outside_float16s_range_keep_their_scales_apart():
    if not runs("grouped_wgmma"):
        pytest.skip("this GPU, or the code that it runs, has no wgmma")
    gate_up, down = torch.randn(2, 256, 128) * 1e-7, torch.randn(2, 128, 128) * 1e5
    experts = gemcut.Experts.from_float(gate_up, down, "int8").to(GPU)
    x, ids = (torch.randn(200, 128) * 1e4).to(GPU, FP16), torch.randint(2, (200, 1), device=GPU)
    routing = torch.ones(200, 1, device=GPU)
    y = experts(x, ids, routing).float().cpu()
    exact = experts.cpu()(x.float().cpu(), ids.cpu(), routing.cpu())
    assert (y - exact).norm() < 2e-3 * exact.norm()


def test_more_experts_than_the_sort_has_threads(kernel):
    block = Block(GPU, kind_for(kernel, "int4"), 1100, 8, 8)
    block.check_kernel(kernel, *block.inputs(1200, 8, BF16, "some none"))


def test_tokens_beyond_the_scratch_memory_go_in_runs(kernel, monkeypatch):
    monkeypatch.setattr("gemcut.backend.torch.ops.native.SCRATCH_BYTES", 20_000)
    check_mixture(kernel, kind_for(kernel, "nvfp4"), BF16, 100, 192, 48, 4, Selection(2), "result")


def test_a_tokens_bits_depend_on_no_other_tokens_values(kernel):
    """What is not finite stays in its row, and the order of the sort does not show."""
    block = Block(GPU, kind_for(kernel, "int4-g64-zeros"), 5, 520, 200, ACTIVATIONS[-1], bias=FP32)
    x, ids, routing = block.inputs(12 if kernel == "by_token" else 170, 3, FP16, "skewed")
    clean, order = block.run(kernel, x, ids, routing), torch.randperm(len(x))
    assert torch.equal(block.run(kernel, x[order], ids[order], routing[order]), clean[order])
    x[1, 0], x[-1, -1] = torch.nan, torch.inf
    spoilt = block.run(kernel, x, ids, routing)
    assert spoilt[1].isnan().all() and torch.equal(spoilt[2:-1], clean[2:-1])


def test_a_graph_of_overlapping_launches_follows_the_routing(kernel):
    """Each block's x and routing are written by the kernels just before, in memory that is used again."""
    block = Block(GPU, kind_for(kernel, "int4"), 16, 1024, 256, ACTIVATIONS[-1], bias=BF16)
    router, start = check_router(GPU, BF16, 2 if kernel == "by_token" else 200, 1024, 16, Selection(4))

    def chain(pause):
        x = start
        for index in range(12):
            scored = native.score(router, x)
            pause()
            if kernel == "by_token" and index % 2:
                x = block.run("by_logits", scored)
            else:
                x = block.run(kernel, x, *native.choose(scored))
            pause()
        return x

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = chain(lambda: None)
    for _ in range(4):
        start.normal_()
        graph.replay()
        assert y.isfinite().all() and torch.equal(y, chain(torch.cuda.synchronize))


def test_work_goes_to_the_current_stream(kernel):
    block = Block(GPU, kind_for(kernel, "int4"), 4, 256, 128)
    filled = block.inputs(5, 2, BF16)
    expected, late = block.run(kernel, *filled), [torch.zeros_like(tensor) for tensor in filled]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        for target, source in zip(late, filled, strict=True):
            target.copy_(source)
        assert torch.equal(block.run(kernel, *late), expected)


def test_calls_on_two_streams_share_nothing(kernel):
    """Blocks that wait for others of their own launch must not hold those up."""
    block = Block(GPU, kind_for(kernel, "int4"), 64, 1024, 512)
    problems = [block.inputs(tokens, 8, BF16) for tokens in (20, 90)]
    expected, streams, results = (
        [block.run(kernel, *one) for one in problems],
        [torch.cuda.Stream() for _ in problems],
        [],
    )
    torch.cuda.synchronize()
    for _ in range(50):
        for stream, inputs in zip(streams, problems, strict=True):
            with torch.cuda.stream(stream):
                results.append(block.run(kernel, *inputs))
    torch.cuda.synchronize()
    assert all(map(torch.equal, results, itertools.cycle(expected)))


@pytest.mark.parametrize(
    ("count", "selection", "bias", "corrected"),
    [
        (128, Selection(8), None, False),
        (60, Selection(4, renormalize=False), None, False),
        (32, Selection(4), BF16, False),
        (3, Selection(3), FP32, True),
        (160, Selection(8, "sigmoid", scale=2.5), None, True),
        (256, Selection(8, "sigmoid", groups=8, top_groups=4), None, True),
        (384, Selection(10), None, False),
        (1024, Selection(32, groups=32, top_groups=5), FP16, False),
    ],
    ids=str,
)
def test_router(count, selection, bias, corrected):
    for (tokens, hidden), dtype in zip([(1, 2880), (9, 8), (70, 520)], itertools.cycle([BF16, FP16])):
        check_router(GPU, dtype, tokens, hidden, count, selection, bias, corrected)


def test_a_router_names_distinct_experts_whatever_the_logits():
    router, x = check_router(GPU, BF16, 3, 64, 40, Selection(4, groups=4, top_groups=2))
    x[0], x[1, 5] = 0, torch.nan
    ids, routing = native.choose(native.score(router, x))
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
