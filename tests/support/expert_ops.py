"""The kernels for experts and routers, called directly and held to float64."""

import math

import torch
from reference import KINDS

from gemcut.backend.torch.ops.experts import Activation, Biases, Router, Stack, Weights, native
from gemcut.backend.torch.ops.experts.router import route_reference
from gemcut.backend.torch.ops.experts.stacking import pack_stacks

# Groups that the kernels lack are made up by reordering the inputs, which no stack does.
STACKABLE = [kind for kind in KINDS if "act-order" not in kind and kind != "int4-g48"]
ACTIVATIONS = [
    Activation(),
    Activation("gelu"),
    Activation("gelu_tanh"),
    Activation("relu2"),
    Activation("silu", limit=1.0, offset=1.0, alpha=1.702),
]
SPREADS = ("uniform", "skewed", "one expert", "some none", "all none")


class Block:
    """Random experts on a device, with their values in float64."""

    def __init__(self, device, kind, count, hidden, width, activation=ACTIVATIONS[0], gated=True, bias=None):
        shapes = [(width, hidden)] * (1 + gated) + [(hidden, width)]
        experts = [[KINDS[kind](*shape) for shape in shapes] for _ in range(count)]
        packs = pack_stacks(experts.__getitem__, count)
        *gate, up, down = (Stack(packed.map(lambda buffer: buffer.to(device))) for packed in packs)
        self.weights = Weights(gate[0] if gated else None, up, down, activation)
        self.kernels, self.device, self.count, self.hidden = (
            native.NativeExperts(self.weights),
            device,
            count,
            hidden,
        )
        self.values = [
            torch.stack([w.dequantize().double() for w in role]) for role in zip(*experts, strict=True)
        ]
        self.gain = float(self.values[0].square().mean().sqrt()) * math.sqrt(hidden)
        biases = [bias and torch.randn(count, n).to(device, bias) for n, _ in shapes]
        self.biases = Biases(*[None] * (not gated), *biases)

    def inputs(
        self, tokens, top_k, dtype, spread="uniform", id_dtype=torch.int64, routing_dtype=torch.float32
    ):
        """x gives the activation inputs near 1, where it bends."""
        odds = torch.rand(tokens, self.count) * (torch.arange(self.count) + 1.0) ** (
            -2 * (spread == "skewed")
        )
        ids = odds.topk(top_k).indices if top_k <= self.count else torch.randint(self.count, (tokens, top_k))
        routing = torch.randn(tokens, top_k)
        if spread == "one expert":
            ids[:] = self.count - 1
        elif spread.endswith("none"):
            is_none = torch.rand(ids.shape) < (0.3 if spread == "some none" else 2)
            beyond = torch.tensor([-1, self.count, 2**31 - 1, -(2**31) if id_dtype == torch.int32 else 2**32])
            ids = torch.where(is_none, beyond[torch.randint(4, ids.shape)], ids)
            routing[is_none] = torch.nan
        x = torch.randn(tokens, self.hidden) / self.gain
        return x.to(self.device, dtype), ids.to(self.device, id_dtype), routing.to(self.device, routing_dtype)

    def run(self, kernel, *inputs):
        return getattr(self.kernels, kernel)(self.biases, *inputs)

    def check(self, y, x, ids, routing):
        """Four roundings: the tables of NF4, the inner values, each expert's part, and y."""
        y, x, ids, routing = (tensor.cpu() for tensor in (y, x, ids, routing))
        exact, terms = (torch.zeros_like(x, dtype=torch.float64) for _ in range(2))
        pairs = zip(self.values, self.biases[-len(self.values) :], strict=True)
        biases = [0 * values[..., 0] if bias is None else bias.cpu().double() for values, bias in pairs]
        for expert in range(self.count):
            rows, choices = (ids == expert).nonzero(as_tuple=True)
            *inner, (down, down_bias) = (
                (v[expert], b[expert]) for v, b in zip(self.values, biases, strict=True)
            )
            *gate, up = (x[rows].double() @ weight.T + bias for weight, bias in inner)
            between = self.weights.activation(gate[0] if gate else None, up)
            shares = routing[rows, choices, None].double()
            exact.index_add_(0, rows, shares * (between @ down.T + down_bias))
            # An inner value near zero still carries the errors of its gate and up, which are near 1.
            terms.index_add_(
                0, rows, shares.square() * ((between.square() + 0.1) @ down.square().T + down_bias**2)
            )
        assert (y.shape, y.dtype) == (x.shape, x.dtype)
        error, unit = (y.double() - exact).abs(), torch.finfo(y.dtype).eps / 2
        bound = unit * (exact.abs() + 10 * terms.sqrt()) + torch.finfo(y.dtype).tiny
        assert (error <= bound).all(), f"worst element is {(error / bound).max():.3g} times its bound"
        assert error.norm() <= 2 * unit * terms.sum().sqrt() + unit * exact.norm()


def check_router(device, dtype, tokens, hidden, count, selection, bias=None, correction=None):
    """Where two choices tie to within rounding, either may be taken."""
    x, weight = (torch.randn(rows, hidden).div(hidden**0.25).to(device, dtype) for rows in (tokens, count))
    small = [kind and torch.randn(count).div(4).to(device, kind) for kind in (bias, correction)]
    router = Router(selection, weight, *small)
    ids, routing = (tensor.cpu() for tensor in native.route(router, x))
    on_cpu = Router(selection, *(None if tensor is None else tensor.cpu() for tensor in (weight, *small)))
    expected_ids, expected = route_reference(on_cpu, x.cpu())
    agrees = (ids == expected_ids).all(1)
    assert agrees.float().mean() >= 0.99 - 1 / tokens * (tokens > 20), (ids, expected_ids)
    torch.testing.assert_close(routing[agrees], expected[agrees], rtol=1e-4, atol=1e-7)
    torch.testing.assert_close(routing.sum(1), expected.sum(1), rtol=1e-2, atol=0)
    return router, x
