"""The wgmma and w8a8 kernels in every shape of tiling, and the choice of one."""

import itertools

import pytest
import torch
from reference import BF16, FP16, KINDS, assert_matches
from routes import rounded_by_kernel
from tilings import W8A8, WGMMA, tilings

from gemcut import formats
from gemcut.backend.torch.ops.native import NativeWeight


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


@pytest.mark.gpu
@pytest.mark.parametrize(("kernel", "patches"), [("wgmma", WGMMA), ("w8a8", W8A8)])
def test_a_rows_bits_do_not_depend_on_its_place_in_a_patch(kernel, patches):
    """The last patch overlaps the one above it, and both write the rows that they share."""
    native, bias = on_hopper(KINDS["fp8-block"](600, 1216)), torch.randn(600, device="cuda")
    x = torch.randn(1, 1216, device="cuda").half().repeat(530, 1)
    for native.tiling in tilings(patches, 530, 600):
        y = getattr(native, kernel)(x, bias)
        assert (y == y[0]).all()
