"""Samples that are too large for the repository. Without these variables, the tests are skipped.

GEMCUT_TEST_MODELS: a folder of checkpoints, each with its producer's results in `expected.safetensors`.
GEMCUT_TEST_SCRIPTS: a folder of scripts, each of which exits 0 if gemcut gets its case right.
"""

import math
import os
import runpy
from pathlib import Path

import pytest
import tiny
import torch
from generation import assert_loop_is_predicted
from safetensors.torch import load_file

import gemcut
from gemcut.checkpoints import Checkpoint, StoredWeight
from gemcut.models.loading.outline import outline


def found(variable, pattern):
    if not (folder := os.environ.get(variable)):
        return []
    files = sorted(Path(folder).glob(pattern))
    assert files, f"{folder} has no {pattern}"
    return files


MODELS = [file.parent for file in found("GEMCUT_TEST_MODELS", "*/expected.safetensors")]
EACH_MODEL = pytest.mark.parametrize("folder", MODELS, ids=lambda folder: folder.name)
pytestmark = pytest.mark.filterwarnings("ignore:gemcut can load")


@EACH_MODEL
def test_model_gives_its_producers_weights_and_logits(tmp_path, folder):
    expected, checkpoint = load_file(folder / "expected.safetensors"), Checkpoint.open(folder)
    model = gemcut.load(folder, device="cpu", dtype=torch.float32)
    assert tiny.distance(tiny.output(model, expected["input_ids"]), expected["logits"]) < 1e-4

    contents = checkpoint.contents()
    used = [contents[name] for name in contents.keys() - checkpoint.drafts(contents)]
    packed = sum(layer.out_features * layer.in_features for layer in tiny.packed(model).values())
    assert packed == sum(math.prod(s.shape) for s in used if isinstance(s, StoredWeight))
    (key,) = (key for key in expected if key.startswith("weight:"))
    assert any(torch.equal(layer.dequantize(), expected[key]) for layer in tiny.packed(model).values())

    assert tiny.packed(outline(folder)).keys() == tiny.packed(model).keys()  # as `explain` foresees them

    gemcut.save(model, tmp_path)
    tiny.assert_same_weights(gemcut.load(tmp_path, device="cpu"), model)


@pytest.mark.gpu
@EACH_MODEL
def test_model_runs_on_the_gpu(folder):
    expected = load_file(folder / "expected.safetensors")
    model = gemcut.load(folder, device="cuda", dtype=torch.bfloat16)
    assert tiny.distance(tiny.output(model, expected["input_ids"]), expected["logits"]) < 5e-2


@pytest.mark.parametrize("script", found("GEMCUT_TEST_SCRIPTS", "*.py"), ids=lambda script: script.stem)
def test_script(script):
    with pytest.raises(SystemExit) as exit:
        runpy.run_path(str(script), run_name="__main__")
    assert exit.value.code == 0


@EACH_MODEL
@pytest.mark.filterwarnings("ignore::gemcut.SlowPathWarning")
def test_explain_for_an_absent_gpu_names_the_loop_that_runs(device, folder, monkeypatch):
    assert_loop_is_predicted(folder, device, monkeypatch)
