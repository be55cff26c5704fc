import copy
import gc
import pickle
import textwrap
import weakref

import pytest
import tiny
import torch
import transformers
from transformers import AutoModelForCausalLM

import gemcut
from gemcut.checkpoints import StoredTensor
from gemcut.errors import ArgumentError, CheckpointError, SlowPathError
from gemcut.models.quantizing import selection

KINDS = [kind for kind in tiny.ARCHITECTURES if kind != "gpt_oss"]


def load(folder, *arguments, **options):
    return gemcut.load(folder, *arguments, device="cpu", **options)


@pytest.mark.parametrize("kind", tiny.ARCHITECTURES)
def test_plain_checkpoint_is_what_transformers_loads(tmp_path, kind):
    tiny.saved(tmp_path, kind, torch.bfloat16)
    model, stock = load(tmp_path), AutoModelForCausalLM.from_pretrained(tmp_path)
    assert (
        type(model).__name__ == type(stock).__name__ and isinstance(model, type(stock)) and not model.training
    )
    for tensors in (torch.nn.Module.named_parameters, torch.nn.Module.named_buffers):
        torch.testing.assert_close(dict(tensors(model)), dict(tensors(stock)), rtol=0, atol=0)
    assert torch.equal(tiny.output(model), tiny.output(stock))


@pytest.mark.parametrize("kind", KINDS)
def test_quantising_while_loading_equals_quantising_afterwards(tmp_path, kind):
    stock = AutoModelForCausalLM.from_pretrained(tiny.saved(tmp_path, kind))
    plain = tiny.output(stock)
    model = load(tmp_path, "fp8", strict=True)
    assert 0 < tiny.distance(tiny.output(model), plain) < 0.15
    tiny.assert_same_weights(model, gemcut.quantize(stock, "fp8"))
    assert type(model.get_output_embeddings()) is torch.nn.Linear


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "gpt2"])
def test_stored_weights_reach_their_layers_in_any_architecture(tmp_path, kind):
    def wanted(layer):
        return not layer.endswith(("embed_tokens", "embed_in", "embeddings", "wte", "gate"))

    weights, reference = tiny.quantize_folder(
        tiny.saved(tmp_path, kind), tiny.GPTQ_SETTINGS, lambda _, n, k: tiny.gptq(n, k, shuffled=True), wanted
    )
    model = load(tmp_path, strict=True)
    assert len(tiny.packed(model)) == len(weights)
    assert tiny.distance(tiny.output(model), tiny.output(reference)) < 1e-5


def test_conv1d_is_stored_as_outputs_by_inputs(tmp_path):
    def pack(layer, k, n):
        tensors, weight = tiny.gptq(n, k)
        return tensors, weight.T

    folder = tiny.saved(tmp_path, "gpt2")
    _, reference = tiny.quantize_folder(folder, tiny.GPTQ_SETTINGS, pack, lambda layer: ".c_" in layer)
    with tiny.edit_tensors(folder) as tensors:  # as the first GPT-2 files are: no prefix, and with masks
        for name in list(tensors):
            tensors[name.removeprefix("transformer.")] = tensors.pop(name)
        tensors["h.0.attn.bias"] = torch.ones(1, 1, 64, 64).tril()
        tensors["h.0.attn.masked_bias"] = torch.tensor(-1e4)
    assert tiny.distance(tiny.output(load(folder)), tiny.output(reference)) < 1e-5


@pytest.mark.filterwarnings("ignore:gemcut can load")
@pytest.mark.parametrize(
    ("quantization", "pack"),
    [
        (tiny.GPTQ_SETTINGS, lambda _, n, k: tiny.gptq(n, k, shuffled=True)),
        (tiny.NVFP4_SETTINGS, lambda _, n, k: tiny.modelopt_nvfp4(n, k)),
        ({"quant_method": "fp8"}, lambda _, n, k: tiny.fp8(n, k, (n, k))),
        (
            {"quant_method": "fp8", "weight_block_size": [128, 128]},
            lambda _, n, k: tiny.fp8(n, k, (128, 128)),
        ),
    ],
    ids=["int4", "nvfp4", "fp8-tensor", "fp8-block"],
)
def test_projections_that_are_stored_fused_are_split_packed(tmp_path, quantization, pack):
    sizes = {"hidden_size": 192, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 3}
    config = transformers.NomicBertConfig(vocab_size=64, head_dim=64, **sizes)
    transformers.NomicBertModel(config).save_pretrained(tmp_path / "fused")
    weights, reference = tiny.quantize_folder(
        tmp_path / "fused", quantization, pack, lambda name: "Wqkv" in name
    )
    model = load(tmp_path / "fused", strict=True)
    parts = [layer.dequantize() for layer in tiny.packed(model).values()]
    assert len(parts) == 3 and torch.equal(torch.cat(parts), *weights.values())
    assert tiny.distance(tiny.output(model), tiny.output(reference)) < 1e-5
    gemcut.save(model, tmp_path / "split")
    tiny.assert_same_weights(load(tmp_path / "split"), model)


