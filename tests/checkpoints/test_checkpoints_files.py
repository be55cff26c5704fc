"""Files as people keep them load the same. Files that are wrong are refused, with the cause."""

import copy
import json
from functools import cache, reduce

import pytest
import tiny
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from tiny import AWQ, BLOCK_FP8, COMPRESSED, GPTQ, MODELOPT

import gemcut
from gemcut.errors import CheckpointError
from gemcut.models.loading import limits

PRODUCERS = [GPTQ, AWQ, COMPRESSED, BLOCK_FP8, MODELOPT]
LAYER = "model.layers.0.mlp.up_proj"
INDEX = "model.safetensors.index.json"


def load(folder):
    return gemcut.load(folder, device="cpu")


@cache
def original(name):
    return load(tiny.SAMPLES / name)


def assert_refused(folder, *words):
    with pytest.raises(CheckpointError) as caught:
        load(folder)
    assert all(word in str(caught.value) for word in (folder.name, *words)), caught.value
    return str(caught.value)


def shard(folder):
    """Deals the tensors out in turn, so that every layer is spread over the shards."""
    tensors = load_file(folder / "model.safetensors")
    places = {name: f"part-{number % 3}.safetensors" for number, name in enumerate(sorted(tensors))}
    for file in set(places.values()):
        save_file({name: tensors[name] for name in places if places[name] == file}, folder / file)
    (folder / "model.safetensors").unlink()
    (folder / INDEX).write_text(json.dumps({"weight_map": places}))
    return folder


@pytest.mark.parametrize("name", PRODUCERS)
def test_shards(tmp_path, name):
    tiny.assert_same_weights(load(shard(tiny.copy_sample(name, tmp_path))), original(name))


@pytest.mark.parametrize("name", [GPTQ, MODELOPT])
def test_settings_in_a_file_of_their_own(tmp_path, name):
    folder = tiny.copy_sample(name, tmp_path)
    with tiny.edit_json(folder / "config.json") as config:
        del config["quantization_config"]
    if name == GPTQ:
        (folder / "model.safetensors").rename(folder / "gptq_model-4bit-32g.safetensors")
    tiny.assert_same_weights(load(folder), original(name))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", PRODUCERS)
def test_configs_as_windows_saves_them_and_in_capitals(tmp_path, name, encoding):
    folder = shard(tiny.copy_sample(name, tmp_path))
    (folder / "generation_config.json").write_text('{"top_k": 7, "do_sample": true}')
    with tiny.edit_json(folder / "config.json") as config:
        quantization = config.pop("quantization_config")
        config["Quantization_Config"] = {
            key.upper(): value.upper() if isinstance(value, str) else value
            for key, value in quantization.items()
        }
    for file in folder.glob("*.json"):
        text = json.dumps(json.loads(file.read_text()), indent="\t")
        file.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    model = load(folder)
    tiny.assert_same_weights(model, original(name))
    assert model.generation_config.top_k == 7


@pytest.mark.parametrize("name", PRODUCERS)
def test_every_tensor_is_needed_and_must_have_its_shape(tmp_path, name):
    folder = tiny.copy_sample(name, tmp_path)
    whole = load_file(tiny.SAMPLES / name / "model.safetensors")
    keys = [key for key in whole if key.startswith(LAYER) and not key.endswith("input_scale")]
    for key in [*keys, "model.norm.weight", "lm_head.weight"]:
        doubled = torch.cat([torch.atleast_1d(whole[key])] * 2)
        faulty = [whole | {key: doubled}, {other: whole[other] for other in whole if other != key}]
        for tensors in faulty[: 1 if key.endswith(".g_idx") else 2]:  # without desc_act, g_idx says nothing
            save_file(tensors, folder / "model.safetensors")
            assert_refused(folder, key.rpartition(".")[0])


