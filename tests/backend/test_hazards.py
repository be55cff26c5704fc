"""The faults that quantised layers are known for, in every format and on every route.

Those of installing, caches, checkpoints and shards are tested with those parts.
"""

from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import replace
from functools import partial

import pytest
import torch
from filelock import FileLock
from reference import BF16, E4M3, FP16, KINDS, assert_matches
from routes import FORMATS, LAYOUTS, NATIVE_ROUTES, ROUTES, Bound, among_nans, gpu, launches

import gemcut
from gemcut import formats, quantizers
from gemcut.formats import Fp8Weight, Int4Weight, Int8Weight, Mxfp4Weight, Nf4Weight, Nvfp4Weight
from gemcut.formats.tiles import STRIP
from gemcut.routing import GemmDispatch, methods

KIND = {format: format for format in FORMATS} | {"int4": "int4-zeros-fp16", "fp8": "fp8-block"}
ROWS = (1, 17, 300)


def over(routes):
    cases = [route.param(format) for route in routes for format in route.formats]
    return pytest.mark.parametrize(("route", "format"), cases)


every_route = over(ROUTES)
every_gpu_route = over([route for route in ROUTES if route.device == "cuda"])
every_kernel = over(NATIVE_ROUTES)


def bind(route, weight):
    layer = route.bind(weight)
    if objection := layer.objection(BF16):
        pytest.skip(f"{route.name}: {objection}")
    return layer


def make(route, kind, n, k):
    """A random layer, and its weight's values."""
    with torch.device(route.device):
        weight = KINDS[KIND.get(kind, kind)](n, k)
    return bind(route, weight), weight.dequantize()


def inputs(route, rows, k, dtype=BF16):
    return torch.randn(rows, k, device=route.device).to(dtype)


# ---- Shapes, views and values


@pytest.mark.parametrize(
    ("route", "kind"),
    [route.param(kind) for route in ROUTES for kind in KINDS if kind.startswith(route.formats)],
)
def test_padding_never_reaches_the_result(route, kind):
    for n, k, rows in [(1, 1, 1), (72, 192, 3), (17, 65, 33), (130, 520, 65)]:
        layer, values = make(route, kind, n, k)
        x, bias = among_nans(inputs(route, rows, k), "aligned rows"), inputs(route, 1, n)[0]
        y = layer(x, bias)
        assert y.is_contiguous()
        layer.check(y, x, values, bias)


@every_gpu_route
def test_a_view_gives_the_bits_of_a_packed_copy_and_is_left_unchanged(route, format):
    layer, _ = make(route, format, 128, 512)
    for rows in (5, 150):
        x = inputs(route, rows, 512)
        for view in [among_nans(x, layout) for layout in LAYOUTS] + [x[:1].expand_as(x)]:
            copy = view.clone(memory_format=torch.contiguous_format)
            if route.method and route.name != "dequantize+cublas":
                assert torch.equal(layer(view), layer(copy)), view.stride()
            else:  # cuBLAS may choose another kernel for other strides
                torch.testing.assert_close(layer(view), layer(copy), rtol=2**-7, atol=2**-7)
            assert torch.equal(view, copy)


@every_route
def test_what_is_not_finite_stays_in_its_row(route, format):
    layer, _ = make(route, format, 72, 200)
    for rows in (4, 70):
        x = inputs(route, rows, 200)
        clean = layer(x)
        x[1, 0], x[-1, -1] = float("nan"), float("inf")
        y, others = layer(x), [0, *range(2, rows - 1)]
        assert y[1].isnan().all() and not y[-1].isfinite().any()
        assert torch.equal(y[others], clean[others])


# Each format's largest code, and the exponent that brings it just under 1.
LARGEST = {
    "int4": (7, -3),
    "int8": (127, -7),
    "fp8": (448, -9),
    "nvfp4": (6 * 448, -11),
    "mxfp4": (6, -3),
    "nf4": (1, -1),
}


