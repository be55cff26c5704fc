"""The decode kernel for plain 16-bit layers, with its epilogue."""

import pytest
import torch
from engine_ops import assert_close
from reference import BF16, FP16

from gemcut.backend.torch.ops import elementwise, fused
from gemcut.backend.torch.ops.plain import PlainWeights

pytestmark = pytest.mark.gpu
GPU = "cuda"


def layers(outputs, inputs, dtype, has_bias):
    """The weights, and their product in float64."""
    matrices = [(torch.randn(n, inputs) / inputs**0.5).to(dtype) for n in outputs]
    bias = torch.randn(sum(outputs)) * has_bias
    weights = PlainWeights(tuple(matrix.to(GPU) for matrix in matrices), bias.to(GPU) if has_bias else None)
    return weights, lambda x: x.cpu().double() @ torch.cat(matrices).double().T + bias


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"),
    [(1, [1], 8), (1, [512, 64, 64], 2880), (8, [40, 7, 3, 129], 4104), (9, [33], 264), (16, [48, 48], 5120)],
)
def test_joined_layers(dtype, rows, outputs, inputs):
    weights, product = layers(outputs, inputs, dtype, has_bias=rows % 2)
    x = torch.randn(rows, inputs + 1).to(GPU, dtype)[:, 1:]
    assert_close(fused.multiply(weights, x), product(x))


@pytest.mark.parametrize(("dtype", "activation"), [(BF16, "silu"), (FP16, "gelu_tanh")])
@pytest.mark.parametrize(("rows", "width", "inner"), [(1, 2880, 24), (7, 64, 1000), (13, 576, 8)])
def test_residual_norm_and_gate(dtype, activation, rows, width, inner):
    first, first_exact = layers([width], 1104, dtype, has_bias=True)
    second, second_exact = layers([inner, inner], width, dtype, has_bias=True)
    gain = torch.randn(width)
    norm = elementwise.Norm((gain / 4).to(GPU), torch.tensor([4.0], device=GPU), 0.5)
    residual, x = (torch.randn(rows, columns).to(GPU, dtype) for columns in (width, 1104))
    expected = residual.cpu().double() + first_exact(x)

    half = fused.multiply_and_add(first, x, residual, norm)
    assert_close(residual, expected)
    stream = residual.cpu().double()
    assert_close(half.gained, stream * gain / 4)
    both = second_exact(half.gained.cpu() * 4 * (stream.square().mean(1, keepdim=True) + 0.5).rsqrt())
    assert_close(fused.multiply(second, half), both)
    assert_close(
        fused.multiply(second, half, activation), elementwise.gate_reference(both, activation).double()
    )
