"""Random weights of every kind, and the float64 product that results are held to."""

from functools import partial

import torch

from gemcut.formats import Fp8Weight, Int4Weight, Int8Weight, Mxfp4Weight, Nf4Weight, Nvfp4Weight
from gemcut.formats.tiles import ceil_div, join_nibbles

BF16, FP16, FP32, E4M3 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn
L2_LIMIT = {BF16: 4e-3, FP16: 1e-3, FP32: 2e-6}


def nibbles(n, k):
    return join_nibbles(torch.randint(16, (n, k), dtype=torch.uint8))


def int4(n, k, group=128, zeros=False, scale_dtype=BF16, act_order=False, kind=Int4Weight):
    group, top = group or k, 1 << kind.code_bits
    shape = n, ceil_div(k, group)
    scales = ((torch.rand(shape) + 0.1) * torch.randn(shape).sign() / (4 * top)).to(scale_dtype)
    points = torch.randint(top, shape, dtype=torch.uint8) if zeros else None
    index = (torch.randperm(k) // group).int() if act_order else None
    return kind(kind.join(torch.randint(top, (n, k), dtype=torch.uint8)), scales, k, group, points, index)


int8 = partial(int4, kind=Int8Weight)


def fp8(n, k, rows=128, columns=128, scale_dtype=FP32):
    rows, columns = rows or n, columns or k
    codes = torch.randint(127, (n, k), dtype=torch.uint8) | torch.randint(2, (n, k), dtype=torch.uint8) << 7
    scales = (torch.rand(ceil_div(n, rows), ceil_div(k, columns)) + 0.1) / 1000
    return Fp8Weight(codes.view(E4M3), scales.to(scale_dtype), rows, columns)


def nvfp4(n, k, divides=True):
    scales = (torch.rand(n, ceil_div(k, 16)) * 400 + 20).to(E4M3)
    return Nvfp4Weight(nibbles(n, k), scales, torch.tensor(7001.3 if divides else 1.3e-4), k, divides)


def mxfp4(n, k, spread=5):
    exponents = torch.randint(119, 122, (n, 1)) - torch.randint(spread, (n, ceil_div(k, 32)))
    return Mxfp4Weight(nibbles(n, k), exponents.to(torch.uint8), k)


def nf4(n, k):
    shape = n, ceil_div(k, 64)
    return Nf4Weight(nibbles(n, k), (torch.rand(shape) + 0.1) * torch.randn(shape).sign() / 8, k)


KINDS = {
    "int4": int4,
    "int4-zeros-fp16": lambda n, k: int4(n, k, 128, True, FP16),
    "int4-g64-zeros": lambda n, k: int4(n, k, 64, True),
    "int4-g32-fp32": lambda n, k: int4(n, k, 32, False, FP32),
    "int4-g32-zeros-fp32": lambda n, k: int4(n, k, 32, True, FP32),
    "int4-g256": lambda n, k: int4(n, k, 256),
    "int4-g48": lambda n, k: int4(n, k, 48, True),
    "int4-row-zeros": lambda n, k: int4(n, k, None, True),
    "int4-act-order": lambda n, k: int4(n, k, 128, True, FP16, act_order=True),
    "fp8-block": fp8,
    "fp8-block-32x256": lambda n, k: fp8(n, k, 32, 256, BF16),
    "fp8-channel": lambda n, k: fp8(n, k, 1, None, BF16),
    "fp8-tensor": lambda n, k: fp8(n, k, None, None),
    "nvfp4": nvfp4,
    "nvfp4-multiplier": lambda n, k: nvfp4(n, k, False),
    "mxfp4": mxfp4,
    "nf4": nf4,
    "int8": int8,
    "int8-g64-zeros-fp32": lambda n, k: int8(n, k, 64, True, FP32),
    "int8-row-fp16": lambda n, k: int8(n, k, None, False, FP16),
    "int8-act-order": lambda n, k: int8(n, k, 32, True, FP16, act_order=True),
}


def assert_matches(y, x, weight, bias=None):
    """Checks y against x @ weight.T + bias, as a whole and element by element."""
    assert (y.shape, y.dtype, y.device) == ((*x.shape[:-1], len(weight)), x.dtype, x.device)
    x, weight = x.detach().double(), weight.to(x.device, torch.float64)
    exact = x @ weight.T + (0 if bias is None else bias.detach().to(x.device, torch.float64))
    error = (y.detach().double() - exact).abs()
    # One rounding of the result, and one of each product, which add up like a random walk.
    unit = max(torch.finfo(y.dtype).eps / 2, 2e-6)
    terms = (x.square() @ weight.square().T + (0 if bias is None else bias.detach().double().square())).sqrt()
    bound = unit * (exact.abs() + 4 * terms) + torch.finfo(y.dtype).tiny
    assert (error <= bound).all(), f"worst element is {(error / bound).max():.3g} times its bound"
    if y.numel() >= 64:
        assert error.norm() <= L2_LIMIT[y.dtype] * exact.norm()
