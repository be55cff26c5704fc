"""gemcut inside `from_pretrained`: `patch_transformers` and `Config`."""

import copy
import pickle
import weakref

import peft
import pytest
import tiny
import torch
import transformers
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from transformers import AutoModelForCausalLM
from transformers.quantizers import AutoQuantizationConfig

import gemcut
from gemcut.errors import ArgumentError, CheckpointError, SlowPathWarning
from gemcut.models.quantizing.swap import Recipe

SAMPLE = tiny.SAMPLES / tiny.GPTQ


@pytest.fixture
def patched():
    with gemcut.patch_transformers():
        yield


def load(source, *format, **options):
    return gemcut.load(source, *format, **{"device": "cpu"} | options)


def test_the_patch_is_undone():
    def state():
        return vars(transformers.PreTrainedModel)["from_pretrained"], vars(AutoQuantizationConfig)[
            "from_dict"
        ]

    before = state()
    try:
        gemcut.patch_transformers()
        during = state()
        with gemcut.patch_transformers():
            assert state() == during != before
        with gemcut.patch_transformers(False):
            assert state() == before
        assert tiny.packed(AutoModelForCausalLM.from_pretrained(SAMPLE))
    finally:
        gemcut.patch_transformers(False)
    assert state() == before
    with pytest.raises(ArgumentError, match="True or False"):
        gemcut.patch_transformers("int4")


@pytest.mark.parametrize("name", [tiny.GPTQ, tiny.AWQ, tiny.COMPRESSED, tiny.BLOCK_FP8, tiny.MODELOPT])
def test_a_quantised_checkpoint_opens_as_load_opens_it(patched, name):
    """With the arguments that lm-eval passes."""
    folder = tiny.SAMPLES / name
    settings = AutoQuantizationConfig.from_dict(
        transformers.AutoConfig.from_pretrained(folder).quantization_config
    )
    model = AutoModelForCausalLM.from_pretrained(
        str(folder),
        revision="main",
        dtype="auto",
        trust_remote_code=False,
        gguf_file=None,
        quantization_config=settings,
        subfolder="",
        device_map={"": "cpu"},
        max_memory=None,
        offload_folder="offload",
    )
    tiny.assert_same_weights(model, load(folder))
    assert gemcut.explain(model) == gemcut.explain(load(folder))


def test_the_arguments_keep_their_meaning(patched, device):
    class Own(transformers.LlamaForCausalLM):
        def __init__(self, config, colour=None):
            super().__init__(config)
            self.colour = colour

    generation = transformers.GenerationConfig(max_new_tokens=3)
    options = {"attn_implementation": "eager", "generation_config": generation, "output_loading_info": True}
    model, report = Own.from_pretrained(
        SAMPLE, torch_dtype=torch.bfloat16, rms_norm_eps=0.5, colour="red", **options
    )
    assert isinstance(model, Own) and tiny.packed(model) and not any(report.values())
    assert (model.dtype, model.device.type, model.colour) == (torch.bfloat16, "cpu", "red")
    assert (model.model.norm.variance_epsilon, model.generation_config.max_new_tokens) == (0.5, 3)
    assert model(tiny.IDS, output_attentions=True).attentions
    assert AutoModelForCausalLM.from_pretrained(SAMPLE, device_map=device).device.type == device


@pytest.mark.filterwarnings("ignore:.*not loaded")
def test_a_class_for_another_task_gets_the_body(patched):
    expected = tiny.output(load(SAMPLE).model)
    assert torch.equal(tiny.output(transformers.AutoModel.from_pretrained(SAMPLE)), expected)
    with pytest.warns(UserWarning, match=r"lacks score\.weight.*starts out random"):
        model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
            SAMPLE, num_labels=3, output_loading_info=True
        )
    assert torch.equal(tiny.output(model.model), expected) and report["missing_keys"] == {"score.weight"}
    assert model(tiny.IDS[:1]).logits.shape == (1, 3) and 0.01 < model.score.weight.std() < 0.2