def test_model_within_a_model(tmp_path):
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config={"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4, **vision},
        text_config={"model_type": "llama", **tiny.ARCHITECTURES["llama"]},
        image_token_id=63,
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained(tmp_path / "theirs")
    weights, reference = tiny.quantize_folder(
        tmp_path / "theirs", {"quant_method": "awq", "group_size": 32}, lambda _, n, k: tiny.awq(n, k)
    )
    model = load(tmp_path / "theirs")
    assert weights.keys() != tiny.packed(model).keys()  # transformers renames them
    assert tiny.distance(tiny.output(model), tiny.output(reference)) < 1e-5
    gemcut.save(model, tmp_path / "ours")
    tiny.assert_same_weights(load(tmp_path / "ours"), model)


def test_encoder_and_decoder_keep_what_must_stay_in_float32(tmp_path):
    config = transformers.T5Config(vocab_size=64, d_model=64, d_kv=16, d_ff=64, num_layers=1, num_heads=4)
    stock = transformers.T5ForConditionalGeneration(config).eval()
    stock.save_pretrained(tmp_path)
    model = load(tmp_path, "fp8", dtype=torch.float16)
    assert model.encoder.block[0].layer[1].DenseReluDense.wo.weight.dtype == torch.float32
    assert model.encoder.embed_tokens.weight is model.decoder.embed_tokens.weight
    with torch.no_grad():
        ours, theirs = (one(tiny.IDS, decoder_input_ids=tiny.IDS).logits.float() for one in (model, stock))
    assert tiny.distance(ours, theirs) < 0.1


def test_table_that_is_computed_need_not_be_stored(tmp_path):
    sizes = {
        "d_model": 32,
        "encoder_layers": 1,
        "decoder_layers": 1,
        "encoder_ffn_dim": 32,
        "decoder_ffn_dim": 32,
    }
    config = transformers.MarianConfig(vocab_size=64, pad_token_id=0, decoder_start_token_id=0, **sizes)
    stock = transformers.MarianMTModel(config)
    stock.save_pretrained(tmp_path)
    with tiny.edit_tensors(tmp_path) as tensors:
        assert not any("embed_positions" in name for name in tensors)
    torch.testing.assert_close(load(tmp_path).state_dict(), stock.state_dict(), rtol=0, atol=0)


def test_quantised_embedding_is_expanded_and_reported(tmp_path):
    folder, pack = tiny.saved(tmp_path, "qwen2"), lambda _, n, k: tiny.gptq(n, k)
    _, reference = tiny.quantize_folder(folder, tiny.GPTQ_SETTINGS, pack, lambda layer: True)
    with pytest.warns(gemcut.SlowPathWarning, match="embed_tokens.*Embedding is not a linear layer"):
        model = load(folder)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert tiny.distance(tiny.output(model), tiny.output(reference)) < 1e-5


def test_experts_of_an_unknown_layout_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "can_unstack", lambda module: False)
    tiny.saved(tmp_path, "gpt_oss")
    with pytest.warns(gemcut.SlowPathWarning, match=r"mlp\.experts and 1 more are not packed"):
        model = load(tmp_path, "int4")
    assert [layer.name for layer in gemcut.explain(model).layers if layer.slow] == [
        f"model.layers.{number}.mlp.experts" for number in range(2)
    ]
    with pytest.raises(SlowPathError, match="GptOssExperts"):
        load(tmp_path, "int4", strict=True)


def test_missing_expert(tmp_path):
    with tiny.edit_tensors(tiny.saved(tmp_path, "mixtral")) as tensors:
        del tensors["model.layers.1.block_sparse_moe.experts.1.w3.weight"]
    with pytest.raises(CheckpointError, match=r"layers\.1\.mlp\.experts\.gate_up_proj"):
        load(tmp_path, "int4")


def test_tied_head(tmp_path):
    tiny.saved(tmp_path, "qwen2")
    model = load(tmp_path, "int4")
    table = model.model.embed_tokens.weight
    assert model.lm_head.weight is table

    with_head = load(tmp_path, "int4", head=True)
    with_head.tie_weights()
    assert torch.equal(with_head.model.embed_tokens.weight, table)
    assert 0 < tiny.distance(with_head.lm_head.dequantize(), table.detach()) < 0.15

    for factor in (1, 2):  # stored as well: tied if it is the same, and kept if it is not
        with tiny.edit_tensors(tmp_path) as tensors:
            tensors["lm_head.weight"] = table.detach() * factor
        model = load(tmp_path)
        model.tie_weights()
        assert (model.lm_head.weight is model.model.embed_tokens.weight) == (factor == 1)
        assert torch.equal(model.lm_head.weight, table * factor)


