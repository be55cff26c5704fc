"""Every way to multiply by a packed weight, called directly, and the accuracy that each one owes."""

from dataclasses import dataclass, field
from functools import partial

import pytest
import torch
from reference import E4M3, KINDS, assert_matches

from gemcut import formats
from gemcut.backend.routes import problem_for
from gemcut.backend.torch.dispatch import describe, function
from gemcut.backend.torch.matmul import EagerWeight
from gemcut.backend.torch.ops.native import NativeWeight
from gemcut.formats.base import dtype_name
from gemcut.formats.tiles import TILE, pad_to
from gemcut.routing import methods
from gemcut.routing.policy import Policy

FORMATS = tuple(formats.FORMATS)
FOUR_BIT_KINDS = [kind for kind in KINDS if kind.startswith(methods.FOUR_BIT)]


@dataclass(frozen=True)
class Route:
    name: str
    method: methods.Method | None = None  # None for plain PyTorch
    options: dict = field(default_factory=dict)
    device: str = "cuda"

    @property
    def rounds_x(self):
        return self.method in (methods.W8A8, methods.CUBLASLT_FP8)

    @property
    def formats(self):
        return ("fp8",) if self.rounds_x else FORMATS

    def param(self, *values):
        marks = [pytest.mark.gpu] if self.device == "cuda" else []
        return pytest.param(self, *values, id="-".join(map(str, (self.name, *values))), marks=marks)

    def bind(self, weight):
        """Skips the test if the loaded core, or this GPU, lacks the route."""
        if self.method and (reason := self.method.unavailable(gpu())):
            pytest.skip(f"{self.name}: {reason}")
        return Bound(self, formats.pack(weight.to(self.device)))


ROUTES = [
    Route("cpu", device="cpu"),
    Route("eager"),
    Route("decode", methods.DECODE),
    Route("tiled", methods.TILED),
    Route("tiled-invariant", methods.TILED, {"invariant": True}),
    Route("wgmma", methods.WGMMA),
    Route("wgmma-invariant", methods.WGMMA, {"invariant": True}),
    Route("w8a8", methods.W8A8),
    Route("w8a8-row-scale", methods.W8A8, {"row_scale": True}),
    Route("dequantize+cublas", methods.DEQUANTIZE),
    Route("cublaslt-fp8", methods.CUBLASLT_FP8),
]
NATIVE_ROUTES = [route for route in ROUTES if route.method]


def gpu():
    return describe(torch.device("cuda", torch.cuda.current_device()))


def launches(call):
    """The names of the GPU kernels that a call runs."""
    for _ in range(3):  # the profiler now and then loses a short trace
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            call()
            torch.cuda.synchronize()
        if names := [event.name for event in profile.events() if event.device_type.name == "CUDA"]:
            break
    return names


class Bound:
    """A route with its weight. Call it as a layer."""

    def __init__(self, route, packed):
        self.route, self.packed = route, packed
        if route.method:
            self.native = NativeWeight(packed)
            self.kernel = partial(function(route.method.call), self.native, **route.options)
        else:
            self.kernel = EagerWeight(packed).multiply

    def __call__(self, x, bias=None):
        return self.kernel(x, bias)

    def objection(self, dtype):
        """Why the rules would keep this weight and such activations from the route."""
        problem = problem_for(self.packed.layout, 1, dtype_name(dtype))
        return self.route.method and self.route.method.objection(problem, gpu(), Policy())

    def check(self, y, x, values, bias=None):
        """Holds y to the float64 product of x and `values`, the dequantised weight."""
        if not self.route.rounds_x:
            return assert_matches(y, x, values, bias)
        assert (y.shape, y.dtype, y.device) == ((*x.shape[:-1], len(values)), x.dtype, x.device)
        values, bias = values.to(x.device, torch.float64), 0 if bias is None else bias.double()
        y = y.reshape(-1, len(values))
        assert_matches_rounded(y, self.rounded(x), values, bias)
        if len(y) >= 16 and 0 not in x.stride() and min(values.shape) >= 128:  # enough to average out
            exact = x.reshape(len(y), -1).double() @ values.T + bias
            assert (y - exact).norm() <= 4e-2 * exact.norm(), "too far from the exact product"

    def rounded(self, x):
        row_scale = self.route.options.get("row_scale", False)
        if self.route.method is methods.CUBLASLT_FP8:
            row_scale = self.packed.row_scales is not None
        return rounded_by_kernel(self.native, x, row_scale)


def assert_matches_rounded(y, rounded, values, bias):
    """Holds y to the product with x rounded as the kernel rounds it. The last three are float64."""
    alike = rounded @ values.T + bias
    error, terms = (y - alike).abs(), (rounded.square() @ values.square().T + bias**2).sqrt()
    # The second part is for Hopper's FP8 sums, which keep about 14 bits.
    bound = torch.finfo(y.dtype).eps * alike.abs() + 8e-3 * terms + torch.finfo(y.dtype).tiny
    assert (error <= bound).all(), f"worst element is {(error / bound).max():.3g} times its bound"
    if y.numel() >= 64:
        assert error.norm() <= 5e-3 * alike.norm(), "too far from a product with x rounded alike"


def rounded_by_kernel(native, x, row_scale):
    """x in E4M3, as float64. A tie may go either way, so the kernel's own codes are checked and taken."""
    codes, scales = native.quantize_rows(x, row_scale)
    groups = pad_to(x.reshape(len(codes), -1).double(), 1, TILE).unflatten(1, (-1, TILE))
    in_order = codes.view(E4M3).double().view(len(codes), -1, 4, 2, 2).transpose(2, 3)
    rounded = in_order.reshape(groups.shape) * scales.T[: len(codes), :, None]
    peaks = groups.abs().amax((1, 2) if row_scale else 2, keepdim=True)
    # Half of E4M3's spacing, with a group's peak at 448.
    bound = 1.001 * torch.maximum(groups.abs() / 16, peaks / 448 / 1024)
    assert ((rounded - groups).abs() <= bound).all(), "x is not rounded to the nearest E4M3"
    return rounded.flatten(1)[:, : x.shape[-1]]


# The strides and the offset of an m x k matrix, given m, k, and k rounded up to 16 bytes.
LAYOUTS = {
    "packed": lambda m, k, aligned: ((k, 1), 0),
    "aligned rows": lambda m, k, aligned: ((aligned + 24, 1), 8),
    "odd offset": lambda m, k, aligned: ((aligned + 64, 1), 1),
    "odd rows": lambda m, k, aligned: ((aligned + 3, 1), 0),
    "every other column": lambda m, k, aligned: ((2 * aligned, 2), 0),
    "transposed": lambda m, k, aligned: ((1, m + 1), 0),
}


def among_nans(x, layout):
    """A matrix as a view of a larger buffer, whose other values would spoil any sum."""
    m, k = x.shape
    buffer = x.new_full((2 * (m + 1) * (k + 64),), float("nan"))
    return buffer.as_strided((m, k), *LAYOUTS[layout](m, k, k + -k % 8)).copy_(x)