def test_a_missing_tensor_of_the_checkpoints_own_class_is_still_refused(patched, tmp_path):
    gemcut.save(gemcut.quantize(tiny.model(), "int4"), tmp_path / "model")
    with tiny.edit_tensors(tmp_path / "model") as tensors:
        del tensors["lm_head.weight"]
    with pytest.raises(CheckpointError, match=r"lm_head\.weight is missing"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "model")


def test_an_adapter_on_the_hub_brings_its_quantised_base(patched, hub, tmp_path):
    hub.publish("owner/base", SAMPLE)
    base = AutoModelForCausalLM.from_pretrained("owner/base")
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    hub.publish("owner/adapter", tmp_path / "adapter")
    for kind in (AutoModelForCausalLM, transformers.LlamaForCausalLM):
        opened = kind.from_pretrained("owner/adapter")
        assert tiny.packed(opened) and tiny.distance(tiny.output(opened), tiny.output(model)) < 2e-2


def test_pipeline(patched, tmp_path):
    folder = tiny.copy_sample(tiny.GPTQ, tmp_path)
    tiny.add_tokenizer(folder)
    pipeline = transformers.pipeline("text-generation", str(folder), device="cpu")
    (answer,) = pipeline("w5 w9", max_new_tokens=3, do_sample=False, return_tensors=True)
    expected = load(folder).generate(torch.tensor([[5, 9]]), max_new_tokens=3, do_sample=False)
    assert tiny.packed(pipeline.model) and answer["generated_token_ids"] == expected[0].tolist()


@pytest.mark.filterwarnings("error::gemcut.SlowPathWarning")
def test_other_checkpoints_are_left_to_transformers(patched, tmp_path):
    assert type(AutoModelForCausalLM.from_pretrained(tiny.saved(tmp_path))) is transformers.LlamaForCausalLM
    with pytest.raises(OSError, match="absent"):
        transformers.LlamaForCausalLM.from_pretrained(tmp_path / "absent")
    with tiny.edit_json(tmp_path / "config.json") as config:
        config["quantization_config"] = {"quant_method": "unheard-of"}
    with pytest.warns(SlowPathWarning, match=r"gemcut leaves .* to transformers: .*unheard-of"):
        assert not tiny.packed(AutoModelForCausalLM.from_pretrained(tmp_path))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"quantization_config": transformers.FineGrainedFP8Config(dequantize=True)}, "expanded weights"),
        ({"variant": "fp16"}, "takes no `variant`"),
    ],
)
@pytest.mark.filterwarnings("error::gemcut.SlowPathWarning")
def test_what_load_cannot_do_is_reported(patched, options, reason):
    with pytest.raises(SlowPathWarning, match=reason):
        AutoModelForCausalLM.from_pretrained(tiny.SAMPLES / tiny.BLOCK_FP8, **options)


@pytest.mark.parametrize(
    ("kind", "format", "options"),
    [
        ("llama", "int4", {"group_size": 32, "symmetric": True, "skip": "down_proj"}),
        ("qwen2", "int4", {"head": True}),
        ("gpt2", "nvfp4", {}),
        ("qwen2", "nvfp4", {"skip": "layers.0.self_attn.k_proj"}),
        ("gpt_neox", "fp8", {"head": True}),
        ("mixtral", "int4", {}),
    ],
)
@pytest.mark.filterwarnings("ignore:gemcut can load")
def test_config_gives_the_model_that_load_gives(tmp_path, device, kind, format, options):
    folder = tiny.saved(tmp_path / "plain", kind, torch.bfloat16)
    config = pickle.loads(pickle.dumps(gemcut.Config(format, **options)))
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map=device)
    expected = load(folder, format, device=device, **options)
    tiny.assert_same_weights(model, expected)
    assert gemcut.explain(model) == gemcut.explain(expected)
    assert torch.equal(tiny.output(model), tiny.output(expected))
    model.save_pretrained(tmp_path / "out")
    tiny.assert_same_weights(load(tmp_path / "out", device=device), expected)