def test_options_reach_the_layers(tmp_path):
    tiny.saved(tmp_path, dtype=torch.bfloat16)
    default = load(tmp_path, "int4").model.layers[0].mlp.up_proj.quantized()
    assert default.zeros is not None and default.group_size == 64

    model = load(
        tmp_path, "int4", group_size=32, symmetric=True, skip=["layers.1", "*_attn"], dtype="float16"
    )
    assert set(tiny.packed(model)) == {f"model.layers.0.mlp.{name}_proj" for name in ("gate", "up", "down")}
    chosen = model.model.layers[0].mlp.up_proj.quantized()
    assert chosen.zeros is None and chosen.group_size == 32
    assert model.dtype == torch.float16 and model.model.rotary_emb.inv_freq.dtype == torch.float32


def test_dtype_comes_from_the_tensors_if_the_config_has_none(tmp_path):
    with tiny.edit_json(tiny.saved(tmp_path, dtype=torch.float16) / "config.json") as config:
        del config["dtype"]
    assert load(tmp_path).dtype == torch.float16


def test_weight_that_cannot_be_kept(tmp_path):
    with tiny.edit_tensors(tiny.saved(tmp_path, dtype=torch.bfloat16)) as tensors:
        tensors["model.norm.weight"][3] = 1e6
        tensors["model.layers.1.mlp.up_proj.weight"][0, 0] = float("nan")
    with pytest.raises(CheckpointError, match=r"model\.norm\.weight.*too large for float16"):
        load(tmp_path, dtype=torch.float16)
    with pytest.raises(CheckpointError, match=r"model\.safetensors.*layers\.1\.mlp\.up_proj.*NaN"):
        load(tmp_path, "int4")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"format": "int3"}, "unknown format"),
        ({"format": "fp8"}, "already quantised"),
        ({"format": "int4", "group_size": 64}, "already quantised"),
        ({"format": "fp8", "symmetric": False}, "no zero points"),
        ({"group_size": 64}, "give a `format`"),
        ({"dtype": torch.int8}, "dtype must be"),
        ({"device": "auto"}, "device must be"),
        ({"device": "cuda:99"}, "no device cuda:99"),
        ({"revision": "main"}, "no revisions"),
    ],
)
def test_wrong_argument(options, cause):
    with pytest.raises(ArgumentError, match=cause):
        gemcut.load(tiny.SAMPLES / tiny.GPTQ, **options)


def test_wrong_path(tmp_path):
    with pytest.raises(CheckpointError, match="there is no folder"):
        gemcut.load(tmp_path / "absent")
    with pytest.raises(CheckpointError, match="is a file"):
        gemcut.load(tiny.SAMPLES / tiny.GPTQ / "model.safetensors")


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_model_stands_on_its_own(tmp_path, kind):
    model = load(tiny.saved(tmp_path, kind), "int4")
    expected = tiny.output(model)
    file = tmp_path / "model.safetensors"
    file.write_bytes(bytes(file.stat().st_size))
    for same in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(tiny.output(same), expected)
    assert model.generate(tiny.IDS, max_new_tokens=3, min_new_tokens=3).shape == (2, 9)


def test_plain_weights_are_let_go_one_layer_at_a_time(tmp_path, monkeypatch):
    read, matrices, most = StoredTensor.read, [], 0

    def counting(self, *arguments, **options):
        nonlocal most
        tensor = read(self, *arguments, **options)
        if self.name.endswith("proj.weight"):
            matrices.append(weakref.ref(tensor.untyped_storage()))
            most = max(most, sum(alive() is not None for alive in matrices))
        return tensor

    monkeypatch.setattr(StoredTensor, "read", counting)
    gc.disable()
    try:
        load(tiny.saved(tmp_path), "int4")
    finally:
        gc.enable()
    assert (len(matrices), most) == (14, 1)


