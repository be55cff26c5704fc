"""Checkpoints as they are published: experts in other layouts, draft layers, adapters and old settings."""

import json
import pickle
import warnings

import peft
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import gemcut
from gemcut.errors import CheckpointError
from gemcut.models.loading.outline import outline

BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def load(folder, *arguments, **options):
    return gemcut.load(folder, *arguments, **{"device": "cpu"} | options)


def assert_computes(model, reference):
    assert tiny.distance(tiny.output(model), tiny.output(reference)) < 1e-4


def stack_experts(folder, reference, quantization, pack, spell, transposed=False):
    """Gives a model's experts quantised weights, and stores those stacked."""
    stacks = {name: stack for name, stack in reference.named_parameters() if ".experts." in name}
    inputs_first = reference.config.model_type == "llama4_text"
    stored = {}
    for name, stack in stacks.items():
        stack = stack.data.mT if inputs_first else stack.data
        made = [pack(*matrix.shape) for matrix in stack]
        stack.copy_(torch.stack([weight for _, weight in made]))
        for part in made[0][0]:
            values = torch.stack([tensors[part] for tensors, _ in made])
            stored[spell(name, part)] = values.mT if transposed and values.dim() == 3 else values
    reference.save_pretrained(folder, save_original_format=False)
    with tiny.edit_tensors(folder) as tensors:
        for name in stacks:
            del tensors[name]
        tensors.update(stored)
    with tiny.edit_json(folder / "config.json") as config:
        config["quantization_config"] = quantization


def suffixed(name, part):
    return name + part.removeprefix("weight")


def as_modelopt(name, part):
    return name if part == "weight" else f"{name}_{part}"


def as_granite(name, part):
    linear = name.replace("experts.gate_up_proj", "input_linear").replace(
        "experts.down_proj", "output_linear"
    )
    return f"{linear}.{part}"


def in_blocks(n, k):
    return tiny.fp8(n, k, (128, 128), "weight_scale_inv")


@pytest.mark.parametrize(
    ("kind", "width", "quantization", "pack", "spell", "transposed"),
    [
        ("mixtral", 64, BLOCK_FP8, in_blocks, suffixed, False),  # gate and up share a block, and are square
        ("mixtral", 64, BLOCK_FP8, in_blocks, suffixed, True),
        ("mixtral", 128, BLOCK_FP8, in_blocks, suffixed, True),  # down is square
        ("llama4_text", 160, BLOCK_FP8, in_blocks, suffixed, True),
        ("llama4_text", 64, tiny.NVFP4_SETTINGS, tiny.modelopt_nvfp4, as_modelopt, True),
        ("granitemoe", 64, tiny.INT4_SETTINGS, tiny.compressed_int4, as_granite, False),
    ],
)
def test_experts_that_are_stored_stacked(
    tmp_path, kind, width, quantization, pack, spell, transposed, device
):
    reference = tiny.model(kind, hidden_size=128, intermediate_size=width, num_hidden_layers=1)
    stack_experts(tmp_path, reference, quantization, pack, spell, transposed)
    model = load(tmp_path, device=device)
    assert len(tiny.packed(model)) == 9
    assert_computes(model, reference)


def test_stacked_blocks_that_cannot_be_parted(tmp_path):
    reference = tiny.model("mixtral", hidden_size=256, intermediate_size=72, num_hidden_layers=1)
    stack_experts(tmp_path, reference, BLOCK_FP8, in_blocks, suffixed)
    with pytest.raises(CheckpointError, match="72 outputs, which is no multiple of 16"):
        load(tmp_path)


def test_stacked_experts_that_gemcut_cannot_run_are_refused(tmp_path):
    stack_experts(tmp_path, reference := tiny.model("mixtral"), BLOCK_FP8, in_blocks, suffixed)
    with tiny.edit_tensors(tmp_path) as tensors:
        tensors["model.layers.0.mlp.experts.down_proj_bias"] = torch.ones(3, reference.config.hidden_size)
    with pytest.raises(CheckpointError, match=r"down_proj_bias.*does not read this layout"):
        load(tmp_path)