def test_config_quantises_each_layer_before_the_next_is_read(tmp_path, monkeypatch):
    apply, held = Recipe.apply, []

    def watched(recipe, layer, weight, name):
        assert all(earlier() is None or earlier().untyped_storage().nbytes() <= 2 for earlier in held)
        held.append(weakref.ref(weight))
        return apply(recipe, layer, weight, name)

    monkeypatch.setattr(Recipe, "apply", watched)
    options = {"quantization_config": gemcut.Config("fp8"), "dtype": torch.float16}
    assert (
        len(tiny.packed(transformers.LlamaForCausalLM.from_pretrained(tiny.saved(tmp_path), **options)))
        == len(held)
        == 14
    )


def test_config_leaves_layers_that_the_architecture_keeps_in_float32(tmp_path):
    config = transformers.T5Config(vocab_size=64, d_model=64, d_kv=16, d_ff=64, num_layers=1, num_heads=4)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path)
    options = {"quantization_config": gemcut.Config("int4"), "dtype": torch.float16}
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path, **options)
    tiny.assert_same_weights(model, load(tmp_path, "int4", dtype=torch.float16))
    assert not any(name.endswith(".wo") for name in tiny.packed(model))


def test_config_takes_over_from_the_hooks_of_a_device_map(tmp_path, monkeypatch):
    """Two names for the CPU stand in for two GPUs, and a stub for accelerate, which would not accept them."""

    def dispatch(model, quantizer, device_map, *others):
        model.hf_device_map = device_map
        for layer in (model.lm_head, model.model.layers[0].mlp.up_proj):
            add_hook_to_module(layer, AlignDevicesHook("cpu"))

    monkeypatch.setattr(transformers.modeling_utils, "accelerate_dispatch", dispatch)
    folder, devices = tiny.saved(tmp_path, "qwen2"), {"": "cpu:0", "model.layers.1": "cpu:1"}
    config = gemcut.Config("int4", head=True)
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map=devices)
    assert model.hf_device_map == devices
    assert torch.equal(tiny.output(model), tiny.output(load(folder, "int4", head=True)))


def test_config_refuses_a_quantised_checkpoint_that_transformers_does_not_recognise(tmp_path):
    tiny.quantize_folder(
        tiny.saved(tmp_path), {"quant_method": "unheard-of"}, lambda _, n, k: tiny.fp8(n, k, (n, k))
    )
    with pytest.raises(ArgumentError, match="already quantised"):
        AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=gemcut.Config("int4"))


def test_config_refuses_mistakes(patched, tmp_path):
    config = gemcut.Config("int4", skip="mlp")
    assert gemcut.Config.from_dict(config.to_dict()) == copy.deepcopy(config) != gemcut.Config("fp8")
    for format, options, words in [("int5", {}, "unknown format"), ("fp8", {"group_size": 7}, "group_size")]:
        with pytest.raises(ArgumentError, match=words):
            gemcut.Config(format, **options)
    with pytest.raises(ArgumentError, match="already quantised"):
        AutoModelForCausalLM.from_pretrained(SAMPLE, quantization_config=gemcut.Config("fp8"))

    tiny.saved(tmp_path)
    with pytest.raises(ArgumentError, match="cannot offload"):
        AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config, device_map={"": "disk"})
    with pytest.raises(CheckpointError, match=r"k_proj\.weight the shape \[32, 64\]"):
        AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config, num_key_value_heads=4)
    with tiny.edit_tensors(tmp_path) as tensors:
        tensors["model.layers.1.self_attn.o_proj.weight"][0, 0] = torch.nan
    with pytest.raises(ArgumentError, match=r"layers\.1\.self_attn\.o_proj.*NaN"):
        AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
