"""LoRA, the residual add, RMS norm and gate, inside the decode kernel and as kernels of their own."""

import pytest
import torch
from engine_ops import assert_close, check_epilogues, check_fp8_results, weights_and_matrix
from reference import BF16, FP16

from gemcut.backend.torch.ops import fused


@pytest.mark.parametrize(
    ("dtype", "kind"),
    [(BF16, "int4-g64-zeros"), (FP16, "int4"), (FP16, "fp8-channel"), (BF16, "nvfp4"), (BF16, "mxfp4"),
     (FP16, "nf4"), (BF16, "int8")],
    ids=str,
)  # fmt: skip
@pytest.mark.parametrize(
    ("rows", "width", "inner", "rank"),
    [(1, 576, 1552, 0), (1, 576, 1552, 16), (7, 1088, 48, 8), (16, 64, 9008, 0), (13, 64, 2000, 40),
     (17, 64, 9008, 0), (21, 1024, 512, 24), (32, 8256, 48, 0)],
)  # fmt: skip
def test_residual_norm_and_gate_between_two_matmuls(device, dtype, kind, rows, width, inner, rank):
    check_epilogues(device, dtype, kind, rows, width, inner, rank)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize(("rows", "width"), [(1, 128), (7, 384), (258, 4224)])
def test_the_norm_and_the_gate_can_write_fp8(dtype, rows, width):
    check_fp8_results(dtype, rows, width)


@pytest.mark.parametrize("rows", [1, 5, 33, 301])
def test_each_of_three_joined_layers_gets_its_own_adapter(device, rows):
    weights, product = weights_and_matrix("int4", [400, 48, 80], 4224, 16, BF16, device)
    x = torch.randn(rows, 4224).to(device, BF16)
    assert_close(fused.multiply_by_route(weights, x), product(x), 2)
    assert_close(fused.multiply(weights, x[:16]), product(x[:16]))
