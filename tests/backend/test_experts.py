"""`Experts` alone, against the float64 product of its dequantised weights."""

import copy
import pickle

import pytest
import torch
from torch.nn.functional import gelu

import gemcut
from gemcut import formats
from gemcut.backend.torch.experts import Experts, quantize_expert
from gemcut.backend.torch.ops.experts import op, stacking
from gemcut.errors import ArgumentError

COUNT, HIDDEN = 5, 128
GPT_OSS = {"limit": 0.7, "offset": 1.0, "alpha": 1.702}
VARIANTS = {
    "swiglu": {},
    "geglu": {"activation": "gelu"},
    "geglu-tanh": {"activation": "gelu_tanh", "transposed": True},
    "no-gate": {"activation": "relu2", "gate": None, "biases": True},
    "gpt-oss": {"gate": "interleaved", "transposed": True, "biases": True, **GPT_OSS},
}


def make(format="int4", width=64, device="cpu", biases=False, **options):
    outputs = width * (2 if options.get("gate", "joined") else 1)
    sizes = torch.logspace(-0.5, 0.5, COUNT)[:, None, None] / 12  # so that no two experts' scales are alike
    stacks = [torch.randn(COUNT, outputs, HIDDEN) * sizes, torch.randn(COUNT, HIDDEN, width) * sizes]
    if biases:
        options["gate_up_bias"] = torch.randn(COUNT, outputs, requires_grad=True)
        options["down_bias"] = torch.randn(COUNT, HIDDEN, requires_grad=True)
    given = [(stack.mT.contiguous() if options.get("transposed") else stack).to(device) for stack in stacks]
    return Experts.from_float(*given, format, **options), stacks, options


def routed(tokens=9, device="cpu", dtype=torch.float32):
    """Expert 3 is idle, and -1 and `COUNT` mean none."""
    ids = torch.tensor([0, 1, 2, 4, 0, -1, COUNT])[torch.randint(7, (tokens, 3))]
    x, weights = torch.randn(tokens, HIDDEN), torch.rand(tokens, 3)
    return x.to(device, dtype), ids.to(device), weights.to(device, dtype)


def exact(experts, x, ids, weights, activation="silu", limit=torch.inf, offset=0.0, alpha=1.0, **layout):
    gate_up, down = (stack.double() for stack in experts.dequantize())
    function = {
        "silu": lambda v: v * (alpha * v).sigmoid(),
        "gelu": gelu,
        "gelu_tanh": lambda v: gelu(v, approximate="tanh"),
        "relu2": lambda v: v.relu() ** 2,
    }[activation]
    chosen, gate = ids.clamp(0, COUNT - 1), layout.get("gate", "joined")
    both = torch.einsum("tcnk,tk->tcn", gate_up[chosen], x.double())
    if (bias := layout.get("gate_up_bias")) is not None:
        bias = torch.cat((bias[:, ::2], bias[:, 1::2]), 1) if gate == "interleaved" else bias
        both = both + bias.to(x.device)[chosen]
    gates, ups = both.chunk(2, -1)
    inner = function(gates.clamp(max=limit)) * (ups.clamp(-limit, limit) + offset) if gate else function(both)
    parts = torch.einsum("tcnk,tck->tcn", down[chosen], inner)
    if (bias := layout.get("down_bias")) is not None:
        parts = parts + bias.to(x.device)[chosen]
    return (parts * (weights * (ids == chosen))[..., None]).sum(1)


def assert_near(actual, expected):
    limit = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}[actual.dtype]
    assert (actual - expected).norm() <= limit * expected.norm()


def assert_same(one, other):
    torch.testing.assert_close(one.dequantize(), other.dequantize(), rtol=0, atol=0)
    inputs = routed(device=one.device)
    assert torch.equal(one(*inputs), other(*inputs))