@pytest.mark.parametrize(
    ("name", "key", "tensor", "cause"),
    [
        (GPTQ, "model.layers.1.mlp.up_proj.weight", torch.ones(2, 2), "left over"),
        (GPTQ, f"{LAYER}.bias", torch.ones(256), "left over"),
        (GPTQ, f"{LAYER}.weight", torch.ones(256, 128), "both quantised and plain"),
        (MODELOPT, f"{LAYER}.pre_quant_scale", torch.ones(256), "left over"),
    ],
)
def test_tensor_with_no_place(tmp_path, name, key, tensor, cause):
    folder = tiny.copy_sample(name, tmp_path)
    with tiny.edit_tensors(folder) as tensors:
        tensors[key] = tensor
    assert_refused(folder, "model.safetensors", key.rpartition(".")[0], cause)


@pytest.mark.parametrize(
    ("name", "part", "value"),
    [
        (GPTQ, "scales", float("nan")),
        (GPTQ, "g_idx", 4),
        (COMPRESSED, "weight_g_idx", -1),
        (COMPRESSED, "weight_shape", 2**40),
        (BLOCK_FP8, "weight_scale_inv", float("inf")),
        (BLOCK_FP8, "weight", float("nan")),
        (MODELOPT, "weight_scale_2", float("nan")),
    ],
)
def test_impossible_value(tmp_path, name, part, value):
    folder = tiny.copy_sample(name, tmp_path)
    with tiny.edit_tensors(folder) as tensors:
        tensors[f"{LAYER}.{part}"].view(-1)[0] = value
    assert_refused(folder, "model.safetensors", LAYER)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        (GPTQ, {"quant_method": "hqq"}, "'hqq', which gemcut does not support"),
        (GPTQ, {"bits": 3}, "bits is 3"),
        (GPTQ, {"bits": "4"}, "bits should be a whole number"),
        (GPTQ, {"BITS": 8}, "bits is given twice"),
        (GPTQ, {"group_size": 0}, "group_size is 0"),
        (GPTQ, {"group_size": 64}, "group or block size"),
        (GPTQ, {"format": "gptq_v2"}, "disagree"),
        (GPTQ, {"format": "marlin"}, "'marlin'"),
        (GPTQ, {"rotation": "hadamard"}, "rotation is 'hadamard', so the model must rotate"),
        (GPTQ, {"dynamic": {".*up_proj": {"rotation": "random"}}}, "up_proj.rotation"),
        (GPTQ, {"adapter": {"name": "lora"}}, "EoRA"),
        (GPTQ, {"is_marlin_format": True}, "Marlin"),
        (GPTQ, {"quant_method": "auto-round", "rotation_config": {"block_size": 32}}, "rotation_config"),
        (GPTQ, {"dynamic": {"(": {}}}, "unusable pattern"),
        (GPTQ, {"dynamic": {"(?aL)x": {}}}, "unusable pattern"),
        (GPTQ, {"dynamic": {"((a{999}){999}){999}": {}}}, "repeats are too large"),
        (GPTQ, {"dynamic": {"(" * 40 + "a" + ")+" * 40: {}}}, "repeats are too large"),
        (AWQ, {"version": "gemv"}, "'gemv'"),
        (AWQ, {"bits": 8}, "bits is 8"),
        (AWQ, {"quant_method": "gptq", "version": None, "zero_point": None}, "layer"),
        (AWQ, {"quant_method": None}, "quant_method is missing"),
        (BLOCK_FP8, {"weight_block_size": [64, 64]}, "group or block size"),
        (BLOCK_FP8, {"fmt": "e5m2"}, "'e5m2'"),
        (BLOCK_FP8, {"expert_dtype": "fp4"}, "'fp4'"),
        (BLOCK_FP8, {"weight_scale_semantics": "log"}, "'log'"),
        (AWQ, {"backend": "llm-awq"}, "'llm-awq'"),
        (COMPRESSED, {"moe_sparsity_config": {"method": "prune"}}, "different numbers of experts"),
        (COMPRESSED, {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (
            COMPRESSED,
            {"transform_config": {"config_groups": {"u": {"apply": [{"location": "input"}]}}}},
            "'input'",
        ),
        (MODELOPT, {"quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
    ],
)
def test_setting_that_is_unsupported_or_contradicts_the_tensors(tmp_path, name, change, cause):
    folder = tiny.copy_sample(name, tmp_path)
    with tiny.edit_json(folder / "config.json") as config:
        config["quantization_config"].update(change)
    assert "fetch" not in assert_refused(folder, cause)  # the files are not damaged


@pytest.mark.parametrize("name", PRODUCERS)
def test_an_unknown_key_is_refused_by_name_wherever_it_is_set(tmp_path, name):
    folder = tiny.copy_sample(name, tmp_path)
    paths = [(), ("config_groups", "group_0"), ("config_groups", "group_0", "weights")]
    for path in paths[: 3 if name == COMPRESSED else 1]:
        for value in (0.5, None):
            with tiny.edit_json(folder / "config.json") as config:
                reduce(dict.get, path, config["quantization_config"])["smoothing"] = value
            if value:
                assert_refused(folder, ".".join((*path, "smoothing is 0.5")))
    tiny.assert_same_weights(load(folder), original(name))


def test_a_rotation_that_only_gptqmodels_own_file_names(tmp_path):
    folder = tiny.copy_sample(GPTQ, tmp_path)
    with tiny.edit_json(folder / "quantize_config.json") as config:
        config["rotation"] = "hadamard"
    assert_refused(folder, "quantize_config.json: rotation")


@pytest.mark.parametrize(
    ("name", "change"),
    [
        (GPTQ, {"dynamic": {"-:.*up_proj": {}}}),
        (GPTQ, {"dynamic": {".*up_proj": {"bits": 8}}}),
        (GPTQ, {"group_size": 128, "dynamic": {r"renamed\..*": {"group_size": 32}}}),
        (AWQ, {"group_size": 32, "dynamic": {".*proj": {"group_size": 128}}}),
        (COMPRESSED, {"ignore": ["re:.*up_proj"]}),
    ],
)
def test_the_tensors_overrule_a_pattern(tmp_path, name, change):
    folder = tiny.copy_sample(name, tmp_path)
    with tiny.edit_json(folder / "config.json") as config:
        config["quantization_config"].update(change)
    tiny.assert_same_weights(load(folder), original(name))


def test_the_weights_file_that_the_config_names(tmp_path):
    folder = tiny.copy_sample(AWQ, tmp_path)
    (folder / "model.safetensors").rename(folder / "chosen.safetensors")
    (folder / "model.safetensors").write_bytes(b"another tool's")
    with tiny.edit_json(folder / "config.json") as config:
        config["transformers_weights"] = "chosen.safetensors"
    tiny.assert_same_weights(load(folder), original(AWQ))


@pytest.mark.parametrize("name", [AWQ, COMPRESSED, BLOCK_FP8])
def test_quantised_tensors_without_their_settings(tmp_path, name):
    folder = tiny.copy_sample(name, tmp_path)
    with tiny.edit_json(folder / "config.json") as config:
        del config["quantization_config"]
    assert_refused(folder, "restore", "quantization_config")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"num_hidden_layers": 10**9}, "over the limit of 1024"),
        ({"num_hidden_layers": 2}, "missing"),
        ({"num_labels": 10**10}, "over the limit"),
        ({"num_labels": 10**6}, "no stored tensor is of that size"),
        ({"text_config": {"num_experts": 10**6}}, "no stored tensor is of that size"),
        ({"num_hidden_layers": 1000}, "weight tensors"),
        ({"vocab_size": 10**12}, "the model needs [1000000000000, 128]"),
        ({"intermediate_size": 10**30}, "cannot build"),
        ({"head_dim": 10**10}, "position tables"),
        ({"hidden_size": "wide"}, "cannot build"),
        ({"model_type": "lama"}, "does not know the model_type 'lama'"),
    ],
)
def test_absurd_config(tmp_path, change, cause):
    folder = tiny.copy_sample(GPTQ, tmp_path)
    with tiny.edit_json(folder / "config.json") as config:
        config.update(change)
    assert_refused(folder, cause)


