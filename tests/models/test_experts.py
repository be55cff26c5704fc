"""Experts inside transformers' models: every layout, the slow path, and what release 0.2.0 saved."""

import copy
import pickle
import warnings
from pathlib import Path

import pytest
import tiny
import torch
import transformers

import gemcut
from gemcut.backend.torch.experts import Experts
from gemcut.models.experts import PlainStack, SeparateExperts, can_unstack
from gemcut.models.loading.outline import outline

KINDS = ["qwen2_moe", "granitemoe", "gpt_oss", "llama4_text", "nemotron_h", "gemma4_text"]


def blocks(model, kind=Experts):
    return {name: module for name, module in model.named_modules() if isinstance(module, kind)}


def with_values_of(packed, plain):
    """transformers' own model, holding the packed one's values."""
    plain, dense = copy.deepcopy(plain), tiny.packed(packed)
    for name, module in plain.named_modules():
        if can_unstack(module):
            layers = [list(expert.values()) for expert in packed.get_submodule(name)]
            for role, matrix in enumerate(PlainStack(module).matrices()):
                matrix.copy_(torch.stack([expert[role].dequantize() for expert in layers]))
        elif layer := dense.get(name):
            module.weight.data = layer.dequantize()
    return plain


def assert_computes(model, reference):
    assert tiny.distance(tiny.output(model), tiny.output(reference)) < 1e-5


@pytest.mark.filterwarnings("error::gemcut.SlowPathWarning", "ignore:gemcut can load")
@pytest.mark.parametrize("kind", KINDS)
def test_every_layout_is_stacked_saved_and_explained(tmp_path, kind):
    plain = tiny.model(kind)
    plain.save_pretrained(tmp_path / "plain")
    model = gemcut.quantize(copy.deepcopy(plain), "int4", strict=True)
    assert blocks(model) and not any(map(can_unstack, model.modules()))
    assert_computes(model, with_values_of(model, plain))
    assert model.num_parameters() == plain.num_parameters()

    gemcut.save(model, tmp_path / "saved")
    options = {"device": "cpu", "fast_generate": False}
    for twin in (
        gemcut.load(tmp_path / "saved", **options),
        gemcut.load(tmp_path / "plain", "int4", **options),
        type(plain).from_pretrained(tmp_path / "plain", quantization_config=gemcut.Config("int4")),
        pickle.loads(pickle.dumps(model)),
    ):
        assert blocks(twin).keys() == blocks(model).keys()
        assert_computes(twin, model)
    made = gemcut.load(tmp_path / "plain", "int4", weights="random", **options)
    assert tiny.output(made).isfinite().all()
    for twin in (made, outline(tmp_path / "plain", "int4")):
        assert gemcut.explain(twin, gpu="h100").layers == gemcut.explain(model, gpu="h100").layers


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["gpt_oss", "llama4_text"])
def test_a_gpu_loads_and_computes_what_the_cpu_does(tmp_path, kind):
    # With every expert chosen, no rounding error can change the choice.
    model = gemcut.quantize(tiny.model(kind, torch.float16, num_experts_per_tok=3), "mxfp4", skip="self_attn")
    gemcut.save(model, tmp_path)
    loaded = gemcut.load(tmp_path, device="cuda")
    assert blocks(loaded) and tiny.distance(tiny.output(loaded), tiny.output(model.float())) < 1e-2


def test_a_device_map_counts_the_stacks_at_their_packed_size(tmp_path):
    tiny.saved(tmp_path / "plain", "gpt_oss", torch.bfloat16, intermediate_size=1024)
    options = {"device_map": "sequential", "max_memory": {"cpu": 1_500_000}}
    gemcut.save(gemcut.load(tmp_path / "plain", "mxfp4", skip="self_attn", **options), tmp_path / "saved")
    assert blocks(gemcut.load(tmp_path / "saved", **options))
    with pytest.raises(gemcut.GemcutError, match="do not fit"):
        gemcut.load(tmp_path / "plain", **options)


def test_an_activation_that_gemcut_lacks_keeps_the_slow_path():
    plain = tiny.model("mixtral", hidden_act="relu")
    with pytest.warns(gemcut.SlowPathWarning, match="cannot be stacked, since their activation"):
        model = gemcut.quantize(copy.deepcopy(plain), "fp8")
    assert_computes(model, with_values_of(model, plain))
    assert [layer.name for layer in gemcut.explain(model).layers if layer.slow] == [
        *blocks(model, SeparateExperts)
    ]


def test_a_clamp_is_found_however_it_is_named():
    block = tiny.model("gpt_oss").model.layers[0].mlp
    assert PlainStack(block.experts).activation().limit == block.experts.limit
    gate = block.experts._apply_gate
    block.experts._apply_gate = lambda gate_up: gate(gate_up.clamp(-50, 50)).clamp(max=40)
    plain = copy.deepcopy(block)
    with pytest.warns(gemcut.SlowPathWarning, match="their activation"):
        gemcut.quantize(block, "fp8")
    x = torch.randn(1, 9, 64)
    assert tiny.distance(block(x)[0].detach(), with_values_of(block, plain)(x)[0].detach()) < 1e-5


