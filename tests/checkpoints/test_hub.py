"""Checkpoints on the hub: a download that fails is an error, and what is cached loads without the hub."""

import shutil
import warnings

import pytest
import tiny
import transformers
from huggingface_hub import constants, snapshot_download

import gemcut
from gemcut.errors import CheckpointError

NAME = "owner/model"


def load(**options):
    return gemcut.load(NAME, device="cpu", **options)


@pytest.fixture
def folder(tmp_path):
    folder = tiny.copy_sample(tiny.GPTQ, tmp_path)
    transformers.GenerationConfig(eos_token_id=[2, 7]).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("is_mirror", [False, True])
def test_files_come_from_one_commit_and_only_if_needed(hub, folder, tmp_path, is_mirror):
    hub.is_mirror = is_mirror
    commit = hub.publish(NAME, folder, "v2")
    hub.publish(NAME, tiny.saved(tmp_path / "newer"))
    tiny.assert_same_weights(load(revision="v2"), gemcut.load(folder, device="cpu"))
    files = [path.split("/")[4:] for path in hub.requests if "/resolve/" in path]
    assert {revision for revision, name in files if name != "config.json"} == {commit}
    assert not any("expected" in path for path in hub.requests)


@pytest.mark.parametrize("name", ["generation_config.json", "quantize_config.json", "model.safetensors"])
def test_a_failed_download_is_no_absent_file(hub, folder, name):
    hub.publish(NAME, folder)
    hub.failing = f"/{name}"
    with pytest.raises(CheckpointError, match=f"could not download {name}.*503.*try again"):
        load()
    hub.failing = "."
    with pytest.raises(CheckpointError, match=r"cache lacks owner/model's weights.*503"):
        load()
    hub.failing = None
    assert load().generation_config.eos_token_id == [2, 7]


@pytest.mark.parametrize("cached_by", [load, lambda: snapshot_download(NAME)])
@pytest.mark.parametrize("offline", [False, True])
def test_a_cached_model_loads_without_waiting_for_the_hub(hub, folder, monkeypatch, cached_by, offline):
    hub.publish(NAME, folder)
    cached_by()
    hub.failing, hub.requests = ".", []
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    with warnings.catch_warnings(action="error"):
        assert load().generation_config.eos_token_id == [2, 7]
    assert len(hub.requests) == (0 if offline else 1)


def test_a_file_that_the_cache_knows_nothing_of_is_warned_of(hub, folder):
    hub.publish(NAME, folder)
    snapshot_download(NAME, allow_patterns=["config.json", "model.safetensors"])
    shutil.rmtree(f"{constants.HF_HUB_CACHE}/models--owner--model/trees", ignore_errors=True)
    hub.failing = "."
    with pytest.warns(UserWarning, match="cache lacks owner/model's generation_config.json"):
        load()


def test_wrong_names(hub, folder):
    with pytest.raises(CheckpointError, match="no such model"):
        load()
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    hub.publish(NAME, folder)
    with pytest.raises(CheckpointError, match="no revision 'v9'"):
        load(revision="v9")
    with pytest.raises(CheckpointError, match="as a pickle"):
        load()
    assert not any("pytorch_model" in path for path in hub.requests)
    (folder / "config.json").unlink()
    hub.publish(NAME, folder)
    with pytest.raises(CheckpointError, match=r"has no config\.json"):
        load()