@pytest.mark.parametrize("width", [128, 112, 40])
@pytest.mark.parametrize("format", formats.FORMATS)
def test_each_expert_keeps_its_own_values(format, width, device, monkeypatch):
    monkeypatch.setattr(stacking, "BATCH_ELEMENTS", 2 * width * HIDDEN)
    experts, (gate_up, down), _ = make(format, width, device)
    for expert, (ours, own_down) in enumerate(zip(*experts.dequantize(), strict=True)):
        matrices = [matrix.to(device) for matrix in (*gate_up[expert].chunk(2), down[expert])]
        alone = [weight.dequantize() for weight in quantize_expert(matrices, format, None, True)]
        assert torch.equal(ours, torch.cat(alone[:2])) and torch.equal(own_down, alone[2])
    for tokens in (1, 40):
        inputs = routed(tokens, device, torch.bfloat16)
        assert_near(experts(*inputs), exact(experts, *inputs))


@pytest.mark.parametrize("variant", VARIANTS)
def test_results_and_gradients(variant, device):
    experts, (gate_up, down), options = make("fp8", device=device, **VARIANTS[variant])
    if options.get("gate") == "interleaved":
        gate_up = torch.cat((gate_up[:, ::2], gate_up[:, 1::2]), 1)
    for ours, plain in zip(experts.dequantize(), (gate_up, down), strict=True):
        assert (ours.cpu() - plain).norm() < 0.04 * plain.norm()

    x, ids, weights = routed(device=device, dtype=torch.float32 if device == "cpu" else torch.float16)
    inputs, grad = (x.requires_grad_(), ids, weights.requires_grad_()), torch.randn_like(x)
    y, expected = experts(*inputs), exact(experts, *inputs, **options)
    assert_near(y, expected)
    with torch.no_grad():
        assert torch.equal(experts(*inputs), y)
    given = [options[key] for key in ("gate_up_bias", "down_bias") if key in options]
    grad_x, grad_weights, *grad_biases = torch.autograd.grad(y, (x, weights, *experts.parameters()), grad)
    if given:
        grad_biases = [stacking.join_gate(grad_biases[:-1], options["gate"]), grad_biases[-1]]
    theirs = torch.autograd.grad(expected, (x, weights, *given), grad.double())
    for ours, wanted in zip((grad_x, grad_weights, *grad_biases), theirs, strict=True):
        # In 16 bits, a value beside the clamp may round across it.
        limit = 1e-5 if device == "cpu" else 5e-2
        assert (ours.cpu() - wanted.cpu()).norm() < limit * wanted.norm().cpu()


def test_a_second_derivative_is_refused():
    x, ids, weights = routed()
    (grad,) = torch.autograd.grad(make()[0](x.requires_grad_(), ids, weights).sum(), x, create_graph=True)
    with pytest.raises(ArgumentError, match="first derivatives only"):
        grad.sum().backward()


def test_views_empty_batches_and_autocast(device):
    experts, (x, ids, weights) = make(device=device)[0], routed(8, device, torch.bfloat16)
    y = experts(x, ids, weights)
    strided = [torch.stack((one, one), -1)[..., 1].unflatten(0, (2, 4)) for one in (x, ids.int(), weights)]
    assert torch.equal(experts(*strided), y.unflatten(0, (2, 4)))
    assert experts(x[:0], ids[:0], weights[:0]).shape == (0, HIDDEN)
    assert not experts(x, torch.full_like(ids, COUNT), weights).any()
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(experts(x.float(), ids, weights), y)


def test_it_compiles_whole():
    experts, (x, ids, weights) = make(**VARIANTS["gpt-oss"])[0], routed()
    inputs = x.requires_grad_(), ids, weights.requires_grad_()
    results = []
    for function in (experts, torch.compile(experts, fullgraph=True, backend="aot_eager")):
        y = function(*inputs)
        results.append((y, *torch.autograd.grad(y.square().sum(), (x, weights, experts.up_bias))))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    buffers = [buffer if buffer is None else buffer.clone() for buffer in op.buffers_of(experts.weights)]
    assert torch.equal(torch.ops.gemcut.experts(*inputs, *experts.biases, *buffers, experts.description), y)


@pytest.mark.parametrize("format", formats.FORMATS)
def test_copies_pickles_and_state_dicts(format, device):
    experts = make(format, device=device, **VARIANTS["gpt-oss"])[0]
    assert_same(pickle.loads(pickle.dumps(experts)), experts)
    assert_same(twin := copy.deepcopy(experts), experts)
    assert_same(copy.deepcopy(experts).cpu().to(device), experts)

    other, address = make(format, device=device, **VARIANTS["gpt-oss"])[0], twin.up_codes.data_ptr()
    twin.load_state_dict(other.state_dict())
    assert_same(twin, other)
    assert twin.up_codes.data_ptr() == address != experts.up_codes.data_ptr()
    int4 = make("int4", device=device, group_size=32, **VARIANTS["gpt-oss"])[0]
    int4.load_state_dict(other.state_dict())
    assert_same(int4, other)