def shuffled_in_one_expert(layer, n, k):
    return tiny.gptq(n, k, shuffled=layer.endswith("1.mlp.experts.2.down_proj"))


def with_zero_biases(layer, n, k):
    parts, weight = tiny.gptq(n, k)
    return parts | ({"bias": torch.zeros(n)} if ".experts." in layer else {}), weight


def test_stored_experts_that_differ_keep_the_slow_path(tmp_path):
    tiny.saved(tmp_path, "qwen2_moe", moe_intermediate_size=64)
    _, reference = tiny.quantize_folder(tmp_path, tiny.GPTQ_SETTINGS, shuffled_in_one_expert)
    with pytest.warns(gemcut.SlowPathWarning, match="layers.1.mlp.experts cannot be stacked.*act-order"):
        model = gemcut.load(tmp_path, device="cpu")
    assert [len(blocks(model, kind)) for kind in (Experts, SeparateExperts)] == [1, 1]
    assert_computes(model, reference)

    other = gemcut.quantize(tiny.model("qwen2_moe", moe_intermediate_size=64), "int4")
    with pytest.warns(gemcut.SlowPathWarning, match="act-order"):
        other.load_state_dict(model.state_dict())
    assert_computes(other, reference)


def test_the_config_alone_shows_an_expert_that_is_left_plain(tmp_path):
    odd = "model.layers.1.mlp.experts.2."
    settings = tiny.INT4_SETTINGS | {"ignore": ["lm_head", "re:.*gate$", f"re:{odd}"]}
    _, reference = tiny.quantize_folder(
        tiny.saved(tmp_path, "qwen2_moe"),
        settings,
        lambda _, n, k: tiny.compressed_int4(n, k),
        lambda layer: layer.endswith("proj") and not layer.startswith(odd),
    )
    with pytest.warns(gemcut.SlowPathWarning, match="some of their layers are not packed"):
        model = gemcut.load(tmp_path, device="cpu")
    assert_computes(model, reference)
    assert gemcut.explain(outline(tmp_path), gpu="h100").layers == gemcut.explain(model, gpu="h100").layers


def test_autogptqs_biases_of_zeros_do_not_hinder_stacking(tmp_path):
    tiny.saved(tmp_path, "qwen2_moe")
    _, reference = tiny.quantize_folder(tmp_path, tiny.GPTQ_SETTINGS, with_zero_biases)
    model = gemcut.load(tmp_path, device="cpu")
    assert len(blocks(model)) == 2
    assert_computes(model, reference)


@pytest.mark.parametrize("kind", ["gpt_oss", "llama4_text"])
def test_a_state_dict_of_the_experts_that_release_0_2_left_plain(kind):
    old, model = (
        gemcut.quantize(tiny.model(kind), "int4", skip="experts"),
        gemcut.quantize(tiny.model(kind), "int4"),
    )
    with pytest.warns(gemcut.SlowPathWarning, match="become plain too"):
        model.load_state_dict(old.state_dict())
    assert torch.equal(tiny.output(model), tiny.output(old))


def test_a_pickle_of_release_0_2_is_stacked():
    if transformers.__version__ != "5.27.1":
        pytest.skip("the pickle also holds objects of transformers 5.27.1")
    model = pickle.loads((Path(__file__).parents[1] / "release/0.2.0/model.pickle").read_bytes())
    assert blocks(model) and all(module.name == name for name, module in blocks(model).items())


@pytest.mark.parametrize("kind", ["mixtral", "qwen2_moe", "gpt_oss"])
def test_lora_on_all_linear_layers_trains_and_names_the_experts(tmp_path, kind):
    peft = pytest.importorskip("peft")

    def load():
        return gemcut.load(tmp_path / "base", "int4", device="cpu")

    tiny.saved(tmp_path / "base", kind)
    with pytest.warns(UserWarning, match="6 packed experts stay frozen"):
        model = peft.get_peft_model(load(), peft.LoraConfig(target_modules="all-linear", r=4))
    assert any("stay frozen" in note for note in gemcut.explain(model).notes)
    optimiser, losses = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 3e-2), []
    for _ in range(8):
        losses.append(model(tiny.IDS, labels=tiny.IDS).loss)
        losses[-1].backward()
        optimiser.step()
        optimiser.zero_grad()
    assert losses[-1] < 0.9 * losses[0]

    model.save_pretrained(tmp_path / "adapter")
    with warnings.catch_warnings(action="ignore"):
        again = peft.PeftModel.from_pretrained(load(), tmp_path / "adapter")
    assert torch.equal(tiny.output(again), tiny.output(model))
    with pytest.warns(UserWarning, match="stay frozen"):
        (own := load()).add_adapter(peft.LoraConfig(target_modules="all-linear", r=4))
        own.train()
    with warnings.catch_warnings(action="error"):
        peft.get_peft_model(load(), peft.LoraConfig(target_modules=["q_proj"]))
