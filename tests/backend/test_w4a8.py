"""`activations="fp8"`: who takes the W4A8 kernels, what a user is told, and their reference."""

import copy
import pickle
import warnings
from dataclasses import replace

import pytest
import torch
from reference import BF16, E4M3, KINDS, int4
from routes import FOUR_BIT_KINDS, gpu, launches, rounded_by_kernel
from transformers import AutoModelForCausalLM, LlamaConfig

import gemcut
from gemcut import formats
from gemcut.backend.torch.ops import w4a8
from gemcut.errors import ArgumentError, SlowPathWarning
from gemcut.routing import GemmDispatch, methods
from gemcut.routing.crossovers import W4A8_ROWS, W8A16_INPUTS
from gemcut.routing.devices import named_gpu
from gemcut.routing.experts import W4A8_INPUTS, W4A8_TOKENS, Mixture, route_experts
from gemcut.routing.methods import Problem
from gemcut.routing.policy import Policy
from gemcut.routing.rules import is_levered, route, row_class

ASKED = Policy(activations="fp8")


@pytest.fixture(autouse=True)
def unwarned(monkeypatch):
    monkeypatch.setattr("gemcut.backend.routes._warned", set())


@pytest.fixture
def any_experts(monkeypatch):
    """Lets tiny experts take it."""
    monkeypatch.setattr("gemcut.routing.experts.W4A8_INPUTS", 0)
    monkeypatch.setattr("gemcut.routing.experts.W4A8_TOKENS", 128)
    route_experts.cache_clear()
    yield
    route_experts.cache_clear()


@pytest.fixture
def hopper():
    if reason := methods.W4A8.unavailable(gpu()):
        pytest.skip(reason)


def llama():
    sizes = {"hidden_size": 576, "intermediate_size": 640, "num_hidden_layers": 1, "num_attention_heads": 9}
    return AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=64, **sizes), dtype=BF16).eval()


def kernels(model, rows, gpu="h100"):
    return {layer.kernel for layer in gemcut.explain(model, rows, gpu).layers} - {"torch"}


@pytest.mark.parametrize(
    ("format", "rows", "k", "policy", "kernel"),
    [
        *((format, W4A8_ROWS, 4096, ASKED, "w4a8") for format in methods.FOUR_BIT),
        ("int4", 1, 4096, ASKED, "decode"),
        ("int4", W4A8_ROWS - 1, 4096, ASKED, "wgmma"),
        ("int4", 4096, W8A16_INPUTS, ASKED, "wgmma"),
        ("int4", 4096, 4096, Policy(), "wgmma"),
        ("int8", 4096, 4096, ASKED, "wgmma"),
        ("fp8", 4096, 4096, ASKED, "w8a8"),
        ("int4", 4096, 4096, replace(ASKED, dispatch=GemmDispatch(batch_invariant=True)), "wgmma"),
    ],
)
def test_only_many_rows_of_4_bit_layers_that_ask_take_it(format, rows, k, policy, kernel):
    for count in (rows, row_class(rows)):
        chosen = route(Problem(format, 4096, k, count, "bfloat16"), named_gpu("h100"), policy)
        assert (chosen.kernel, chosen.unhonoured) == (kernel, ())


def test_it_leaves_the_engine_and_the_experts_their_own_kernels():
    assert not is_levered("int4", ASKED)


def test_experts_take_it_when_they_are_large_and_each_has_many_tokens():
    def chosen(inputs, tokens, policy=ASKED):
        mixture = Mixture((Problem("mxfp4", 1024, inputs, 1, "bfloat16"),) * 3, 8)
        found = route_experts(mixture, tokens, 2, named_gpu("h100"), policy)
        assert not found.unhonoured
        assert policy != ASKED or "grouped-w4a8" in (found.kernel, *dict(found.passed_over)) or tokens == 1
        return found.kernel

    assert chosen(W4A8_INPUTS, 4 * W4A8_TOKENS) == "grouped-w4a8" and chosen(W4A8_INPUTS, 1) == "by-token"
    assert chosen(W4A8_INPUTS, 4 * W4A8_TOKENS - 1) == chosen(W4A8_INPUTS - 64, 8192) == "grouped-wgmma"
    assert chosen(W4A8_INPUTS, 8192, Policy()) == "grouped-wgmma"


@pytest.mark.parametrize(
    ("gpu", "problem", "cause"),
    [
        ("a100", Problem("int4", 1024, 4096, 256, "bfloat16"), "wgmma.fp8"),
        ("h100", Problem("mxfp4", 1024, 4096, 256, "bfloat16", False, True, True, True), "float16"),
    ],
)
def test_where_it_cannot_run_the_route_says_why(gpu, problem, cause):
    dense = route(problem, named_gpu(gpu), ASKED)
    experts = route_experts(Mixture((problem,) * 3, 8), 4096, 2, named_gpu(gpu), ASKED)
    for chosen in (dense, experts):
        (message,) = chosen.unhonoured
        assert "w4a8" not in chosen.kernel and "activations" in message and cause in message


def test_the_cpu_warns_and_keeps_its_activations():
    weight, x = torch.randn(32, 640), torch.randn(W4A8_ROWS, 640)
    layer = gemcut.Linear.from_float(weight, "int4", activations="fp8")
    with pytest.warns(SlowPathWarning, match="activations"):
        assert torch.equal(layer(x), gemcut.Linear.from_float(weight, "int4")(x))