def test_a_cast_changes_only_the_biases():
    experts = make(biases=True)[0]
    cast = copy.deepcopy(experts).type(torch.float16)
    assert cast.dtype == cast.down_bias.dtype == torch.float16
    torch.testing.assert_close(cast.dequantize(), experts.dequantize(), rtol=0, atol=0)
    x, ids, weights = (tensor.to("meta") for tensor in routed())
    assert cast.to("meta")(x, ids, weights).shape == x.shape


def test_a_state_dict_that_is_partial_or_wrong():
    experts, state = make()[0], make()[0].state_dict()
    before, own = experts.dequantize()[1], {key: value for key, value in state.items() if key[0] == "2"}
    report = experts.load_state_dict(own | {"9.up_proj.weight_codes": torch.ones(1)}, strict=False)
    assert len(report.missing_keys) == 12 and report.unexpected_keys == ["9.up_proj.weight_codes"]
    assert (experts.dequantize()[1] != before).flatten(1).any(1).tolist() == [
        False,
        False,
        True,
        False,
        False,
    ]
    with pytest.raises(RuntimeError, match=r"0.gate_proj is \(32, 128\), not \(64, 128\)"):
        experts.load_state_dict(make(width=32)[0].state_dict())
    mixed = {key: value for key, value in make("fp8")[0].state_dict().items() if key[0] != "2"} | own
    with pytest.raises(RuntimeError, match=r"layouts differ \(fp8.*int4"):
        experts.load_state_dict(mixed)


def test_each_expert_can_be_read_as_layers():
    experts = make()[0]
    layer = experts.get_submodule("4.down_proj")
    assert isinstance(layer, gemcut.Linear) and torch.equal(layer.dequantize(), experts.dequantize()[1][-1])
    assert [list(expert) for expert in experts] == [["gate_proj", "up_proj", "down_proj"]] * COUNT
    with pytest.raises(ArgumentError, match="view of one expert"):
        layer.register_forward_hook(print)


def test_one_experts_range_counts_for_the_stack():
    gate_up, down = torch.randn(3, 64, 64), torch.randn(3, 64, 32)
    gate_up[2, :32] *= 1e6
    weights = Experts.from_float(gate_up, down, "int4").weights
    assert weights.gate.packed.layout == weights.up.packed.layout
    assert not weights.up.packed.layout.fits_float16 and weights.down.packed.layout.fits_float16


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"gate": None}, r"must be \[2, 16, 64\]"),
        ({"gate": "first"}, "`gate` must be"),
        ({"transposed": True}, "check `gate` and `transposed`"),
        ({"down": torch.ones(64, 16)}, "a matrix for each expert"),
        ({"down": torch.full((2, 64, 16), torch.nan)}, "NaN"),
        ({"down_bias": torch.ones(64)}, "down_bias"),
        ({"activation": "relu"}, "one of silu"),
        ({"activation": "gelu", "alpha": 2}, "alpha"),
        ({"limit": 0}, "positive"),
        ({"format": "int3"}, "unknown format"),
    ],
)
def test_bad_arguments(options, said):
    good = {"gate_up": torch.ones(2, 32, 64), "down": torch.ones(2, 64, 16), "format": "int4"}
    with pytest.raises(ArgumentError, match=said):
        Experts.from_float(**good | options)


def test_bad_inputs():
    experts, (x, ids, weights) = make(name="mlp.experts")[0], routed()
    for inputs, said in [
        ((x[:, 1:], ids, weights), r"mlp.experts take x of shape \(..., 128\)"),
        ((x, ids[1:], weights[1:]), "a row for each token"),
        ((x, ids, weights[:, 1:]), "a row for each token"),
        ((x, weights, ids), "ids in torch.int32"),
        ((x.to("meta"), ids, weights), "move one"),
    ]:
        with pytest.raises(ArgumentError, match=said):
            experts(*inputs)
