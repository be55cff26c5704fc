"""A saved folder means the same to stock transformers and to vLLM, or `save` says what to choose instead."""

import importlib.util
import json
import re
import warnings

import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file

import gemcut
from gemcut.formats import Fp8Weight
from gemcut.models.saving.stock import DEQUANTIZES_EARLY

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
TOWER = {**SIZES, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}


def build(kind, **changes):
    if kind == "t5":
        sizes = {"d_model": 128, "d_kv": 32, "d_ff": 128, "num_layers": 1, "num_heads": 4} | changes
        config = transformers.T5Config(vocab_size=64, decoder_start_token_id=0, **sizes)
    elif kind == "whisper":
        sizes = {"layers": 1, "attention_heads": 4, "ffn_dim": 128}
        sizes = {f"{half}_{key}": size for half in ("encoder", "decoder") for key, size in sizes.items()}
        tokens = {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")}
        audio = {"max_source_positions": 8, "num_mel_bins": 8, "begin_suppress_tokens": None}
        config = transformers.WhisperConfig(vocab_size=64, d_model=128, **sizes, **tokens, **audio)
    elif kind == "gemma3":
        text = tiny.ARCHITECTURES["qwen3"] | SIZES | {"head_dim": 32}
        config = transformers.Gemma3Config(
            text_config=text, vision_config=TOWER | changes, mm_tokens_per_image=4
        )
    else:
        sizes = {"hidden_size": 128} if kind in ("gpt2", "falcon") else SIZES
        if kind in ("mixtral", "qwen2_moe", "granitemoe", "llama4_text"):
            sizes = sizes | {"num_experts_per_tok": 3}  # all, so that no rounding changes the choice
        return tiny.model(kind, torch.bfloat16, **sizes | changes)
    name = type(config).__name__.replace("Config", "ForConditionalGeneration")
    return getattr(transformers, name)(config).eval().bfloat16()


@torch.no_grad()
def logits(model, generate_first=False):
    inputs = {"input_ids": tiny.IDS}
    if model.config.model_type == "whisper":
        inputs = {"input_features": torch.linspace(-1, 1, 256, dtype=model.dtype).view(2, 8, 16)}
    if generate_first:  # which may call parts of the model before the whole
        model.generate(**inputs, max_new_tokens=1)
    decoder = {"decoder_input_ids": tiny.IDS} if model.config.is_encoder_decoder else {}
    return model(**inputs, **decoder).logits.float()


def save(model, folder, reader):
    """What `save` says against this reader, if anything."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        gemcut.save(model, folder, overwrite=True)
    return "".join(
        str(warning.message) for warning in caught if f"but {reader} cannot" in str(warning.message)
    )


def quantize(kind, format, options=None, **changes):
    with warnings.catch_warnings(action="ignore", category=gemcut.SlowPathWarning):
        return gemcut.quantize(build(kind, **changes), format, **options or {})


def settings(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def opens_right(model, folder):
    pytest.importorskip("compressed_tensors")
    try:
        stock, report = type(model).from_pretrained(folder, output_loading_info=True)
        distance = tiny.distance(logits(stock, generate_first=True), logits(model))
    except (AttributeError, RuntimeError, ValueError):
        return False
    rounds_activations = any(
        group["input_activations"] for group in settings(folder).get("config_groups", {}).values()
    )
    return not any(report.values()) and distance < (0.15 if rounds_activations else 0.015)


BY_ROW = {"group_size": -1}
OPEN = [
    ("llama", "int4", {}, {"intermediate_size": 192}),
    ("llama", "int4", {"symmetric": True, "group_size": 32}, {}),
    ("llama", "int4", BY_ROW, {}),
    ("llama", "fp8", {}, {}),
    ("llama", "fp8", {}, {"intermediate_size": 192}),
    ("llama", "fp8", BY_ROW, {}),
    ("llama", "nvfp4", {}, {}),
    ("qwen2", "int4", {"head": True, "skip": "layers.0.mlp"}, {}),
    ("gpt_neox", "int4", {}, {}),
    ("mixtral", "int4", {}, {"intermediate_size": 192}),  # the down projection gets a smaller group
    ("mixtral", "fp8", BY_ROW | {"skip": "experts"}, {}),
    ("mixtral", "mxfp4", {"head": "fp8"}, {}),
    ("qwen2_moe", "int8", {}, {}),
    ("qwen2_moe", "int4", {}, {}),
    ("qwen2_moe", "fp8", BY_ROW, {}),
    ("granitemoe", "int4", {"skip": "experts"}, {}),
    ("llama4_text", "int4", {}, {}),
    ("gpt_oss", "nvfp4", {"skip": "experts"}, {}),
    *(("whisper", format, {}, {}) for format in ("int4", "fp8", "nvfp4")),
    ("gemma3", "int4", {"skip": "vision_tower"}, {"intermediate_size": 72}),
]
OPEN_IF_CURRENT = [
    *((kind, format, {}, {}) for kind in ("t5", "gemma3", "falcon") for format in ("int4", "nvfp4")),
    ("t5", "fp8", {}, {}),
    ("t5", "int4", {"head": True}, {}),
    ("t5", "int4", {"group_size": 64}, {"d_ff": 192}),
]


@pytest.mark.parametrize(("kind", "format", "options", "changes"), OPEN + OPEN_IF_CURRENT, ids=str)
def test_stock_transformers_opens_it(tmp_path, kind, format, options, changes):
    model = quantize(kind, format, options, **changes)
    warning = save(model, tmp_path, "stock transformers")
    if DEQUANTIZES_EARLY or (kind, format, options, changes) in OPEN:
        assert not warning and opens_right(model, tmp_path)
    else:
        assert "upgrade to 5.27" in warning
    tiny.assert_same_weights(gemcut.load(tmp_path, device="cpu"), model)


@pytest.mark.parametrize(
    ("kind", "format", "options", "changes", "said"),
    [
        ("gemma3", "int4", {}, {"intermediate_size": 72}, "72 inputs.*skip such layers"),
        ("gpt2", "int4", {}, {}, "Conv1D"),
        ("t5", "int4", {}, {"d_ff": 192}, "quantised alike.*group_size=64"),
        ("mixtral", "nvfp4", {}, {}, 'experts in nvfp4.*quantise to "int4"'),
        ("mixtral", "fp8", {}, {}, "experts in fp8.*group_size=-1"),
        ("mixtral", "int4", {"symmetric": False}, {}, "zero point.*without symmetric=False"),
        ("mixtral", "int4", {"skip": "experts"}, {}, 'some are plain.*use "fp8"'),
        ("granitemoe", "int4", {}, {}, 'only stacked and plain.*skip="experts"'),
    ],
    ids=str,
)
def test_what_stock_transformers_cannot_open_is_said(tmp_path, kind, format, options, changes, said):
    model = quantize(kind, format, options, **changes)
    assert re.search(said, save(model, tmp_path, "stock transformers"))
    assert not opens_right(model, tmp_path)


@pytest.mark.parametrize(
    ("kind", "options", "changes", "said"),
    [
        ("gpt2", {}, {}, None),
        ("llama4_text", {}, {"intermediate_size_mlp": 128}, None),
        ("mixtral", {"skip": "experts"}, {}, None),
        ("t5", {"skip": "wo"}, {}, None),
        ("mixtral", {}, {}, 'no experts in NF4.*skip="experts"'),
        ("t5", {}, {}, 'skip="wo"'),
        ("falcon", {}, {}, "FalconLinear"),
        ("llama", {}, {"intermediate_size": 96}, "96 inputs"),
    ],
    ids=str,
)
def test_what_reads_nf4(tmp_path, kind, options, changes, said):
    model = quantize(kind, "nf4", options, **changes)
    warning = save(model, tmp_path, "stock transformers")
    assert re.search(said, warning) if said else not warning
    card = (tmp_path / "README.md").read_text()
    assert re.search("vLLM cannot.*bitsandbytes", card) and "compressed-tensors" not in card
    if importlib.util.find_spec("bitsandbytes"):
        assert opens_right(model, tmp_path) == (said is None)


def test_gpt_oss_is_saved_as_it_is_published(tmp_path):
    model = quantize("gpt_oss", "mxfp4", {"skip": "self_attn"}, num_experts_per_tok=3, swiglu_limit=1.0)
    folder = tmp_path / "published"
    assert not save(model, folder, "stock transformers") + save(model, folder, "vLLM")
    assert settings(folder)["quant_method"] == "mxfp4"
    again = gemcut.load(folder, device="cpu")
    tiny.assert_same_weights(again, model)
    assert torch.equal(logits(again), logits(model))
    stock = type(model).from_pretrained(folder, quantization_config=transformers.Mxfp4Config(dequantize=True))
    assert tiny.distance(logits(stock), logits(model)) < 0.015

    model = gemcut.load(folder, device="cpu", head="fp8")
    for reader in ("stock transformers", "vLLM"):
        assert 'skip="self_attn" and a plain head' in save(model, tmp_path / "head", reader)
    assert torch.equal(logits(gemcut.load(tmp_path / "head", device="cpu")), logits(model))


@pytest.mark.parametrize("reader", ["stock transformers", "vLLM"])
def test_what_a_checkpoint_brings_that_neither_reads(tmp_path, reader):
    assert "act-order" in save(
        gemcut.load(tiny.SAMPLES / tiny.COMPRESSED, device="cpu"), tmp_path / "a", reader
    )

    with tiny.edit_tensors(tiny.saved(tmp_path / "awq", "gpt_neox")) as tensors:
        tensors["gpt_neox.layers.0.mlp.act.scales"] = torch.rand(96) + 1
    model = gemcut.load(tmp_path / "awq", "int4", device="cpu")
    assert "activation scales" in save(model, tmp_path / "b", reader)
    assert torch.equal(tiny.output(gemcut.load(tmp_path / "b", device="cpu")), tiny.output(model))


@pytest.mark.parametrize("kind", ["llama", "mixtral", "qwen2_moe"])
def test_layers_that_vllm_fuses_share_their_nvfp4_scale(tmp_path, kind, device):
    plain = build(kind)
    for number, parameter in enumerate(plain.parameters()):
        parameter.data *= 1 + number % 5
    plain.save_pretrained(tmp_path / "plain")
    loaded = gemcut.load(tmp_path / "plain", "nvfp4", device=device)
    originals = {name: weight.detach().float() for name, weight in plain.named_parameters()}
    tiny.assert_same_weights(loaded, gemcut.quantize(plain.to(device), "nvfp4"))
    for name, layer in tiny.packed(loaded).items():
        if "experts" not in name:
            assert tiny.distance(layer.dequantize().cpu(), originals[f"{name}.weight"]) < 0.11

    assert not save(loaded, tmp_path / "out", "vLLM")
    scales = {
        name: t for name, t in load_file(tmp_path / "out/model.safetensors").items() if "global" in name
    }
    pairs = ("k_proj", "q_proj"), ("v_proj", "q_proj"), ("up_proj", "gate_proj"), (".w3.", ".w1.")
    fused = [(name, name.replace(a, b)) for name in scales for a, b in pairs if a in name]
    assert len(fused) >= 3 and all(scales[a] == scales[b] for a, b in fused)


def with_small_blocks():
    model, (tensors, _) = quantize("llama", "fp8", num_key_value_heads=4), tiny.fp8(128, 128, (32, 128))
    model.model.layers[0].self_attn.o_proj = gemcut.Linear(Fp8Weight(*tensors.values(), 32, 128))
    return model


def with_layer_scales_of_their_own():
    return gemcut.quantize(quantize("llama", "nvfp4", {"skip": "k_proj"}), "nvfp4")


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (with_layer_scales_of_their_own, "under one NVFP4 layer scale.*in one call"),
        (lambda: quantize("llama", "int4", {"skip": "v_proj"}), "v_proj, which is not quantised alike"),
        (lambda: quantize("llama", "int4", intermediate_size=72), "72 inputs.*group_size=-1"),
        (lambda: quantize("llama", "fp8", num_key_value_heads=2), "64 outputs end within a block"),
        (lambda: quantize("llama", "fp8", hidden_size=192), "no whole number of blocks"),
        (lambda: quantize("gpt2", "fp8"), "would transpose"),
        (with_small_blocks, "blocks of 32 x 128"),
    ],
)
def test_what_vllm_cannot_open_is_said(tmp_path, make, said):
    assert re.search(said, save(make(), tmp_path, "vLLM"))


@pytest.mark.parametrize(("options", "strategy"), [({}, "group"), (BY_ROW, "token")])
def test_the_config_has_what_vllm_needs(tmp_path, options, strategy):
    model = quantize("mixtral", "fp8", options | {"head": True}, num_key_value_heads=4)
    assert not save(model, tmp_path, "vLLM")
    (group,) = settings(tmp_path)["config_groups"].values()
    activations = group["input_activations"]
    assert (activations["strategy"], activations["dynamic"], activations["num_bits"]) == (strategy, True, 8)
    assert group["targets"] == ["Linear", "lm_head"]
    assert "model.layers.0.block_sparse_moe.gate" in settings(tmp_path)["ignore"]


@pytest.mark.parametrize("symmetric", [None, False])
def test_experts_have_zero_points_only_on_request(tmp_path, symmetric):
    tiny.saved(tmp_path, "mixtral")
    for weights in ("stored", "random"):
        model = gemcut.load(tmp_path, "int4", device="cpu", symmetric=symmetric, weights=weights)
        for name, layer in tiny.packed(model).items():
            assert (layer.quantized().zeros is None) == (symmetric is None and "experts" in name)