def test_every_way_in_takes_it_and_copies_keep_it(tmp_path, any_experts):
    llama().save_pretrained(tmp_path / "plain")
    quantized = gemcut.quantize(llama(), "nvfp4", activations="fp8")
    quantized.save_pretrained(tmp_path / "packed")
    models = [
        quantized,
        copy.deepcopy(quantized),
        pickle.loads(pickle.dumps(quantized.model.layers[0])),
        gemcut.load(tmp_path / "plain", "int4", activations="fp8"),
        gemcut.load(tmp_path / "packed", activations="fp8"),
    ]
    for model in models:
        assert (kernels(model, 1), kernels(model, 512)) == ({"decode"}, {"w4a8"})
    assert kernels(gemcut.load(tmp_path / "packed"), 512) == {"wgmma"}
    stacks = torch.randn(2, 64, 64), torch.randn(2, 64, 32)
    experts = gemcut.Experts.from_float(*(one.to(BF16) for one in stacks), "int4", activations="fp8")
    assert kernels(pickle.loads(pickle.dumps(experts)), 512) == {"grouped-w4a8"}


def test_it_is_refused_where_it_could_mean_nothing(tmp_path):
    (model := llama()).save_pretrained(tmp_path)
    weight = torch.randn(32, 64)
    for call in (
        lambda: gemcut.load(tmp_path, activations="fp8"),
        lambda: gemcut.load(tmp_path, "int8", activations="fp8"),
        lambda: gemcut.quantize(model, "int8", activations="fp8"),
        lambda: gemcut.Linear.from_float(weight, "dense", activations="fp8"),
        lambda: gemcut.Linear.from_float(weight, "int8", activations="fp8"),
        lambda: gemcut.Linear.from_float(weight, "int4", activations="int8"),
        lambda: gemcut.Linear.from_float(weight, "int4", activations=torch.float8_e4m3fn),
        lambda: gemcut.Experts.from_float(
            torch.randn(2, 64, 64), torch.randn(2, 64, 32), "int8", activations="fp8"
        ),
    ):
        with pytest.raises(ArgumentError, match="activations"):
            call()
    assert not any(isinstance(layer, gemcut.Linear) for layer in model.modules())


@pytest.mark.parametrize("kind", FOUR_BIT_KINDS)
def test_the_reference_rounds_a_weight_only_where_e4m3_cannot_hold_it(kind):
    weight = KINDS[kind](40, 1000)
    packed, exact = formats.pack(weight), weight.dequantize()
    rounded = w4a8.rounded_weight(packed)
    assert torch.equal(rounded, exact) == (packed.layout.group == 128 or kind == "mxfp4")
    assert ((rounded - exact).abs() <= (1 / 16 + 1 / 512) * exact.abs()).all()


def test_the_reference_rounds_as_e4m3_does():
    weight = int4(40, 256, group=32)
    expected = (weight.dequantize() * 2**11).half().to(E4M3).float() / 2**11
    assert torch.equal(w4a8.rounded_weight(formats.pack(weight)), expected)
    x = torch.tensor([[448.0, 17.0, 19.0, -0.3], [0, 0, 0, 0], [-7, 1.1, 0, 0]])
    assert w4a8.rounded_inputs(x).tolist() == [[448, 16, 20, -0.3125], [0, 0, 0, 0], [-7, 1.125, 0, 0]]


@pytest.mark.gpu
@pytest.mark.parametrize("format", methods.FOUR_BIT)
@torch.no_grad()
def test_a_layer_runs_it_by_its_route_and_by_its_shortcut(hopper, format):
    weight, x = (torch.randn(rows, 640, device="cuda").to(BF16) for rows in (200, 300))
    layer = gemcut.Linear.from_float(weight, format, activations="fp8")
    first, expected = layer(x), w4a8.rounded_inputs(x) @ w4a8.rounded_weight(layer.packed).T
    assert (first - expected).norm() < 5e-3 * expected.norm() and torch.equal(layer(x), first)
    assert any("w4a8_kernel" in name for name in launches(lambda: layer(x)))


@pytest.mark.gpu
@torch.no_grad()
def test_experts_run_it(hopper, any_experts):
    stacks = [torch.randn(4, *shape, device="cuda").div(16).to(BF16) for shape in ((512, 256), (256, 256))]
    plain, asked = (gemcut.Experts.from_float(*stacks, "mxfp4", activations=one) for one in (None, "fp8"))
    routing, ids = torch.rand(600, 4, device="cuda").topk(2)
    inputs = torch.randn(600, 256, device="cuda").to(BF16), ids, routing
    assert (asked(*inputs) - plain(*inputs)).norm() < 0.07 * plain(*inputs).norm()
    assert any("grouped_w4a8_kernel" in name for name in launches(lambda: asked(*inputs)))


@pytest.mark.gpu
def test_generate_takes_it_for_a_long_prompt(hopper):
    model = gemcut.quantize(llama().cuda(), "int4", activations="fp8")
    ids, asked = (
        torch.randint(64, (1, W4A8_ROWS + 9), device="cuda"),
        {"output_logits": True, "return_dict_in_generate": True},
    )
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("error", SlowPathWarning)
        found, expected = model.generate(ids, max_new_tokens=2, **asked).logits[0], model(ids).logits[:, -1]
    assert (found - expected).norm() < 0.1 * expected.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("k", [40, 1096, 16384, 16520, 40000])
def test_a_row_of_any_length_gets_one_scale(k):
    native, x = gemcut.Linear(int4(16, k).to("cuda")).matmul.native, torch.randn(7, k, device="cuda").to(BF16)
    x[0, -1], x[1, 0] = 50, -50
    rounded_by_kernel(native, x, row_scale=True)
    scales = native.quantize_rows(x, row_scale=True)[1][:, :7]
    torch.testing.assert_close(scales, (x.float().abs().amax(1) / 448).expand_as(scales))
