"""`load` takes `from_pretrained`'s usual arguments, with the same meanings."""

import copy
import pickle

import pytest
import tiny
import torch
import transformers

import gemcut
from gemcut.errors import ArgumentError, CheckpointError

NAME, SAMPLE = "owner/model", tiny.SAMPLES / tiny.GPTQ


def load(source, *format, **options):
    return gemcut.load(source, *format, device="cpu", **options)


def test_attn_implementation():
    ids = tiny.IDS[:1]
    assert load(SAMPLE, attn_implementation="eager")(ids, output_attentions=True).attentions
    assert not load(SAMPLE, attn_implementation="sdpa")(ids, output_attentions=True).attentions
    with pytest.raises(CheckpointError, match=r"fastest.*check `config` and `attn_implementation`"):
        load(SAMPLE, attn_implementation="fastest")


def test_a_config_replaces_the_checkpoints_own(tmp_path):
    config = transformers.AutoConfig.from_pretrained(SAMPLE, rms_norm_eps=0.5)
    config.save_pretrained(tmp_path)
    before, stored = copy.deepcopy(config), load(SAMPLE)
    for given in (config, tmp_path, str(tmp_path / "config.json")):
        model = load(SAMPLE, config=given, dtype="float32")
        assert model.model.norm.variance_epsilon == 0.5 and model.name_or_path == stored.name_or_path
        assert tiny.packed(model).keys() == tiny.packed(stored).keys()
        assert not hasattr(model.config, "quantization_config")
    assert config == before


def test_a_subfolder_of_a_folder(tmp_path):
    tiny.copy_sample(tiny.GPTQ, tmp_path / "runs")
    tiny.assert_same_weights(load(tmp_path, subfolder=f"runs/{tiny.GPTQ}/"), load(SAMPLE))


def test_the_hubs_arguments(hub, tmp_path):
    tiny.add_tokenizer(tiny.saved(tmp_path / "repository/small/v1"))
    tiny.saved(tmp_path / "repository", "qwen2")
    hub.publish(NAME, tmp_path / "repository")
    options = {"subfolder": "small/v1", "cache_dir": tmp_path / "own-cache"}
    with pytest.raises(CheckpointError, match="leave out `local_files_only`"):
        load(NAME, "int4", local_files_only=True, **options)
    assert not hub.requests

    model = load(NAME, "int4", token="hf_made_up", **options)
    tiny.assert_same_weights(model, load(tmp_path / "repository/small/v1", "int4"))
    gemcut.save(copy.deepcopy(model), tmp_path / "out")
    assert (tmp_path / "out/tokenizer.json").exists() and hub.tokens == {"Bearer hf_made_up"}
    assert not list(tmp_path.glob("hub-cache/models--*"))
    assert b"hf_made_up" not in pickle.dumps(model) and "hf_made_up" not in repr(vars(model))

    hub.requests.clear()
    assert torch.equal(tiny.output(load(NAME, "int4", local_files_only=True, **options)), tiny.output(model))
    assert not hub.requests


@pytest.mark.parametrize(
    "wrong",
    [
        {"config": {"hidden_size": 64}},
        {"config": SAMPLE / "model.safetensors"},
        {"attn_implementation": 2},
        {"subfolder": "../other"},
        {"subfolder": None},
        {"cache_dir": 3},
        {"token": b"secret"},
    ],
    ids=lambda wrong: next(iter(wrong)),
)
def test_a_wrong_argument_is_named(wrong):
    with pytest.raises(ArgumentError, match=next(iter(wrong))):
        load(SAMPLE, **wrong)
