"""transformers' own methods on a quantised model: `save_pretrained` and `num_parameters`."""

import copy
import gc
import pickle
import weakref

import pytest
import tiny
import torch

import gemcut
from gemcut.errors import ArgumentError, CheckpointError


@pytest.fixture
def load(tmp_path):
    tiny.add_tokenizer(tiny.saved(tmp_path / "plain"), chat_template="{{ messages }}")
    return lambda source="plain", *format: gemcut.load(tmp_path / source, *format, device="cpu")


def files(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("exists", [False, True])
def test_save_pretrained_writes_what_save_writes(tmp_path, monkeypatch, load, exists):
    gemcut.save(load("plain", "int4"), tmp_path / "by-save")
    if exists:
        (tmp_path / "out").mkdir()
        monkeypatch.chdir(tmp_path / "out")  # so that it cannot be replaced as a whole
    load("plain", "int4").save_pretrained(tmp_path / "out")  # the model is freed before this runs
    assert files(tmp_path / "out") == files(tmp_path / "by-save")
    assert {path.name for path in (tmp_path / "out").iterdir()} == files(tmp_path / "out").keys()


def test_save_pretrained_replaces_only_the_weights_and_configs(tmp_path, load):
    out, model = tmp_path / "out", load("plain", "fp8")
    tiny.model("qwen2").save_pretrained(out, max_shard_size=100_000)
    tiny.add_tokenizer(out)
    (out / "checkpoint-1").mkdir()
    (out / "checkpoint-1/model.safetensors").write_text("kept")
    kept = {name: data for name, data in files(out).items() if name.startswith(("tokenizer", "checkpoint"))}
    with pytest.warns(UserWarning, match=f"gemcut can load {out}, but vLLM"):  # its layers are too small
        model.save_pretrained(out, state_dict=model.state_dict(), max_shard_size="1GB")
    assert kept.items() <= files(out).items() and not (out / "chat_template.jinja").exists()
    assert [file.name for file in out.glob("model*")] == ["model.safetensors"]
    tiny.assert_same_weights(load("out"), model)


def test_save_pretrained_refuses_what_it_cannot_do(tmp_path, load):
    model, out = load("plain", "int4"), tmp_path / "out"
    other = model.state_dict() | {"model.norm.weight": torch.zeros(64)}
    for options, words in [
        ({"state_dict": other}, r"differs from them at model\.norm\.weight"),
        ({"variant": "fp16"}, "variant"),
        ({"push_to_hub": True}, r"model\.push_to_hub"),
    ]:
        with pytest.raises(ArgumentError, match=words):
            model.save_pretrained(out, **options)
    model.save_pretrained(out, is_main_process=False)
    assert not out.exists()
    with pytest.raises(CheckpointError, match="is a file"):
        model.save_pretrained(tmp_path / "plain/config.json")


@pytest.mark.parametrize("kind", ["qwen2", "gpt2", "mixtral"])
def test_num_parameters_counts_packed_weights(kind):
    plain = tiny.model(kind)
    model = gemcut.quantize(copy.deepcopy(plain), "int4")
    assert model.base_model.num_parameters() == plain.base_model.num_parameters()
    assert model.num_parameters(exclude_embeddings=True) == plain.num_parameters(exclude_embeddings=True)
    assert model.num_parameters(only_trainable=True) == sum(map(torch.numel, model.parameters()))
    counts = copy.deepcopy(model).num_parameters(), pickle.loads(pickle.dumps(model)).num_parameters()
    assert counts == (plain.num_parameters(),) * 2


def test_a_deleted_model_is_freed_at_once(load):
    model = load("plain", "int4")
    layer = weakref.ref(model.model.layers[0].self_attn.q_proj)
    gc.collect()
    gc.disable()
    try:
        del model
        assert layer() is None
    finally:
        gc.enable()