def constant_weight(format, k, exponent):
    """64 x k weights of 2^exponent times the format's largest code."""
    scale = 2.0**exponent
    if format == "fp8":
        return Fp8Weight(torch.full((64, k), 448.0).to(E4M3), torch.full((1, k // 128), scale), 128, 128)
    if format == "int8":
        return Int8Weight(
            torch.full((64, k), 255, dtype=torch.uint8), torch.full((64, k // 128), scale), k, 128
        )
    codes = torch.full((64, k // 2), 0x77 if format.endswith("fp4") else 0xFF, dtype=torch.uint8)
    if format == "nf4":
        return Nf4Weight(codes, torch.full((64, k // 64), scale), k)
    if format == "mxfp4":
        return Mxfp4Weight(codes, torch.full((64, k // 32), 127 + exponent, dtype=torch.uint8), k)
    if format == "int4":
        return Int4Weight(codes, torch.full((64, k // 128), scale), k, 128)
    return Nvfp4Weight(codes, torch.full((64, k // 16), 448.0).to(E4M3), torch.tensor(scale), k, False)


@every_route
def test_no_step_loses_a_result_that_fits(route, format):
    largest, to_about_one = LARGEST[format]
    for dtype, weight_exponent, x_exponent in [
        (FP16, -2, 0),  # for NVFP4, 84 from a layer scale of 2^-13
        (FP16, -10, 15),  # the sums of the codes alone lie outside float16's range
        (FP16, 10, -24),  # x is subnormal
        (FP16, 20, -14),  # the weights are too large for float16, then too small
        (FP16, -30, 15),
        (BF16, 100, -100),
        (BF16, -100, 100),
    ]:
        exponent = weight_exponent + to_about_one
        layer = bind(route, constant_weight(format, 256, exponent))
        for rows in () if layer.objection(dtype) else ROWS:
            y = layer(torch.full((rows, 256), 2.0**x_exponent, dtype=dtype, device=route.device))
            expected = 256 * largest * 2.0 ** (exponent + x_exponent)
            assert y.unique().tolist() == [expected], (dtype, weight_exponent, x_exponent, rows)


@every_route
def test_partial_sums_may_leave_the_range_of_the_result(route, format):
    """As they do when K is split and the parts are added up in 16 bits."""
    weight = constant_weight(format, 8192, LARGEST[format][1])
    layer, value = bind(route, weight), float(weight.dequantize()[0, 0])
    for rows in ROWS:
        x = torch.full((rows, 8192), 256.0, dtype=FP16, device=route.device)
        x[:, 4096:], x[:, -128:] = -256, 0
        assert layer(x).unique().tolist() == [128 * 256 * value], rows


@pytest.mark.parametrize("route", [route.param() for route in NATIVE_ROUTES if "nvfp4" in route.formats])
def test_each_part_of_a_joined_layer_keeps_its_own_scale(route):
    parts = [
        replace(KINDS["nvfp4-multiplier"](128, 256), global_scale=torch.tensor(one)) for one in (0.010, 0.023)
    ]
    first, second = (bind(route, part).packed for part in parts)
    buffers = {name: torch.cat([tensor, getattr(second, name)]) for name, tensor in first.tensors().items()}
    layer = Bound(route, replace(first, layout=replace(first.layout, n=256), **buffers))
    for rows in ROWS:
        x = inputs(route, rows, 256)
        layer.check(layer(x), x, torch.cat([part.dequantize() for part in parts]))


@pytest.mark.parametrize("route", [route.param() for route in ROUTES if "mxfp4" in route.formats])
@pytest.mark.parametrize(("dtype", "top", "spread"), [(FP16, 130, 24), (FP16, 130, 25), (BF16, 190, 124)])
def test_mxfp4_blocks_far_below_their_outputs_largest_are_right_or_refused(route, dtype, top, spread):
    """Each block has an exponent of its own, and the last is all zeros under the smallest there is."""
    exponents = torch.tensor([*range(top - spread, top + 1), 0], dtype=torch.uint8).repeat(16, 1)
    codes = torch.randint(256, (16, 16 * exponents.shape[1]), dtype=torch.uint8)
    codes[:, -16:] &= 0x88
    weight = Mxfp4Weight(codes, exponents, 2 * codes.shape[1])
    layer, identity = bind(route, weight), torch.eye(weight.shape[1], dtype=dtype, device=route.device)
    if dtype == FP16 and spread > 24 and route.method:
        assert "use bfloat16" in layer.objection(dtype)
        with pytest.raises(gemcut.GemcutError):
            layer(identity)
    else:
        assert torch.equal(layer(identity).cpu(), weight.dequantize(dtype).T)


# ---- Offsets beyond 32 bits


@pytest.fixture
def much_memory(tmp_path_factory):
    """Up to 7 GB, for one of the test processes at a time."""
    with FileLock(tmp_path_factory.getbasetemp().parent / "much-memory.lock"):
        torch.cuda.empty_cache()
        yield
        torch.cuda.empty_cache()


@every_kernel
def test_y_beyond_32_bits(route, format, much_memory):
    layer, values = make(route, format, 32768, 128)
    x, ends = inputs(route, 65537, 128, FP16), [0, -2, -1]
    layer.check(layer(x)[ends], x[ends], values)


@every_kernel
def test_x_beyond_32_bits(route, format, much_memory):
    layer, values = make(route, format, 32, 8192)
    # Its rows overlap, so only the gathered copy is large.
    rows, ends = 2**31 // 8192 + 2, [0, -2, -1]
    x = inputs(route, 1, rows + 8192, FP16).as_strided((rows, 8192), (1, 1))
    layer.check(layer(x)[ends], x[ends], values)

    for stride in (2**30 + 8, 2**30 + 9):  # read in place, and gathered
        x = x.new_empty(2 * stride + 8192).as_strided((3, 8192), (stride, 1)).normal_()
        layer.check(layer(x), x.contiguous(), values)
        x = x.new_empty(0)


@every_kernel
def test_weights_beyond_32_bits(route, format, much_memory):
    (first, first_values), (last, last_values) = (make(route, format, 128, 8192) for _ in range(2))
    copies = 2**32 // first.packed.codes.numel() + 1
    packed = first.packed.map(lambda tensor: tensor.repeat(copies, 1))
    for name, tensor in packed.tensors().items():
        tensor[-128 // STRIP :] = getattr(last.packed, name)
    layer = Bound(route, replace(packed, layout=replace(packed.layout, n=128 * copies)))
    x = inputs(route, 17, 8192)
    y = layer(x)
    first.check(y[:, -256:-128], x, first_values)
    last.check(y[:, -128:], x, last_values)


# ---- Streams, graphs and threads


@every_gpu_route
def test_work_goes_to_the_current_stream(route, format):
    with torch.device("cuda"):
        weight = KINDS[KIND[format]](1024, 1024)
    layer = bind(route, weight)
    for rows in (8, 200):
        filled = among_nans(inputs(route, rows, 1024), "odd offset")
        x, expected = among_nans(torch.zeros_like(filled), "odd offset"), layer(filled)
        late = layer.packed.map(torch.zeros_like)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000)
            x.copy_(filled)
            for name, tensor in late.tensors().items():
                tensor.copy_(getattr(layer.packed, name))
            results = layer(x), Bound(route, late)(x), Bound(route, formats.pack(weight))(x)
            assert [torch.equal(y, expected) for y in results] == [True] * 3


@every_kernel
def test_graph_replays_equal_eager_calls(route, format):
    layer, _ = make(route, format, 1024, 1024)
    for rows, layout in [(1, "packed"), (40, "transposed"), (300, "packed")]:
        x, graph = among_nans(inputs(route, rows, 1024), layout), torch.cuda.CUDAGraph()
        layer(x)  # cuBLAS cannot start up inside a capture
        with torch.cuda.graph(graph):
            y = layer(x)
        for _ in range(3):
            expected = layer(x.normal_())
            # These would get any memory that the graph had let go of.
            litter = [
                torch.full((size,), 255, dtype=torch.uint8, device="cuda") for size in (512, 2**16, 2**21)
            ]
            graph.replay()
            assert torch.equal(y, expected) and all((bytes == 255).all() for bytes in litter)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::gemcut.SlowPathWarning", "ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("kind", [*KIND.values(), "int4-act-order"])
def test_the_eager_path_is_captured_or_says_that_it_cannot_be(kind):
    layer, x = gemcut.Linear(KINDS[kind](64, 256).to("cuda")), torch.randn(3, 256, device="cuda")
    expected, graph = layer(x), torch.cuda.CUDAGraph()
    if kind in ("int4-act-order", "nvfp4", "mxfp4", "nf4"):
        with torch.cuda.graph(graph), pytest.raises(gemcut.GemcutError, match="cannot capture"):
            layer(x)
        y = layer(x)
    else:
        with torch.cuda.graph(graph):
            y = layer(x)
        graph.replay()
    torch.testing.assert_close(y, expected)


@every_kernel
def test_a_chain_of_overlapping_launches_sees_each_result(route, format):
    """Each x is written by the kernel just before, and each y takes the memory of that kernel's x."""
    weights = [torch.randn(2048, 2048, device="cuda") / 45 for _ in range(2)]
    layers = [bind(route, quantizers.quantize(weight, format, None, True)) for weight in weights] * 8
    for rows in (1, 33, 600):
        start = expected = inputs(route, rows, 2048)
        for layer in layers:
            expected = layer(expected)
            torch.cuda.synchronize()
        graph, y = torch.cuda.CUDAGraph(), start
        with torch.cuda.graph(graph):
            for layer in layers:
                y = layer(y)
        for _ in range(5):
            graph.replay()
            assert torch.equal(y, expected), rows


@every_kernel
def test_streams_and_threads_share_nothing(route, format):
    layer, _ = make(route, format, 256, 8192)
    cases = [(x, layer(x)) for x in (inputs(route, 1, 8192), inputs(route, 512, 8192))]
    torch.cuda.synchronize()

    def repeat(x, expected):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)  # so that both queues fill, and their kernels do overlap
            return int(torch.stack([(layer(x) != expected).any() for _ in range(1000)]).sum())

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(repeat, *zip(*cases, strict=True))) == [0, 0]


# ---- Determinism


@every_route
def test_the_same_call_gives_the_same_bits(route, format):
    layer, _ = make(route, format, 256, 8192 if route.method else 512)
    for rows in ROWS:
        x = inputs(route, rows, layer.packed.layout.k, FP16)
        results = torch.stack([layer(x) for _ in range(100 if route.method else 3)])
        assert (results == results[0]).all(), rows


def assert_batch_invariant(layer, x):
    whole = layer(x)
    for rows in (1, 2, 16, 17, 33, 64, 65, 129, 300, 1000):
        for first in (0, 5, len(x) - rows):
            part = slice(first, first + rows)
            assert torch.equal(layer(x[part]), whole[part]), f"{rows} rows from row {first}"


@over([route for route in ROUTES if route.options.get("invariant")])
def test_in_invariant_mode_a_row_does_not_depend_on_the_batch(route, format):
    for n, k, dtype in [(256, 8192, FP16), (4096, 4096, BF16), (14336, 1088, FP16), (1001, 2001, BF16)]:
        assert_batch_invariant(make(route, format, n, k)[0], inputs(route, 2100, k, dtype))


# ---- Through a layer, under each lever that moves it

LEVERS = {
    "none": {},
    "v1": {"w4a16_variant": 1},
    "v2": {"w4a16_variant": 2},
    "v3": {"w4a16_variant": 3},
    "single-scale": {"fp8_blockscaled_prefill": False},
    "cublas": {"cublas_fp8": True},
    "invariant": {"batch_invariant": True},
}
MOVED_BY = {"fp8": ("single-scale", "cublas")} | dict.fromkeys(methods.FOUR_BIT, ("v1", "v2", "v3"))
every_lever = pytest.mark.parametrize(
    ("format", "lever"),
    [(format, one) for format in FORMATS for one in ("none", "invariant", *MOVED_BY.get(format, ()))],
)
# Where a lever cannot be honoured the layer says so, and must still be right.
unhonoured = pytest.mark.filterwarnings("ignore:.*is not honoured:gemcut.SlowPathWarning")


def make_layer(format, lever, device, n=256, k=256):
    weight = torch.randn(n, k, device=device) / 16
    return gemcut.Linear.from_float(weight, format, dispatch=GemmDispatch(**LEVERS[lever]))


@unhonoured
@every_lever
def test_no_rows_launch_nothing(device, format, lever):
    layer = make_layer(format, lever, device, n=128)
    for shape in [(0, 256), (2, 0, 256)]:
        x = torch.empty(shape, device=device, dtype=FP16)
        y = layer(x)
        assert (y.shape, y.dtype, y.device) == ((*shape[:-1], 128), FP16, x.device)
    assert device == "cpu" or launches(partial(layer, x)) == []


@pytest.mark.gpu
@unhonoured
@every_lever
def test_the_kernel_that_explain_names_is_the_one_that_runs(format, lever):
    layer = make_layer(format, lever, "cuda")
    main_kernels = {route.method.name: route.method.needs.kernels[0].function for route in NATIVE_ROUTES}
    for rows in ROWS:
        x = torch.randn(rows, 256, device="cuda").half()
        layer.half()(x)  # the self-check of an untested GPU launches kernels too
        ran = launches(partial(layer, x))
        seen = {name for name, kernel in main_kernels.items() if any(kernel in one for one in ran)}
        assert seen == {gemcut.explain(layer, rows).layers[0].kernel}, ran


@pytest.mark.gpu
@unhonoured
@every_lever
def test_a_shortcut_gives_the_bits_of_a_first_call(format, lever):
    layer = make_layer(format, lever, "cuda").half()
    for rows in ROWS:
        first, second = torch.randn(2, rows, 256, device="cuda").half()
        layer(first)
        assert torch.equal(layer(second), deepcopy(layer)(second))


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
def test_the_invariant_lever_reaches_the_kernels(format):
    if reason := methods.TILED.unavailable(gpu()):
        pytest.skip(f"batch-invariant mode: {reason}")
    layer = make_layer(format, "invariant", "cuda", k=8192)
    x = torch.randn(1100, 8192, device="cuda").half()
    for _ in range(2):  # a repeated call takes a shortcut
        assert_batch_invariant(layer, x)


@unhonoured
@every_lever
def test_the_gradient_of_x_is_never_dropped(device, format, lever):
    layer = make_layer(format, lever, device)
    for rows in (4, 130):
        x = torch.randn(rows, 256, device=device).bfloat16().requires_grad_()
        grad = torch.randn_like(x)
        (layer(x) + x).backward(grad)
        assert_matches(x.grad, grad, layer.dequantize().T + torch.eye(256, device=device))


@pytest.mark.gpu
def test_float16_layers_work_when_torch_may_sum_in_float16(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", True)
    layer = gemcut.Linear.from_float(torch.randn(96, 256) / 16, "int4").to("cuda", FP16)
    x, weight = torch.randn(5, 256, device="cuda", dtype=FP16, requires_grad=True), layer.dequantize()
    expanded = layer.matmul.native.dequantize_and_multiply(x.detach(), None)
    torch.testing.assert_close(expanded.float(), x.detach().float() @ weight.T, rtol=0, atol=3e-2)
    layer(x).sum().backward()
    torch.testing.assert_close(x.grad.float(), weight.sum(0).expand(5, -1), rtol=0, atol=3e-2)
