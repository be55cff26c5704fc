"""The routes through cuBLASLt and CUTLASS.

Blackwell's two kernels run only where there is such a GPU. Elsewhere a float64 product stands in for them,
which reads the operands by NVIDIA's description, so all that comes before and after is still tested.
"""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from reference import BF16, E4M3, FP16, FP32, KINDS, assert_matches, fp8
from routes import assert_matches_rounded, rounded_by_kernel

from gemcut import formats
from gemcut.backend.torch.ops import vendor
from gemcut.backend.torch.ops.native import NativeWeight
from gemcut.core import abi, cublaslt
from gemcut.core import vendor as vendor_abi
from gemcut.core.cublaslt import Scaling
from gemcut.errors import CoreError
from gemcut.formats.e2m1 import MAGNITUDES
from gemcut.formats.tiles import ceil_div, pad_to, split_nibbles

gpu = pytest.mark.gpu

DENSE = ["cublaslt", "cutlass_sm80", "cutlass_sm90"]
FP8_KINDS = [kind for kind in KINDS if kind.startswith("fp8")]
ROUTES = [*DENSE, "fp8-block", "fp8-channel", "nvfp4"]
every_route = pytest.mark.parametrize("make", ROUTES, indirect=True)

# n, k, rows: around strips (16), tiles of 64, 128 and 256, and the 4 rows that FP8 scales come in.
ALIGNED = [(8, 8, 1), (72, 200, 3), (128, 64, 128), (264, 520, 129), (1032, 1096, 258), (2048, 128, 2048)]
ODD = [(1, 1, 1), (15, 63, 2), (17, 65, 4), (130, 1001, 17), (257, 4500, 131)]


def inputs(rows, k, dtype=BF16):
    return torch.randn(rows, k, device="cuda").to(dtype)


def on_gpu(weight):
    return NativeWeight(formats.pack(weight).map(torch.Tensor.cuda))


def require(route):
    capability = torch.cuda.get_device_capability()
    if route in ("cutlass_sm90", "fp8-block", "fp8-block-32x256"):
        runs = capability == (9, 0)
    else:
        runs = capability >= ((8, 9) if route.startswith("fp8") else (8, 0))
    if not runs:
        pytest.skip(f"this GPU cannot run {route}")


def with_biases(shapes, dtype):
    for (n, k, rows), bias_dtype in zip(shapes, itertools.cycle([None, dtype, FP32])):
        yield n, k, rows, bias_dtype and torch.randn(n, device="cuda").to(bias_dtype)


# ---- References


def scales_by_row(matrix):
    """An Nvfp4Matrix's scales as [rows padded to 128, groups]."""
    groups = matrix.codes.shape[1] // 8
    blocks = matrix.scales.view(-1, groups // 4, 32, 4, 4)  # row / 128, group / 4, row % 32, row / 32, group
    return blocks.permute(0, 3, 2, 1, 4).reshape(-1, groups)


def nvfp4_values(codes, scales, factors):
    exponent, mantissa, sign = codes >> 1 & 3, (codes & 1).double(), 1 - (codes & 8).double() / 4
    sizes = torch.where(exponent > 0, (2 + mantissa) * 2**exponent / 4, mantissa / 2)
    return sign * sizes * scales.view(E4M3).double().repeat_interleave(16, 1) * factors[:, None]


def read_nvfp4(matrix):
    return nvfp4_values(
        split_nibbles(matrix.codes), scales_by_row(matrix)[: len(matrix.codes)], matrix.factors
    )


def round_to_nvfp4(x):
    """Codes, scale bytes and factors. On the CPU, whose float32 division is exact like the kernel's."""
    groups = pad_to(x.cpu().float(), 1, 64).unflatten(1, (-1, 16))
    top, peaks = torch.tensor(6 * 448.0), groups.abs().amax((1, 2)).clamp(min=2.0**-100)
    raised = groups * (top / peaks)[:, None, None]
    scales = (raised.abs().amax(2, keepdim=True) / torch.tensor(6.0)).clamp(max=448).to(E4M3)
    steps = raised * torch.where(scales.float() > 0, scales.float().reciprocal(), 0)
    even_first = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])  # argmin gives a tie to the first
    nearest = (steps.abs().double()[..., None] - torch.tensor(MAGNITUDES)[even_first]).abs().argmin(-1)
    codes = even_first[nearest] + 8 * (steps < 0)
    return codes.flatten(1).to(torch.uint8), scales[..., 0].view(torch.uint8), peaks / top


def stand_in(kernel, x, weight, bias, y):
    y.copy_(read_nvfp4(x) @ read_nvfp4(weight).T + (0 if bias is None else bias))


