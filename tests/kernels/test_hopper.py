"""The wgmma, w8a8 and w4a8 kernels in every shape of tiling, and the choice of one."""

import itertools

import pytest
import torch
from reference import BF16, FP16, KINDS, assert_matches
from routes import FOUR_BIT_KINDS, assert_matches_rounded, rounded_by_kernel
from tilings import W4A8, W8A8, WGMMA, tilings

from gemcut import formats
from gemcut.backend.torch import selfcheck
from gemcut.backend.torch.ops import w4a8
from gemcut.backend.torch.ops.native import NativeWeight
from gemcut.core.abi import Tiling
from gemcut.routing import methods


def on_hopper(weight):
    native = NativeWeight(formats.pack(weight.to("cuda")))
    if native.core.architecture(0) != 90:
        pytest.skip("needs Hopper's own code")
    return native


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize(
    "kind",
    ["int4", "int4-g64-zeros", "int4-g32-zeros-fp32", "int4-row-zeros", "fp8-block", "nvfp4", "mxfp4",
     "nf4", "int8", "int8-g64-zeros-fp32"],
)  # fmt: skip
def test_every_wgmma_tiling_is_right(kind, dtype):
    for rows, n, k in [(530, 600, 1216), (21, 331, 1000)]:
        weight, bias = KINDS[kind](n, k), torch.randn(n, device="cuda")
        native, values, x = (
            on_hopper(weight),
            weight.dequantize().cuda(),
            torch.randn(rows, k, device="cuda").to(dtype),
        )
        for native.tiling in tilings(WGMMA, rows, n):
            assert_matches(native.wgmma(x, bias), x, values, bias)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("kind", ["fp8-block", "fp8-block-32x256", "fp8-channel"])
def test_every_w8a8_tiling_is_right(kind, dtype):
    for (rows, n, k), row_scale in itertools.product([(530, 600, 1216), (21, 331, 1000)], [False, True]):
        weight, bias = KINDS[kind](n, k), torch.randn(n, device="cuda")
        native, x = on_hopper(weight), torch.randn(rows, k, device="cuda").to(dtype)
        exact = rounded_by_kernel(native, x, row_scale) @ weight.dequantize().cuda().double().T + bias
        for native.tiling in tilings(W8A8, rows, n):
            error = native.w8a8(x, bias, row_scale) - exact
            assert error.norm() < 5e-3 * exact.norm()
            assert (error.abs() < 5e-3 * (exact.abs() + 4 * exact.std(0))).all()


def check_w4a8(kind, dtype, rows, n, k, spreads):
    weight, bias = KINDS[kind](n, k), torch.randn(n, device="cuda")
    # Rows of unlike sizes, so that a token with another's scale shows.
    x = (torch.randn(rows, k, device="cuda") * (torch.rand(rows, 1, device="cuda") + 0.1)).to(dtype)
    native = on_hopper(weight)
    values = w4a8.rounded_weight(native.packed).double()
    for native.tiling in spreads:
        assert_matches_rounded(native.w4a8(x, bias), w4a8.rounded_inputs(x).double(), values, bias.double())


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("kind", FOUR_BIT_KINDS)
def test_w4a8_takes_every_4_bit_weight(kind, dtype):
    for sizes in [(1, 40, 72), (131, 331, 1000), (300, 136, 1216)]:
        check_w4a8(kind, dtype, *sizes, [Tiling()])


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "dtype"), [("int4-zeros-fp16", FP16), ("nf4", BF16), ("nvfp4", BF16)])
def test_every_w4a8_tiling_is_right(kind, dtype):
    for rows, n, k in [(530, 600, 1216), (21, 331, 1000)]:
        check_w4a8(kind, dtype, rows, n, k, tilings(W4A8, rows, n, x_is_fp8=True))


@pytest.mark.gpu
@pytest.mark.parametrize(("kernel", "patches"), [("wgmma", WGMMA), ("w8a8", W8A8), ("w4a8", W4A8)])
def test_a_rows_bits_do_not_depend_on_its_place_in_a_patch(kernel, patches):
    """The last patch overlaps the one above it, and both write the rows that they share."""
    kind = "int4" if kernel == "w4a8" else "fp8-block"
    native, bias = on_hopper(KINDS[kind](600, 1216)), torch.randn(600, device="cuda")
    x = torch.randn(1, 1216, device="cuda").half().repeat(530, 1)
    for native.tiling in tilings(patches, 530, 600, x_is_fp8=kernel == "w4a8"):
        y = getattr(native, kernel)(x, bias)
        assert (y == y[0]).all()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_w4a8_passes_its_self_check(dtype):
    on_hopper(KINDS["int4"](16, 128))
    for format in methods.FOUR_BIT:
        for group_size in formats.kind_of(format).group_sizes:
            selfcheck.check_matmul(NativeWeight.w4a8, format, dtype, torch.device("cuda", 0), group_size)