def test_llama4s_experts_that_are_stored_split(tmp_path, device):
    reference = tiny.model("llama4_text")
    reference.save_pretrained(tmp_path)
    with tiny.edit_tensors(tmp_path) as tensors:
        for number, layer in enumerate(reference.model.layers):
            block, experts = f"model.layers.{number}.feed_forward.experts", layer.feed_forward.experts
            del tensors[f"{block}.gate_up_proj"], tensors[f"{block}.down_proj"]
            stacks = (*experts.gate_up_proj.data.chunk(2, 2), experts.down_proj.data)
            for name, stack in zip(("gate_proj", "up_proj", "down_proj"), stacks, strict=True):
                for expert, matrix in enumerate(stack):
                    parts, weight = tiny.compressed_int4(*matrix.T.shape)
                    matrix.copy_(weight.T)
                    parts = parts if number == 0 else {"weight": weight}
                    tensors.update({f"{block}.{expert}.{name}.{part}": t for part, t in parts.items()})
    with tiny.edit_json(tmp_path / "config.json") as config:
        config["quantization_config"] = tiny.INT4_SETTINGS | {
            "ignore": [r"re:(?!.*0\.feed_forward\.experts)"]
        }
    model = load(tmp_path, device=device)
    assert len(tiny.packed(model)) == 9 and tiny.packed(outline(tmp_path)).keys() == tiny.packed(model).keys()
    assert_computes(model, reference)
    assert_computes(pickle.loads(pickle.dumps(model)), reference)
    prompt = tiny.IDS[:1]
    assert torch.equal(
        model.generate(prompt.to(device), max_length=9).cpu(), reference.generate(prompt, max_length=9)
    )


@pytest.mark.parametrize(
    ("kind", "act"), [("gpt_neox", "gpt_neox.layers.1.mlp.act"), ("falcon", "transformer.h.0.mlp.act")]
)
def test_awqs_activation_scales(tmp_path, kind, act, device):
    _, reference = tiny.quantize_folder(
        tiny.saved(tmp_path, kind),
        {"quant_method": "awq", "group_size": 32},
        lambda _, n, k: tiny.awq(n, k),
        lambda layer: "dense" in layer,
    )
    width = reference.get_submodule(act.removesuffix(".act")).dense_h_to_4h.out_features
    scales = (torch.rand(width) * 3 + 0.1).half()
    reference.get_submodule(act).register_forward_hook(lambda module, inputs, y: y / scales)
    with tiny.edit_tensors(tmp_path) as tensors:
        tensors[f"{act}.scales"] = scales
    assert_computes(load(tmp_path, device=device), reference)

    with tiny.edit_tensors(tmp_path) as tensors:
        tensors[f"{act}.scales"] = scales[:1]
    with pytest.raises(
        CheckpointError, match=rf"act\.scales the shape \[1\], but the model needs \[{width}\]"
    ):
        load(tmp_path)


@pytest.mark.filterwarnings("ignore:.*embed_tokens is not packed")
@pytest.mark.parametrize("kind", ["llama", "qwen2"])
def test_quantised_embedding_in_sixteen_bits(tmp_path, kind, device):
    weights, reference = tiny.quantize_folder(
        tiny.saved(tmp_path, kind), tiny.INT4_SETTINGS, lambda _, n, k: tiny.compressed_int4(n, k), bool
    )
    model, table = load(tmp_path, dtype=torch.bfloat16, device=device), weights["model.embed_tokens"]
    model.tie_weights()
    assert torch.equal(model.model.embed_tokens.weight.cpu(), table.bfloat16())
    assert torch.equal(model.lm_head.dequantize().cpu(), weights.get("lm_head", table))
    assert tiny.distance(tiny.output(model), tiny.output(reference)) < 3e-2


@pytest.mark.parametrize(
    ("prefix", "config"),
    [
        ("mtp.layers.0", {}),
        ("model.layers.2", {"num_nextn_predict_layers": 1}),
        ("model.layers.26.eh_proj", {}),
    ],
)
def test_draft_layers_cannot_stop_a_load(tmp_path, prefix, config):
    _, reference = tiny.quantize_folder(
        tiny.saved(tmp_path), tiny.GPTQ_SETTINGS, lambda _, n, k: tiny.gptq(n, k)
    )
    drafts = {
        f"{prefix}.norm.weight": torch.ones(64),
        f"{prefix}.up_proj.qweight": torch.ones(3, 3),  # in no layout that gemcut reads
        f"{prefix}.down_proj.weight": torch.zeros(4, 4, dtype=torch.uint16),
    }
    save_file(drafts, tmp_path / "draft.safetensors")
    (tmp_path / "model.safetensors").rename(tmp_path / "rest.safetensors")
    places = {key: file.name for file in tmp_path.glob("*.safetensors") for key in load_file(file)}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    with tiny.edit_json(tmp_path / "config.json") as values:
        values.update(config)
    with warnings.catch_warnings(action="error"):
        assert_computes(load(tmp_path), reference)
        (tmp_path / "draft.safetensors").unlink()
        assert_computes(load(tmp_path), reference)