@pytest.fixture
def w4a4(monkeypatch):
    vendor._check_nvfp4.cache_clear()
    major = torch.cuda.get_device_capability()[0]
    if major not in (10, 12):
        monkeypatch.setattr(vendor, "_nvfp4_matmul", stand_in)
    yield vendor.cutlass_nvfp4_sm120 if major == 12 else vendor.cutlass_nvfp4_sm100
    vendor._check_nvfp4.cache_clear()


def assert_matches_w4a4(y, x, weight, bias):
    rounded = nvfp4_values(*round_to_nvfp4(x))[:, : x.shape[1]].cuda()
    assert_close_to_product(y, rounded, weight, bias, x.dtype)


def assert_matches_w8a8(y, x, weight, bias):
    rounded = rounded_by_kernel(on_gpu(weight), x, row_scale=weight.block_columns >= x.shape[1])
    assert (rounded - x).norm() <= 4e-2 * x.double().norm()
    assert_close_to_product(y, rounded, weight, bias, x.dtype)


def assert_close_to_product(y, rounded, weight, bias, dtype):
    assert (y.shape, y.dtype, y.is_contiguous()) == ((len(rounded), weight.shape[0]), dtype, True)
    assert_matches_rounded(
        y, rounded, weight.dequantize().cuda().double(), 0 if bias is None else bias.double()
    )


@pytest.fixture
def make(request):
    """Makes layers of a route, each as a function of x and the bias."""
    route = request.param
    require(route)

    def layer(n, k):
        if route in DENSE:
            weight = inputs(n, k) / 32
            return lambda x, bias=None: getattr(vendor, route)(x, weight, bias)
        kernel = request.getfixturevalue("w4a4") if route == "nvfp4" else vendor.cublaslt_fp8
        native = on_gpu(KINDS[route](n, k))
        return lambda x, bias=None: kernel(native, x, bias)

    return layer


# ---- Without a GPU


def test_a_kernel_that_the_core_lacks_is_reported_with_the_remedy():
    core = abi.Core.__new__(abi.Core)
    core.path, core.library = Path("libgemcut_core.so"), SimpleNamespace(gemcut_cutlass_dense_sm80=print)
    assert vendor_abi.compiled(core, "dense_sm80") and not vendor_abi.compiled(core, "dense_sm90")
    with pytest.raises(CoreError, match=r"without the cutlass_dense_sm90 kernel.*nvidia-cutlass"):
        vendor_abi.launch(core, "cutlass_dense_sm90", abi.Queue())