def test_code_in_a_checkpoint_runs_only_if_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    (tmp_path / "modules").mkdir()
    folder, witness = tiny.saved(tmp_path / "custom"), tmp_path / "it_ran"
    code = f"""
        from transformers import LlamaConfig, LlamaForCausalLM
        open({str(witness)!r}, "w").close()
        class OwnConfig(LlamaConfig):
            model_type = "own"
        class OwnModel(LlamaForCausalLM):
            config_class = OwnConfig
    """
    (folder / "own.py").write_text(textwrap.dedent(code))
    with tiny.edit_json(folder / "config.json") as config:
        config["model_type"] = "own"
        config["auto_map"] = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    with pytest.raises(CheckpointError, match="trust_remote_code"):
        load(folder, "int4")
    assert not witness.exists()

    model = load(folder, "int4", trust_remote_code=True)
    assert type(model).__name__ == "OwnModel"
    gemcut.save(model, tmp_path / "saved")
    tiny.assert_same_weights(load(tmp_path / "saved", trust_remote_code=True), model)


def test_weights_stay_packed_and_every_layer_has_its_kernel_listed(tmp_path, device):
    folder = tiny.saved(tmp_path, dtype=torch.bfloat16, hidden_size=1024, intermediate_size=256)
    quantization = tiny.GPTQ_SETTINGS | {"group_size": 128}
    weights, _ = tiny.quantize_folder(folder, quantization, lambda _, n, k: tiny.gptq(n, k, 128))
    model = gemcut.load(folder, device=device, strict=True)
    report = {layer.name: layer for layer in gemcut.explain(model, rows=1).layers}
    assert report.keys() == {*weights, "lm_head"}
    for name, weight in weights.items():
        assert report[name].kernel == {"cpu": "cpu", "cuda": "decode"}[device]
        assert report[name].bytes < 0.55 * weight.numel()
    assert all(tensor.device.type == device for tensor in (*model.parameters(), *model.buffers()))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["gpt2", "mixtral"])
def test_gpu_agrees_with_the_cpu_path(tmp_path, kind):
    # With every expert chosen, no rounding error can change the choice.
    tiny.saved(tmp_path, kind, torch.float16, **({"num_experts_per_tok": 3} if kind == "mixtral" else {}))
    model = gemcut.load(tmp_path, "int4", strict=True)
    assert model.device.type == "cuda"
    assert tiny.distance(tiny.output(model), tiny.output(copy.deepcopy(model).cpu().float())) < 1e-2
    assert model.generate(tiny.IDS.cuda(), max_new_tokens=8, min_new_tokens=8).shape == (2, 14)


@pytest.mark.gpu
@pytest.mark.hub
def test_pythia_generates_on_the_gpu_as_on_the_cpu():
    name = "EleutherAI/pythia-14m"
    model = gemcut.load(name, "int4", device="cuda", dtype=torch.float16, strict=True)
    assert {layer.kernel for layer in gemcut.explain(model).layers if layer.format.startswith("int4")} == {
        "decode"
    }
    prompt = transformers.AutoTokenizer.from_pretrained(name)("The sky is", return_tensors="pt").to("cuda")
    tokens = model.generate(**prompt, max_new_tokens=12, min_new_tokens=12, do_sample=False)
    assert tokens.shape == (1, 15)

    on_cpu, errors = copy.deepcopy(model).cpu().float(), {}

    def compare(layer, inputs, y):
        expected = on_cpu.get_submodule(layer.name)(inputs[0].cpu().float())
        errors[layer.name] = tiny.distance(y.cpu().float(), expected)

    for layer in tiny.packed(model).values():
        layer.register_forward_hook(compare)
    ours, exact = tiny.output(model, tokens)[0], tiny.output(on_cpu, tokens)[0]
    assert len(errors) == 24 and max(errors.values()) < 1e-3

    # This model magnifies rounding: on the CPU too, float16 moves its logits by about 3%.
    rounded = tiny.output(copy.deepcopy(on_cpu).half(), tokens)[0]
    assert tiny.distance(ours, exact) < min(0.1, 3 * tiny.distance(rounded, exact))
    ranks = (exact[2:-1] > exact[2:-1].gather(1, tokens[0, 3:, None].cpu())).sum(1)
    assert ranks.max() < 5  # the CPU path finds every generated token among its likeliest


@pytest.mark.gpu
def test_peak_gpu_memory_stays_near_the_loaded_models(tmp_path):
    def measure(*arguments):
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        model = gemcut.load(*arguments, device="cuda")
        return model, torch.cuda.max_memory_allocated() - before, torch.cuda.memory_allocated() - before

    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 16, "vocab_size": 16384}
    with torch.device("cuda"):
        plain = tiny.model(dtype=torch.bfloat16, **sizes)
    plain.save_pretrained(tmp_path / "plain")
    model, peak, final = measure(tmp_path / "plain", "int4")
    assert final < 0.5 * gemcut.explain(plain).weight_bytes
    assert peak < 1.15 * final

    gemcut.save(model, tmp_path / "packed")
    _, peak, final = measure(tmp_path / "packed")
    assert peak < 1.15 * final
