"""The CUDA kernels against the reference, at the edges of their tiles, rings and passes."""

import itertools

import pytest
import torch
from reference import BF16, E4M3, FP16, FP32, KINDS, assert_matches, int4
from routes import NATIVE_ROUTES, Bound

import gemcut
from gemcut import formats, quantizers
from gemcut.backend.torch import selfcheck
from gemcut.backend.torch.dispatch import function
from gemcut.core.abi import Schedule
from gemcut.errors import CoreError
from gemcut.formats import Fp8Weight, Int8Weight, Nf4Weight, Nvfp4Weight
from gemcut.formats.tiles import join_nibbles

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::gemcut.SlowPathWarning")]

# n, k, rows: around a strip (16), half a tile (64), a tile (128), a span (512) and 8 or 16 rows.
EDGES = [
    (1, 1, 1), (15, 63, 2), (16, 64, 8), (17, 65, 9), (72, 192, 3), (33, 512, 16), (130, 520, 17),
    (48, 1000, 33), (256, 2112, 7), (2130, 1088, 15), (40, 200, 130),
]  # fmt: skip


def on_gpu(weight, bias=None):
    return gemcut.Linear(weight.to("cuda"), bias)


def inputs(rows, k, dtype=BF16):
    return torch.randn(rows, k, device="cuda").to(dtype)


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("kind", KINDS)
def test_decode_edges(kind, dtype):
    for (n, k, rows), bias_dtype in zip(EDGES, itertools.cycle([None, dtype, FP32])):
        weight = KINDS[kind](n, k)
        layer = on_gpu(weight, bias_dtype and torch.randn(n).to(bias_dtype))
        x = inputs(rows, k, dtype)
        assert_matches(layer.matmul.native.decode(x, layer.bias), x, weight.dequantize(), layer.bias)


@pytest.mark.parametrize("kind", ["int4-zeros-fp16", "fp8-block", "nvfp4", "nf4", "int8-g64-zeros-fp32"])
def test_every_schedule_is_right(kind):
    """Few blocks and shallow rings, so that passes repeat and every ring wraps."""
    weight = KINDS[kind](330, 4672)
    layer, values = on_gpu(weight, torch.randn(330)), weight.dequantize()
    native = layer.matmul.native
    spreads = [(1, 1), (2, 1), (40, 1)]
    if native.core.architecture(0) >= 90:
        spreads += [(3, 2), (30, 2)]
    for (clusters, split), (slots, stages), rows in itertools.product(spreads, [(2, 1), (3, 3)], [1, 3, 16]):
        native.schedule = Schedule(clusters, split, slots, stages, in_flight=2, lead=1)
        x = inputs(rows, 4672)
        assert_matches(native.decode(x, layer.bias), x, values, layer.bias)


@pytest.mark.parametrize("format", formats.FORMATS)
@pytest.mark.parametrize(("n", "k"), [(6144, 4096), (4096, 14336), (37888, 3584)])
def test_model_shapes(format, n, k):
    weight = quantizers.quantize(torch.randn(n, k, device="cuda", dtype=BF16) / 50, format)
    packed, values = formats.pack(weight), weight.dequantize().double()
    layers = [Bound(route, packed) for route in NATIVE_ROUTES if format in route.formats]
    for layer, rows in itertools.product(layers, (1, 16, 33, 200, 1000)):
        if not layer.objection(BF16):
            x = inputs(rows, k)
            layer.check(layer(x), x, values)


