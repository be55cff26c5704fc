"""The contract with transformers' private names. After an upgrade, a failure here says which one changed."""

import json
import math
import re
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from peft import LoraConfig

import gemcut
from gemcut.models import compat


@pytest.mark.parametrize("name", compat.IMPORTS)
def test_the_imported_names_exist(name):
    assert getattr(compat, name).__name__ == name


def test_classes_are_recognised():
    model = tiny.model("gpt2")
    assert compat.is_pretrained_model(model) and not compat.is_pretrained_model(model.lm_head)
    assert compat.is_conv1d(model.transformer.h[0].mlp.c_fc) and not compat.is_conv1d(model.lm_head)


def test_special_floats_are_decoded():
    config = transformers.LlamaConfig(limit=math.inf)
    assert (
        compat.decode_special_floats(type(config), json.loads(config.to_json_string()))["limit"] == math.inf
    )


def test_a_model_is_built_and_initialised_in_part():
    config, weight = tiny.model().config, torch.full((4, 4), 3.0)
    with compat.skipping_initialisation():
        torch.nn.init.normal_(weight)
        model = compat.from_config(transformers.LlamaForCausalLM, config, dtype=torch.float16)
    assert (weight == 3).all() and model.dtype == torch.float16
    kept, other = (layer.input_layernorm.weight for layer in model.model.layers)
    kept.data.fill_(3), other.data.fill_(3)
    compat.mark_initialised(kept)
    model.initialize_weights()
    assert (kept == 3).all() and (other == 1).all()
    assert vars(kept).items() <= vars(gemcut.Linear).items()  # the layer carries the same mark


def test_one_module_is_initialised():
    model = tiny.model(initializer_range=0.5)
    model.lm_head.weight = torch.nn.Parameter(torch.zeros(64, 64))
    compat.initialise(model, model.lm_head)
    assert 0.4 < model.lm_head.weight.std() < 0.6


def test_what_an_architecture_declares():
    t5 = transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=8, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    )
    assert compat.dtype_plan(t5, torch.float16) == {"wo": torch.float32}
    assert any("relative_attention_bias" in pattern for pattern in compat.unexpected_patterns(t5))
    with torch.device("meta"):
        bart = transformers.BartForConditionalGeneration(
            transformers.BartConfig(encoder_layers=1, decoder_layers=1)
        )
    assert compat.may_be_missing(bart, "final_logits_bias") and not compat.may_be_missing(bart, "lm_head")

    llama = tiny.model()
    assert compat.tensor_parallel_plan(llama)["model.layers.*.mlp.down_proj"] == "rowwise"
    assert list(compat.block_classes(llama)) == ["LlamaDecoderLayer"]
    assert {"cache", "past_key_values"} & set(compat.unmoved_arguments(llama))  # its name in 5.27 and 5.17


def test_a_tie_can_be_undone():
    model = tiny.model("qwen2")
    model.lm_head = torch.nn.Linear(64, 64)
    compat.set_tied_weights(model, {})
    model.tie_weights()
    assert model.lm_head.weight is not model.model.embed_tokens.weight


def test_conversions_are_recorded_and_reverted(tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny.saved(tmp_path, "mixtral"))
    rules = compat.weight_conversions(model)
    assert any(isinstance(rule, compat.WeightConverter) for rule in rules)
    with tiny.edit_tensors(tmp_path) as stored:
        torch.testing.assert_close(compat.revert_conversions(model, rules, model.state_dict()), stored)
    assert compat.revert_conversions(model, [], model.state_dict()).keys() == model.state_dict().keys()
    assert compat.commit_of(model.config) is None  # a folder has none


def test_only_remote_code_is_saved(tmp_path):
    compat.save_remote_code(tiny.model(), tmp_path)
    assert not list(tmp_path.iterdir())


def test_an_adapter_is_noticed():
    model = tiny.model()
    assert not compat.has_own_adapter(model)
    model.add_adapter(LoraConfig(target_modules=["q_proj"]))
    assert compat.has_own_adapter(model)


def test_the_experts_gate():
    block, x = tiny.model("mixtral").model.layers[0].mlp, torch.randn(3, 8)
    assert compat.has_experts_interface(block.experts) and not compat.has_experts_interface(block)
    expected = torch.nn.functional.silu(x[:, :4]) * x[:, 4:]
    torch.testing.assert_close(compat.apply_gate(block.experts, x), expected)


def test_no_other_module_uses_these_names():
    source = Path(compat.__file__).read_text()
    attributes = set(re.findall(r'(?<=[."])_[a-z]\w+', source))
    modules = {*compat.IMPORTS.values(), *re.findall(r"from transformers\.(\w+) import", source)}
    used = re.compile(rf'[."]({"|".join(attributes)})\b|from transformers\.({"|".join(modules)}) import')
    files = set(Path(compat.__file__).parent.rglob("*.py")) - {Path(compat.__file__)}
    assert {"_tp_plan", "_apply_gate"} < attributes
    assert not {file.name: found[0] for file in files if (found := used.search(file.read_text()))}


def test_a_plain_torch_model_does_not_import_transformers():
    program = (
        "import sys, torch, gemcut; gemcut.explain(gemcut.quantize(torch.nn.Linear(64, 64), 'int4'));"
        "assert 'transformers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_token_loop_and_its_arguments():
    model, seen = tiny.model(), {}
    assert all(hasattr(model, name) for name in (compat.SAMPLE, compat.BEAM_SEARCH, compat.ASSISTED_DECODING))
    assert not compat.has_own_loop(model, type(model)) and compat.runs_on_static_cache(model)

    def sample(self, input_ids, logits_processor, stopping_criteria, generation_config, **inputs):
        inputs = {name: value for name, value in inputs.items() if name not in ("synced_gpus", "streamer")}
        seen.update(inputs, config=generation_config)
        return compat.prefill(self, input_ids, generation_config, inputs)

    model.__class__ = type("Own", (type(model),), {compat.SAMPLE: sample})
    assert compat.has_own_loop(model, type(model))
    cache, ids = transformers.DynamicCache(config=model.config), tiny.IDS
    output = model.generate(ids, max_new_tokens=1, **{compat.cache_argument(model): cache})
    assert output[compat.cache_output()] is cache and cache.get_seq_length() == ids.shape[1]
    assert compat.is_callers_cache(cache) and not compat.is_callers_cache(transformers.DynamicCache())
    assert compat.pad_token(seen["config"]) == model.config.pad_token_id
    assert seen["attention_mask"] is not None or compat.dropped_mask_length(seen["config"]) == ids.shape[1]


def test_attention_masks_and_idle_hooks():
    model = tiny.model()
    assert compat.attention_name(model.config) == "sdpa"
    compat.set_attention_name(model.config, "eager")
    assert model(tiny.IDS, output_attentions=True).attentions[0].dim() == 4
    model.enable_input_require_grads()
    hooks = [hook for module in model.modules() for hook in module._forward_hooks.values()]
    assert hooks and all(map(compat.is_idle_hook, hooks)) and not compat.is_idle_hook(print)
    assert compat.masks_by_window(tiny.model("qwen2")) and not compat.masks_by_window(model)
