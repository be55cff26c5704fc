"""The kernels for experts and routers, called directly and held to float64."""

import math

import torch
from reference import KINDS

from gemcut import formats
from gemcut.backend.torch.dispatch import describe
from gemcut.backend.torch.ops import fused, w4a8
from gemcut.backend.torch.ops.elementwise import Norm
from gemcut.backend.torch.ops.experts import Activation, Biases, Ending, Router, Stack, Weights, native
from gemcut.backend.torch.ops.experts.router import choose_reference, score_reference
from gemcut.backend.torch.ops.experts.stacking import pack_stacks
from gemcut.routing import methods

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


def runs(kernel):
    method = next(method for method in methods.EXPERT_METHODS if method.call == kernel)
    return method.unavailable(describe(torch.device("cuda", 0))) is None


def to_fp8(values):
    """As the quantising kernel rounds them, with a scale for every 128 of a row."""
    pieces = []
    for piece in values.float().split(128, 1):
        peaks = piece.abs().amax(1, keepdim=True).clamp(min=2.0**-110)
        codes = (piece * (torch.full_like(peaks, 448) / peaks)).clamp(-448, 448).to(torch.float8_e4m3fn)
        pieces.append(codes.double() * peaks / 448)
    return torch.cat(pieces, 1)


# How a kernel rounds x and the inner values, if it does.
ROUNDINGS = {"grouped_w8a8": to_fp8, "grouped_w4a8": lambda values: w4a8.rounded_inputs(values).double()}


def kinds_for(kernel):
    taken = next(method.formats for method in methods.EXPERT_METHODS if method.call == kernel)
    return [kind for kind in STACKABLE if kind.startswith(taken)]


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
        self.roles = list(zip(*experts, strict=True))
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

    def check_kernel(self, kernel, *inputs):
        # Beyond y: the tables of NF4, the inner values, each expert's part; and scales rounded into weights.
        roundings = 3 if kernel == "grouped_wgmma" else 2
        self.check(self.run(kernel, *inputs), *inputs, roundings, kernel=kernel)

    def check(self, y, x, ids, routing, roundings=2, kernel=None):
        exact, terms = self.exact(x, ids, routing, kernel)
        assert (y.shape, y.dtype) == (x.shape, x.dtype)
        error, unit = (y.cpu().double() - exact).abs(), torch.finfo(y.dtype).eps / 2
        # An inner value that lies between two FP8 codes may round to either.
        noise, worst = (1e-2, 20) if kernel in ROUNDINGS else (roundings * unit, 5)
        bound = unit * exact.abs() + worst * noise * terms.sqrt() + torch.finfo(y.dtype).tiny
        assert (error <= bound).all(), f"worst element is {(error / bound).max():.3g} times its bound"
        assert error.norm() <= noise * terms.sum().sqrt() + unit * exact.norm()

    def exact(self, x, ids, routing, kernel=None):
        """The result, and its terms' sum of squares, with the operands that this kernel rounds to FP8."""
        rounded, stacks = ROUNDINGS.get(kernel), self.values
        if kernel == "grouped_w4a8":
            stacks = [
                torch.stack([w4a8.rounded_weight(formats.pack(w)).double() for w in role])
                for role in self.roles
            ]
        x, ids, routing = (tensor.cpu() for tensor in (x, ids, routing))
        dtype, x = x.dtype, rounded(x) if rounded else x
        exact, terms = (torch.zeros_like(x, dtype=torch.float64) for _ in range(2))
        pairs = zip(self.values, self.biases[-len(self.values) :], strict=True)
        biases = [0 * values[..., 0] if bias is None else bias.cpu().double() for values, bias in pairs]
        for expert in range(self.count):
            rows, choices = (ids == expert).nonzero(as_tuple=True)
            *inner, (down, down_bias) = ((v[expert], b[expert]) for v, b in zip(stacks, biases, strict=True))
            *gate, up = (x[rows].double() @ weight.T + bias for weight, bias in inner)
            between = self.weights.activation(gate[0] if gate else None, up)
            between = rounded(between.to(dtype)) if rounded else between
            shares = routing[rows, choices, None].double()
            exact.index_add_(0, rows, shares * (between @ down.T + down_bias))
            # A token that chooses an expert twice gets the same errors twice, and they do not average out.
            total, squares = (torch.zeros_like(exact[:, :1]).index_add_(0, rows, shares**n) for n in (1, 2))
            shares = shares * (total.abs() / squares.sqrt()).nan_to_num().clamp(min=1)[rows]
            # An inner value near zero still carries the errors of its gate and up, which are near 1.
            terms.index_add_(
                0, rows, shares.square() * ((between.square() + 0.1) @ down.square().T + down_bias**2)
            )
        return exact, terms