def test_a_large_count_is_believed_if_the_files_bear_it_out(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TRUSTED_COUNT", 4)
    config = transformers.LlamaConfig(**tiny.ARCHITECTURES["llama"], num_labels=7)
    transformers.LlamaForSequenceClassification(config).save_pretrained(tmp_path)
    with tiny.edit_json(tmp_path / "config.json") as values:
        del values["id2label"], values["label2id"]
        values["num_labels"] = 7
    assert load(tmp_path).score.out_features == 7


@pytest.mark.parametrize(("count", "cause"), [(30_000, "lacks most of its"), (60_000, "weight tensors")])
def test_experts_that_are_not_stored_are_not_built(tmp_path, count, cause):
    gemcut.save(gemcut.quantize(tiny.model("mixtral"), "fp8", group_size=-1), tmp_path)
    with tiny.edit_json(tmp_path / "config.json") as config:
        config["num_local_experts"] = count
    assert_refused(tmp_path, cause)


def places_in(values, path=()):
    items = (
        values.items() if isinstance(values, dict) else enumerate(values) if isinstance(values, list) else ()
    )
    return [place for key, value in items for place in [(*path, key), *places_in(value, (*path, key))]]


@pytest.mark.parametrize("name", PRODUCERS)
def test_any_wrong_setting_is_refused_or_changes_nothing(tmp_path, name):
    folder = tiny.copy_sample(name, tmp_path)
    whole = json.loads((folder / "config.json").read_text())
    places = [
        place for place in places_in(whole) if place[0] == "quantization_config" and "meta" not in place
    ]
    values = [None, True, False, -1, 0, 7, 10**30, 1.5, "", "x", [], [0], [[]], {}, {"a": 1}]

    @settings(max_examples=40)
    @given(st.sampled_from(places), st.sampled_from(values))
    def check(place, value):
        config = owner = copy.deepcopy(whole)
        for key in place[:-1]:
            owner = owner[key]
        owner[place[-1]] = value
        (folder / "config.json").write_text(json.dumps(config))
        try:
            model = load(folder)
        except CheckpointError:
            return
        tiny.assert_same_weights(model, original(name))

    check()


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        ("part-1.safetensors", lambda data: data[:-1], "truncated"),
        ("part-1.safetensors", lambda data: b"", "truncated"),
        ("part-1.safetensors", lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("part-1.safetensors", None, "missing"),
        (INDEX, lambda data: b"{}", "weight_map"),
        (INDEX, lambda data: data.replace(b"model.norm", b"model.nrom"), "lacks it"),
        (INDEX, None, "has no model.safetensors"),
        ("config.json", lambda data: data[:-9], "not valid JSON"),
        ("config.json", lambda data: b"[" * 100_000, "not valid JSON"),
        ("config.json", lambda data: b"[]", "JSON object"),
        ("config.json", lambda data: b'{"vocab_size": 1,' + data[1:], "twice"),
        ("config.json", None, "has no"),
    ],
)
def test_damaged_file(tmp_path, file, damage, cause):
    folder = shard(tiny.copy_sample(GPTQ, tmp_path))
    data = (folder / file).read_bytes()
    (folder / file).unlink()
    if damage:
        (folder / file).write_bytes(damage(data))
    assert_refused(folder, file, cause)


@pytest.mark.parametrize("way_out", ["../{name}", "sub/../../{name}", "..\\{name}", "{parent}/{name}"])
def test_index_cannot_point_outside_its_folder(tmp_path, way_out):
    folder, name = shard(tiny.copy_sample(GPTQ, tmp_path)), "part-0.safetensors"
    (folder / name).rename(tmp_path / name)
    with tiny.edit_json(folder / INDEX) as index:
        outside = way_out.format(parent=tmp_path, name=name)
        index["weight_map"] = {
            key: outside if file == name else file for key, file in index["weight_map"].items()
        }
    assert_refused(folder, "points outside")


def test_pickle_is_not_opened(tmp_path):
    folder = tiny.copy_sample(GPTQ, tmp_path)
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert_refused(folder, "pickle")
