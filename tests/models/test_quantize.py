import copy
import warnings
import weakref

import pytest
import tiny
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import gemcut
from gemcut.errors import ArgumentError, SlowPathError
from gemcut.models.quantizing.swap import Recipe


def reasons(module):
    return {layer.name: layer.reason for layer in gemcut.explain(module).layers if layer.kernel == "torch"}


@pytest.mark.parametrize("format", ["int4", "fp8", "nvfp4"])
def test_any_module_in_place(format, device):
    module = nn.Sequential(nn.Linear(70, 33), nn.ReLU(), nn.Sequential(Conv1D(20, 33))).to(
        device, torch.float16
    )
    module[2][0].bias.data.normal_()
    first, second = copy.deepcopy((module[0], module[2][0]))
    assert gemcut.quantize(module, format) is module

    x = torch.randn(5, 70, device=device, dtype=torch.float16)
    for plain, weight, layer in ((first, first.weight, module[0]), (second, second.weight.T, module[2][0])):
        expected = gemcut.Linear.from_float(weight, format, plain.bias, symmetric=format != "int4")
        assert torch.equal(layer.dequantize(), expected.dequantize())
        assert torch.equal(layer.bias, plain.bias)
    with torch.no_grad():
        assert tiny.distance(module(x).float(), second(first(x).relu()).float()) < 0.15


def test_a_lone_layer_becomes_a_quantised_one():
    layer, x = nn.Linear(64, 16), torch.randn(2, 64)
    expected = gemcut.Linear.from_float(layer.weight, "fp8", layer.bias)
    assert gemcut.quantize(layer, "fp8") is layer
    assert type(layer) is gemcut.Linear
    assert torch.equal(layer(x), expected(x))


def test_shared_layers_stay_shared():
    shared, twin, cousin = nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 32)
    twin.weight, twin.bias, cousin.weight = shared.weight, shared.bias, shared.weight
    module = gemcut.quantize(nn.Sequential(shared, nn.Sequential(shared), twin, cousin), "int4")
    assert module[0] is module[1][0] is module[2]
    assert module[0].bias is shared.bias and module[3].bias is cousin.bias
    assert torch.equal(module[3].dequantize(), module[0].dequantize())


def test_a_shared_layer_is_skipped_under_all_its_names():
    shared = nn.Linear(32, 32)
    module = gemcut.quantize(nn.Sequential(shared, shared, nn.Linear(32, 32)), "int4", skip="1")
    assert list(tiny.packed(module)) == ["2"] and module[0] is module[1] is shared


def test_head_and_routers_are_left_alone():
    model = gemcut.quantize(tiny.model("qwen2_moe", num_hidden_layers=1), "int4", strict=True)
    left = reasons(model)
    assert "head=True" in left.pop("lm_head")
    assert "routes tokens" in left.pop("model.layers.0.mlp.shared_expert_gate")
    assert not left
    assert "model.layers.0.mlp.experts.2.down_proj" in tiny.packed(model)

    with pytest.warns(UserWarning, match="quantised already"):
        assert type(gemcut.quantize(model, "fp8", head=True).lm_head) is gemcut.Linear
    assert model.model.layers[0].self_attn.q_proj.format == "int4"


def test_experts_pass_gradients_on():
    model = tiny.model("mixtral", num_hidden_layers=1)
    stacked = model.model.layers[0].mlp
    packed = gemcut.quantize(copy.deepcopy(stacked), "fp8")
    for number, expert in enumerate(packed.experts):
        gate, up, down = (layer.dequantize() for layer in expert.values())
        stacked.experts.gate_up_proj.data[number] = torch.cat((gate, up))
        stacked.experts.down_proj.data[number] = down
    x = torch.randn(1, 7, 64, requires_grad=True)
    ours, theirs = (torch.autograd.grad(block(x).square().sum(), x)[0] for block in (packed, stacked))
    assert tiny.distance(ours, theirs) < 1e-5