def test_another_modules_tensors_are_passed_over_with_a_warning(tmp_path):
    reference = tiny.model()
    reference.save_pretrained(tmp_path)
    with tiny.edit_tensors(tmp_path) as tensors:
        tensors["v_head.summary.weight"] = torch.ones(1, 64)
    with pytest.warns(UserWarning, match=r"v_head\.summary\.weight is not loaded") as caught:
        assert_computes(load(tmp_path), reference)
    assert [warning.filename for warning in caught] == [__file__]

    with tiny.edit_tensors(tmp_path) as tensors:  # one within a layer means that the architecture is wrong
        tensors["model.layers.0.self_attn.q_norm.weight"] = torch.ones(16)
    with pytest.raises(CheckpointError, match=r"q_norm\.weight is left over.*`architectures`"):
        load(tmp_path)


@pytest.mark.parametrize("has_own_file", [False, True])
def test_generation_settings_are_those_of_from_pretrained(tmp_path, has_own_file):
    tiny.saved(tmp_path)
    if not has_own_file:
        (tmp_path / "generation_config.json").unlink()
    with tiny.edit_json(tmp_path / "config.json") as config:
        config.update(repetition_penalty=1.3, no_repeat_ngram_size=2, max_length=16)
    ours, theirs = (
        load(tmp_path).generation_config,
        AutoModelForCausalLM.from_pretrained(tmp_path).generation_config,
    )
    assert ours.to_dict() == theirs.to_dict() and (ours.repetition_penalty == 1.3) != has_own_file


def test_a_checkpoints_own_generate_runs_only_if_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    (tmp_path / "modules").mkdir()
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder = tiny.saved(tmp_path / "custom")
    (folder / "custom_generate").mkdir()
    (folder / "custom_generate/generate.py").write_text(
        "def generate(*args, model, **kwargs):\n    return 'own'\n"
    )
    assert load(folder, trust_remote_code=True).generate(tiny.IDS) == "own"
    assert load(folder).generate(tiny.IDS, max_new_tokens=1).shape == (2, 7)


def save_adapter(folder, base, name):
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(base, lora).eval()
    adapted.save_pretrained(folder, save_embedding_layers=False)
    with tiny.edit_json(folder / "adapter_config.json") as config:
        config["base_model_name_or_path"] = str(name)
    return adapted


def test_an_adapter_brings_its_base_model(tmp_path, hub, device):
    base, folder = tiny.saved(tmp_path / "base"), tmp_path / "adapter"
    hub.publish("owner/base", base)
    adapted = save_adapter(folder, load(base, "int4", device=device), "owner/base")
    hub.publish("owner/adapter", folder)
    for source in (folder, "owner/adapter"):
        model = load(source, "int4", device=device)
        assert len(tiny.packed(model)) == 14 and not model.training
        assert_computes(model, adapted)
    assert tiny.distance(tiny.output(load(base, "int4")), tiny.output(adapted)) > 1e-2
    hub.failing = "."
    assert_computes(load("owner/adapter", "int4", device=device), adapted)


def test_an_adapter_beside_its_base_model_applies(tmp_path):
    adapted = save_adapter(tmp_path, load(tiny.saved(tmp_path)), "moved/elsewhere")
    assert_computes(load(tmp_path), adapted)


def test_an_adapter_that_cannot_be_loaded(tmp_path):
    base, folder = tiny.saved(tmp_path / "base"), tmp_path / "adapter"
    save_adapter(folder, tiny.model(), base)
    for changes, cause in ({"num_hidden_layers": 1}, "does not fit"), ({"hidden_size": 32}, "does not load"):
        tiny.saved(base, **changes)
        with pytest.raises(CheckpointError, match=f"{cause}.*base_model_name_or_path"):
            load(folder)
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    with pytest.raises(CheckpointError, match="opens no pickle"):
        load(folder)
    base.rename(tmp_path / "moved")
    with pytest.raises(CheckpointError, match="is an adapter, and its base model cannot be opened"):
        load(folder)