@pytest.mark.parametrize("format", formats.FORMATS)
@pytest.mark.parametrize(("kernel", "rows"), [("decode", 1), ("decode", 16), ("wgmma", 32)])
def test_no_slot_is_filled_again_while_it_is_read(format, kernel, rows):
    """Such a race spoils one tile, and seldom. So the ring wraps often, and the call is repeated."""
    (route,) = (route for route in NATIVE_ROUTES if route.name == kernel)
    layer = route.bind(formats.random((37888, 3584), format, None, True, BF16, torch.Generator("cuda")))
    x = inputs(rows, 3584)
    first = layer(x)
    assert sum((layer(x) != first).any() for _ in range(2000)) == 0


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("route", [route.param() for route in NATIVE_ROUTES])
def test_every_code_and_scale_is_unpacked_exactly(route, dtype):
    finite = torch.arange(127, dtype=torch.uint8)
    fp8 = Fp8Weight(torch.cat([finite, finite | 128]).repeat(16, 1).view(E4M3), torch.ones(1, 1), 16, 254)
    codes = join_nibbles((torch.arange(127)[:, None] + torch.arange(128)).remainder(16).to(torch.uint8))
    scales = torch.stack([finite.roll(i) for i in range(8)], 1).view(E4M3)
    every_byte = torch.arange(256, dtype=torch.uint8)
    int8 = Int8Weight(every_byte.repeat(256, 1), torch.ones(256, 1), 256, 256, every_byte[:, None])
    nf4 = Nf4Weight(codes, torch.tensor([1.0, -4.0]).repeat(127, 1), 128)  # its table is rounded to `dtype`
    for weight in (fp8, Nvfp4Weight(codes, scales, torch.tensor(1.0), 128, False), int8, nf4):
        if weight.format in route.formats:
            layer, identity = route.bind(weight), torch.eye(weight.shape[1], device="cuda", dtype=dtype)
            expected = weight.dequantize(dtype if weight is nf4 else FP32).T.cuda().float()
            assert torch.equal(torch.cat([layer(rows) for rows in identity.split(16)]).float(), expected)
            assert torch.equal(layer(identity).float(), expected)


def test_work_goes_to_the_current_stream():
    source, x = torch.randn(1024, 1024, device="cuda"), torch.zeros(8, 1024, device="cuda", dtype=BF16)
    layer, filled = gemcut.Linear.from_float(source, "int4"), inputs(8, 1024)
    expected = layer(filled)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        x.copy_(filled)
        direct, many = layer(x), layer(x.repeat(20, 1))
        torch.cuda._sleep(100_000_000)
        fresh = gemcut.Linear.from_float(source.clone(), "int4")(x)
        assert torch.equal(direct, expected) and torch.equal(fresh, expected)
        assert_matches(many, filled.repeat(20, 1), layer.dequantize())


@pytest.mark.parametrize("kind", ["int4", "int4-act-order", "fp8-block", "nvfp4"])
@pytest.mark.parametrize("rows", [1, 16, 200])
def test_graph_replays_equal_eager_calls(kind, rows):
    layer, x = on_gpu(KINDS[kind](1024, 1024)), inputs(rows, 1024)
    torch.mm(x, x.T)  # cuBLAS cannot start up inside a capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # the layer's very first call
        y = layer(x)
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert torch.equal(y, layer(x))
        layer.load_state_dict(on_gpu(KINDS[kind](1024, 1024)).state_dict())


def test_the_self_check_passes_a_right_kernel_and_stops_a_wrong_one():
    def off_by_a_tenth(native, x, bias):
        return native.decode(x, bias) * 1.1

    device = torch.device("cuda", 0)
    for route in NATIVE_ROUTES:
        kernel = function(route.method.call, tuple(route.options.items()))
        for format, dtype in itertools.product(route.formats, (BF16, FP16)):
            if not Bound(
                route, formats.pack(quantizers.quantize(selfcheck.sample(), format).to(device))
            ).objection(dtype):
                selfcheck.check_matmul(kernel, format, dtype, device)
    with pytest.raises(CoreError, match="is wrong on"):
        selfcheck.check_matmul(off_by_a_tenth, "int4", BF16, device)


def test_a_weight_larger_than_the_scratch_memory_is_expanded_in_parts(monkeypatch):
    monkeypatch.setattr("gemcut.backend.torch.ops.native.SCRATCH_BYTES", 1 << 16)
    weight, x = int4(330, 200, act_order=True), inputs(150, 200)
    layer = on_gpu(weight, torch.randn(330))
    y = layer.matmul.native.dequantize_and_multiply(x, layer.bias)
    assert_matches(y, x, weight.dequantize(), layer.bias)
