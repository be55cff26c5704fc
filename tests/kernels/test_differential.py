"""Every route against the float64 reference, on seeded random problems.

A failure lists its cases. To repeat one, run its test again: the name holds the seed.
"""

import math
import random
import traceback
from dataclasses import dataclass, replace

import pytest
import torch
from reference import BF16, FP16, FP32, KINDS
from routes import LAYOUTS, NATIVE_ROUTES, ROUTES, among_nans

from gemcut import GemcutError

SEEDS, WEIGHTS, CALLS = 4, 30, 8  # for a route, for a seed, for a weight: 960 cases a route


@dataclass(frozen=True)
class Limits:
    n: int
    k: int
    rows: int
    weights: int  # n * k
    outputs: int  # n * rows


GPU = Limits(n=20000, k=9000, rows=4200, weights=1 << 23, outputs=1 << 23)
CPU = Limits(n=300, k=700, rows=70, weights=1 << 16, outputs=1 << 13)


@dataclass(frozen=True)
class Call:
    rows: int
    dtype: torch.dtype
    bias_dtype: torch.dtype | None
    layout: str
    values: str
    exponent: int  # y is of about 2 to this power, if x's type allows
    batch: int  # x is [batch, rows / batch, k], if this is not 0


def size(choose, most):
    """Small sizes as often as large ones, and half of all on or beside a tile's edge."""
    drawn = choose.choice([choose.randint(1, most), *[round(most ** choose.random())] * 2])
    if choose.random() < 0.5:
        tile = choose.choice([8, 16, 64, 128, 256])
        drawn = math.ceil(drawn / tile) * tile + choose.choice([-1, 0, 0, 0, 1])
    return min(drawn, most)


def draw_weight(choose, formats, limits):
    kind = choose.choice([kind for kind in KINDS if kind.startswith(formats)])
    k = size(choose, limits.k)
    n = size(choose, min(limits.n, limits.weights // k))
    weight = KINDS[kind](n, k)
    name = "global_scale" if weight.format == "nvfp4" else "scales"
    scales = getattr(weight, name)
    # 2^20 takes the weights out of float16's range, either way.
    exponent = choose.choice(
        [0, choose.randint(-6, 6), 0 if scales.dtype == FP16 else choose.choice([-20, 20])]
    )
    if k < 16:  # else a row may have only weights that are subnormal in float16, and so lose bits
        exponent = max(exponent, 6)
    scales = (scales.int() + exponent).byte() if weight.format == "mxfp4" else scales * 2.0**exponent
    return replace(weight, **{name: scales}), f"{kind}, n={n}, k={k}, scales x 2^{exponent}"


def draw_call(choose, n, dtypes, limits):
    rows = size(choose, min(choose.choice([16, 300, limits.rows]), limits.rows, limits.outputs // n))
    dtype = choose.choice(dtypes)
    bias_dtype = choose.choice([None, None, dtype, BF16, FP16, FP32])
    # A bound on the norm needs many errors of like size, and uneven inputs leave only a row's worth.
    values = choose.choice(["normal", "outliers", "uneven rows", "zeros", "one row"]) if n >= 64 else "normal"
    exponent = choose.randint(-3, 8) if FP16 in (dtype, bias_dtype) else choose.randint(-30, 30)
    batch = choose.choice([0, 0, math.gcd(rows, 6)])
    return Call(rows, dtype, bias_dtype, choose.choice(list(LAYOUTS)), values, exponent, batch)


def make_inputs(call, n, k, gain):
    """x and the bias, for a weight that makes an input of size 1 into an output of size `gain`."""
    x = torch.randn(call.rows, k)
    if call.values == "outliers":
        x *= torch.where(torch.arange(k) % 97 == 0, 1, 1 / 32)
    elif call.values == "uneven rows":
        x[1:] *= torch.rand(call.rows - 1, 1).mul(-8).exp2()
    elif call.values == "zeros":  # whole groups and rows too
        x[1::3, : k // 2], x[2::5] = 0, 0
    x_size = 2.0**call.exponent / gain
    if call.dtype == FP16:
        x_size = min(max(x_size, 2.0**-14), 2.0**13)
    x = among_nans((x * x_size).to(call.dtype), call.layout)
    if call.values == "one row":
        x = x[:1].expand(call.rows, k)
    bias = call.bias_dtype and (torch.randn(n) * x_size * gain).to(call.bias_dtype)
    return x.unflatten(0, (call.batch, -1)) if call.batch else x, bias


def run_cases(route, seed, weights, limits):
    choose, failures, cases = random.Random(f"{route.name} {seed}"), [], 0
    torch.manual_seed(choose.getrandbits(32))
    while cases < weights * CALLS:
        with torch.device(route.device):
            weight, about_weight = draw_weight(choose, route.formats, limits)
        layer, values, (n, k) = route.bind(weight), weight.dequantize().double(), weight.shape
        dtypes = [dtype for dtype in (BF16, FP16, FP32) if not layer.objection(dtype)]
        if not dtypes:
            pytest.skip(f"{route.name}: {layer.objection(BF16)}")
        gain = float(values.norm()) / math.sqrt(n) or 1
        if gain < 2**-24 and FP16 in dtypes:  # y would be subnormal
            dtypes.remove(FP16)
        for _ in range(CALLS):
            call, cases = draw_call(choose, n, dtypes, limits), cases + 1
            try:
                with torch.device(route.device):
                    x, bias = make_inputs(call, n, k, gain)
                layer.check(layer(x, bias), x, values, bias)
            except (AssertionError, GemcutError) as error:
                cause = str(error) or traceback.extract_tb(error.__traceback__)[-1].line
                failures.append(f"{about_weight}, {call}: {cause:.200}")
            except Exception as error:
                error.add_note("\n".join([f"at {about_weight}, {call}, after these failures:", *failures]))
                raise
    if failures:
        pytest.fail("\n".join([f"{len(failures)} of {cases} cases failed:", *failures]), pytrace=False)


@pytest.mark.parametrize(
    ("route", "seed"), [route.param(seed) for route in NATIVE_ROUTES for seed in range(SEEDS)]
)
def test_kernels(route, seed):
    run_cases(route, seed, WEIGHTS, GPU)


@pytest.mark.parametrize("route", [route.param() for route in ROUTES if not route.method])
def test_plain_pytorch(route):
    run_cases(route, 0, 60, CPU)