class Linear(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def hooked():
    layer = nn.Linear(32, 32)
    layer.register_forward_hook(lambda layer, inputs, output: 2 * output)
    return layer


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Linear(32, 32), "a forward of its own"),
        (hooked, "hooks"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(32, 32)), "parametrised"),
        (lambda: nn.MultiheadAttention(32, 2), "without calling the layer"),
        (lambda: nn.TransformerEncoderLayer(32, 2, 32, batch_first=True), "without calling the layer"),
        (lambda: nn.LazyLinear(32), "hooks"),
    ],
)
def test_a_layer_that_does_more_than_multiply_is_left_and_named(make, cause):
    module = nn.Sequential(nn.Linear(32, 32), make())
    with pytest.warns(gemcut.SlowPathWarning, match=cause):
        gemcut.quantize(module, "int4")
    assert list(tiny.packed(module)) == ["0"]


def test_nothing_changes_if_anything_fails():
    module = nn.Sequential(nn.Linear(32, 32), Linear(32, 32), nn.Linear(32, 32))
    before = list(module)
    with pytest.raises(SlowPathError, match="forward of its own"):
        gemcut.quantize(module, "int4", strict=True)
    assert list(module) == before

    with warnings.catch_warnings(action="error"), pytest.raises(gemcut.SlowPathWarning):
        gemcut.quantize(module, "int4")
    assert list(module) == before

    module[2].weight.data[0, 0] = float("inf")
    with pytest.raises(ArgumentError, match=r"cannot quantise 2: .*infinity"):
        gemcut.quantize(module, "int4")
    assert list(module) == before


@pytest.mark.parametrize(
    ("make", "options", "cause"),
    [
        (lambda: "some/model", {}, "gemcut.load"),
        (nn.ReLU, {}, "holds no nn.Linear"),
        (lambda: gemcut.quantize(nn.Linear(8, 8), "fp8"), {}, "quantised already"),
        (lambda: nn.Linear(8, 8, device="meta"), {}, "meta device"),
        (lambda: nn.Linear(8, 8).double(), {}, "float64"),
        (tiny.model, {"skip": ["dwon_proj"]}, "'dwon_proj', which names no linear layer"),
        (tiny.model, {"skip": [3]}, "takes names"),
        (tiny.model, {"skip": "*"}, "nothing to quantise"),
        (tiny.model, {"group_size": 48}, "no group_size of 48"),
        (tiny.model, {"symmetric": "no"}, "True, False or None"),
    ],
)
def test_wrong_argument(make, options, cause):
    with pytest.raises(ArgumentError, match=cause):
        gemcut.quantize(make(), "int4", **options)


def test_a_layer_that_is_asked_for_loses_its_reason_for_being_left(tmp_path):
    model = gemcut.load(tiny.saved(tmp_path), device="cpu")
    assert all(layer.slow for layer in gemcut.explain(model).layers)
    gemcut.quantize(model, "dense", strict=True)
    assert not any(layer.slow for layer in gemcut.explain(model).layers)


def test_a_model_that_is_quantised_already_says_so():
    model = gemcut.quantize(tiny.model(), "int4", skip="mlp")
    with pytest.warns(UserWarning, match=r"int4.* 6 .*fp8"):
        gemcut.quantize(model, "fp8")
    assert model.model.layers[0].self_attn.q_proj.format == "int4"
    with pytest.raises(ArgumentError, match=r"quantised already \(fp8, int4\)"):
        gemcut.quantize(model, "nvfp4")

    expanded = tiny.model()  # as transformers leaves a checkpoint that it has decompressed
    expanded.config.quantization_config = {"quant_method": "compressed-tensors"}
    with pytest.warns(UserWarning, match=r"quantised already \(compressed-tensors\)"):
        gemcut.quantize(expanded, "int4")


def test_a_refusal_leaves_no_reasons_behind():
    module = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    module[1].register_forward_hook(lambda *seen: None)
    before = reasons(module)
    with pytest.raises(SlowPathError):
        gemcut.quantize(module, "int4", strict=True)
    assert reasons(module) == before


@pytest.mark.parametrize("fault", [torch.OutOfMemoryError, KeyboardInterrupt])
def test_a_failure_does_not_keep_the_layers_that_were_made(monkeypatch, fault):
    module, apply, made = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32)), Recipe.apply, []

    def failing(*arguments):
        if made:
            raise fault
        made.append(weakref.ref(layer := apply(*arguments)))
        return layer

    monkeypatch.setattr(Recipe, "apply", failing)
    with pytest.raises(fault) as kept:  # as a notebook keeps it
        gemcut.quantize(module, "int4")
    assert kept.value and made[0]() is None and not tiny.packed(module)