def check_router(device, dtype, tokens, hidden, count, selection, bias=None, corrected=False):
    """Where two choices tie to within rounding, either may be taken."""
    x, weight = (torch.randn(rows, hidden).div(hidden**0.25).to(dtype) for rows in (tokens, count))
    small = [torch.randn(count).div(4) if corrected else None for _ in ("correction", "scales")]
    tensors = (
        weight,
        bias and torch.randn(count).div(4).to(bias),
        *small,
        torch.randn_like(x[:1]) / hidden**0.25,
    )
    router = Router(selection, *(None if tensor is None else tensor.to(device) for tensor in tensors))
    scored, expected_scored = (
        native.score(router, x.to(device)),
        score_reference(Router(selection, *tensors), x),
    )
    torch.testing.assert_close(scored.logits.cpu(), expected_scored.logits, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(
        scored.shared_routing.cpu(), expected_scored.shared_routing, rtol=1e-4, atol=1e-5
    )
    ids, routing = (tensor.cpu() for tensor in native.choose(scored))
    expected_ids, expected = choose_reference(expected_scored)
    agrees = (ids == expected_ids).all(1)
    assert agrees.float().mean() >= 0.99 - 1 / tokens * (tokens > 20), (ids, expected_ids)
    torch.testing.assert_close(routing[agrees], expected[agrees], rtol=1e-4, atol=1e-7)
    return router, scored.x


def check_mixture(kernel, kind, dtype, tokens, hidden, width, count, selection, shared):
    """From one half of a norm to the next. `shared` is None, "result", or the kind of a shared expert."""
    block = Block("cuda", kind, count, hidden, width)
    router, _ = check_router(
        "cuda", dtype, 1, hidden, count, selection, corrected=selection.scores == "sigmoid"
    )
    gain = torch.randn(hidden, device="cuda")
    before, after = (
        Norm(gain / 4, torch.tensor([4 / factor], device="cuda"), 0.1) for factor in (block.gain, 1)
    )
    start = torch.randn(tokens, hidden, device="cuda").to(dtype)
    residual = torch.zeros_like(start)
    half = fused.add_reference(start, residual, before)
    scored = native.score(router, half)
    expected = score_reference(router, half)
    for name in ("x", "logits", "shared_routing"):
        ours, theirs = getattr(scored, name), getattr(expected, name)
        torch.testing.assert_close(
            ours, theirs, rtol=torch.finfo(ours.dtype).eps + 1e-4, atol=1e-4 / block.gain
        )

    exact, terms = block.exact(scored.x, *native.choose(scored), kernel=kernel)
    share, added = scored.shared_routing[:, None], None
    if shared == "result":
        added = torch.randn_like(start)
        exact += (added * share).cpu()
    elif shared:
        expert = Block("cuda", shared, 1, hidden, width)
        own, own_terms = expert.exact(scored.x, torch.zeros_like(share, dtype=torch.long), share)
        added, exact, terms = expert.weights, exact + own, terms + own_terms
    ending = Ending(added, scored.shared_routing, residual, after)
    inputs = (scored,) if kernel == "by_logits" else (scored.x, *native.choose(scored))
    found = block.run(kernel, *inputs, ending)

    exact, unit = exact + start.cpu(), torch.finfo(dtype).eps / 2
    noise = 0.2 if kernel in ROUNDINGS else 15 * unit
    assert ((residual.cpu() - exact).abs() <= unit * exact.abs() + noise * terms.sqrt() + 1e-6).all()
    stream = fused.add_reference(residual, torch.zeros_like(residual), after)
    assert torch.equal(found.gained, stream.gained)
    torch.testing.assert_close(found.squares, stream.squares)