@pytest.mark.parametrize(
    ("block", "scaling"),
    [
        ((None, None), Scaling.ROW),
        ((1, None), Scaling.ROW),
        ((128, 128), Scaling.BLOCK_128),
        ((256, 256), Scaling.BLOCK_128),
        ((None, 128), Scaling.BLOCK_128),
        ((32, 256), Scaling.ROW_BY_128),
        ((192, 128), Scaling.ROW_BY_128),
    ],
)
@pytest.mark.parametrize("outputs", [slice(0, 416), slice(128, 256), slice(384, 416)])
def test_fp8_scales_reach_cublaslt_unchanged(block, scaling, outputs):
    n, k = 410, 650
    weight = fp8(n, k, *block)
    rows, tiles = torch.arange(n)[outputs, None], torch.arange(ceil_div(k, 128))
    expected = weight.scales[rows // weight.block_rows, tiles * 128 // weight.block_columns]
    found, scales = vendor.fp8_scales(formats.pack(weight), outputs)
    assert (found, scales.is_contiguous(), scales.data_ptr() % 16) == (scaling, True, 0)
    rows = rows - outputs.start
    places = {
        Scaling.ROW: rows + 0 * tiles,
        Scaling.BLOCK_128: rows // 128 * ceil_div(len(tiles), 4) * 4 + tiles,
        Scaling.ROW_BY_128: tiles * (outputs.stop - outputs.start) + rows,
    }
    assert torch.equal(scales.flatten()[places[scaling]], expected)


# ---- Dense weights


@gpu
@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("route", DENSE)
def test_dense_edges(route, dtype):
    require(route)
    shapes = [*ALIGNED, (4096, 14336, 1), (6144, 4096, 1000), *(ODD if route == "cublaslt" else [])]
    for n, k, rows, bias in with_biases(shapes, dtype):
        x, weight = inputs(rows, k, dtype), inputs(n, k, dtype) / 32
        assert_matches(getattr(vendor, route)(x, weight, bias), x, weight, bias)


@gpu
@pytest.mark.parametrize("route", DENSE)
def test_dense_weights_may_be_views(route):
    require(route)
    x = inputs(5, 64)
    for weight in (inputs(64, 24).T, inputs(1, 24 * 64 + 1)[0, 1:].view(24, 64)):
        assert_matches(getattr(vendor, route)(x, weight, None), x, weight)


@gpu
@pytest.mark.parametrize("route", ["cutlass_sm80", "cutlass_sm90"])
def test_cutlass_refuses_unaligned_shapes_and_is_batch_invariant(route):
    require(route)
    kernel = getattr(vendor, route)
    for n, k in [(12, 64), (64, 12)]:
        with pytest.raises(CoreError, match="argument that it cannot take"):
            kernel(inputs(1, k), inputs(n, k), None)
    x, weight = inputs(300, 8192), inputs(256, 8192)
    whole = kernel(x, weight, None)
    for rows in (slice(0, 1), slice(299, 300), slice(120, 137)):
        assert torch.equal(kernel(x[rows], weight, None), whole[rows])


@gpu
def test_cublaslt_plans_are_made_once():
    x, weight = inputs(3, 72), inputs(40, 72)
    vendor.cublaslt(x, weight, inputs(1, 40)[0])
    made = cublaslt.plans.get.cache_info().misses
    other, bias = inputs(40, 72), inputs(1, 40)[0]
    assert_matches(vendor.cublaslt(x, other, bias), x, other, bias)
    assert cublaslt.plans.get.cache_info().misses == made


# ---- FP8 weights


@gpu
@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("kind", FP8_KINDS)
def test_fp8_edges(kind, dtype):
    require(kind)
    for n, k, rows, bias in with_biases(ALIGNED + ODD, dtype):
        weight, x = KINDS[kind](n, k), inputs(rows, k, dtype)
        assert_matches_w8a8(vendor.cublaslt_fp8(on_gpu(weight), x, bias), x, weight, bias)


@gpu
@pytest.mark.parametrize("kind", ["fp8-channel", "fp8-tensor"])
def test_fp8_where_cublaslt_takes_no_vector_of_scales(kind, monkeypatch):
    require(kind)
    monkeypatch.setattr(vendor, "_has_vector_scales", lambda device: False)
    monkeypatch.setattr("gemcut.backend.torch.ops.native.SCRATCH_BYTES", 1 << 18)
    for n, k, rows, bias in with_biases(ALIGNED + ODD, FP16):
        weight, x = KINDS[kind](n, k), inputs(rows, k, FP16)
        assert_matches_w8a8(vendor.cublaslt_fp8(on_gpu(weight), x, bias), x, weight, bias)


@gpu
@pytest.mark.parametrize("kind", FP8_KINDS)
def test_a_large_fp8_weight_goes_in_pieces(kind, monkeypatch):
    require(kind)
    monkeypatch.setattr("gemcut.backend.torch.ops.native.SCRATCH_BYTES", 1 << 16)
    weight, x, bias = KINDS[kind](600, 330), inputs(50, 330), inputs(1, 600)[0]
    assert_matches_w8a8(vendor.cublaslt_fp8(on_gpu(weight), x, bias), x, weight, bias)


# ---- NVFP4 weights


@gpu
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_nvfp4_activations_equal_the_reference_bit_for_bit(dtype):
    for _, k, rows in ALIGNED[:-1] + ODD:
        x = (inputs(rows, k, FP32) * inputs(rows, k, FP32).mul(2).exp()).clamp(-6e4, 6e4).to(dtype)
        x[1::3, k // 3 :] *= 2**-17  # scales that are subnormal or zero
        x[2::5] = 0
        found = vendor.nvfp4_quantize(on_gpu(KINDS["nvfp4"](1, k)), x)
        codes, scales, factors = round_to_nvfp4(x)
        assert torch.equal(found.factors.cpu(), factors)
        assert torch.equal(scales_by_row(found).cpu(), pad_to(scales, 128, 1))
        assert torch.equal(split_nibbles(found.codes).cpu(), codes)


@gpu
def test_nvfp4_activations_round_ties_to_even_and_keep_what_is_not_finite():
    ties = [6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5]
    # The first group's peak leaves a power of two as the second one's scale.
    x = torch.tensor([[42] * 16 + ties + [-tie for tie in ties]] * 3, device="cuda", dtype=BF16)
    x[1, 20], x[2, 20] = torch.nan, -torch.inf
    values = read_nvfp4(vendor.nvfp4_quantize(on_gpu(KINDS["nvfp4"](1, 32)), x))
    assert values[0, 16:32].tolist() == [6, 0, 1, 1, 2, 2, 4, 4, -6, 0, -1, -1, -2, -2, -4, -4]
    assert not values[1:].isfinite().any()


@gpu
@pytest.mark.parametrize("kind", ["nvfp4", "nvfp4-multiplier"])
def test_nvfp4_weights_keep_every_code_and_scale(kind):
    for n, k, _ in ALIGNED + ODD:
        weight = KINDS[kind](n, k)
        native, first = on_gpu(weight), n // 256 * 128
        found = vendor.nvfp4_rows(native, slice(first, ceil_div(n, 16) * 16))
        codes = pad_to(split_nibbles(weight.codes)[first:, :k], 16, 64)
        factor = 1 / weight.global_scale if weight.divides else weight.global_scale
        assert torch.equal(split_nibbles(found.codes).cpu(), codes)
        assert torch.equal(
            scales_by_row(found).cpu(), pad_to(weight.scales.view(torch.uint8)[first:], 128, 4)
        )
        assert torch.equal(found.factors[: n - first].cpu(), factor.expand(n - first))


@gpu
@pytest.mark.parametrize(("dtype", "scratch_bytes"), [(BF16, 1 << 28), (FP16, 1 << 14)])
def test_nvfp4_edges(w4a4, dtype, scratch_bytes, monkeypatch):
    monkeypatch.setattr("gemcut.backend.torch.ops.native.SCRATCH_BYTES", scratch_bytes)
    for n, k, rows, bias in with_biases(ALIGNED + ODD, dtype):
        weight, x = KINDS["nvfp4"](n, k), inputs(rows, k, dtype)
        assert_matches_w4a4(w4a4(on_gpu(weight), x, bias), x, weight, bias)


@gpu
@pytest.mark.parametrize("fault", ["scales", "factors", "bias"])
def test_the_nvfp4_self_check_stops_a_wrong_kernel(w4a4, fault, monkeypatch):
    def wrong(kernel, x, weight, bias, y):
        if fault != "bias":
            x = x._replace(**{fault: getattr(x, fault).roll(1)})
        stand_in(kernel, x, weight, None if fault == "bias" else bias, y)

    monkeypatch.setattr(vendor, "_nvfp4_matmul", wrong)
    with pytest.raises(CoreError, match=r"is wrong on.*GEMCUT_CUTLASS_NVFP4_\*.*cutlass_nvfp4_sm1"):
        w4a4(on_gpu(KINDS["nvfp4"](16, 64)), inputs(1, 64), None)


@gpu
def test_the_nvfp4_self_check_is_not_skipped_by_a_capture(w4a4, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(CoreError, match="once before capturing"):
        w4a4(on_gpu(KINDS["nvfp4"](16, 64)), inputs(1, 64), None)


# ---- Every route


@gpu
@every_route
def test_views_equal_packed_copies(make):
    layer, buffer, biases = make(128, 512), inputs(6, 576), inputs(1, 129)[0]
    kept = buffer.clone()
    views = buffer[:, 1:513], buffer[:, 64:], inputs(512, 6).T, buffer[:1, :512].expand(6, -1)
    for x in (*views, buffer.view(2, 3, -1)[..., :512]):
        y = layer(x, biases[1:])
        assert y.shape == (*x.shape[:-1], 128)
        assert torch.equal(y.view(6, 128), layer(x.reshape(6, 512).clone(), biases[1:].clone()))
    assert torch.equal(buffer, kept)


@gpu
@every_route
def test_work_goes_to_the_current_stream(make):
    layer, filled = make(1024, 1024), inputs(8, 1024)
    x, expected = torch.zeros_like(filled), layer(filled)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        x.copy_(filled)
        assert torch.equal(layer(x), expected)


@gpu
@every_route
@pytest.mark.parametrize("rows", [1, 203])
def test_graph_replays_equal_eager_calls(make, rows):
    layer, x, bias = make(1000, 4096), inputs(rows, 4096), inputs(1, 1000)[0]
    layer(inputs(7, 4096))  # with other rows, so that cuBLASLt's plan is made inside the capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(x, bias)
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert torch.equal(y, layer(x, bias))


@gpu
@every_route
def test_streams_and_threads_share_nothing(make):
    layer, start = make(256, 8192), threading.Barrier(3)
    calls = [partial(layer, inputs(rows, 8192), inputs(1, 256)[0]) for rows in (1, 1, 512)]
    results = [call() for call in calls]
    torch.cuda.synchronize()

    def repeat(call, expected):
        start.wait()
        first = call()  # this thread has no CUDA context yet
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            return torch.equal(first, expected) and bool(
                torch.stack([(call() == expected).all() for _ in range(100)]).all()
            )

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(repeat, calls, results)) == [True] * 3


@gpu
@pytest.mark.parametrize("make", ROUTES[:-1], indirect=True)
def test_offsets_beyond_32_bits(make):
    layer, x = make(32768, 256), inputs(65540, 256)
    last, expected = layer(x)[-4:].float(), layer(x[-4:]).float()
    torch.cuda.empty_cache()
    assert (last - expected).norm() < 5e-3 * expected.norm()
