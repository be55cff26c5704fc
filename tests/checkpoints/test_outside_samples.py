"""Samples that are too large for the repository. Without these variables, the tests are skipped.

GEMCUT_TEST_MODELS: a folder of checkpoints, each with its producer's results in `expected.safetensors`.
GEMCUT_TEST_SCRIPTS: a folder of scripts, each of which exits 0 if gemcut gets its case right.
"""

import json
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
from gemcut.errors import CheckpointError
from gemcut.formats import FORMATS
from gemcut.models.loading.outline import outline


def found(variable, pattern):
    if not (folder := os.environ.get(variable)):
        return []
    files = sorted(Path(folder).glob(pattern))
    assert files, f"{folder} has no {pattern}"
    return files


def lacks_its_format(folder):
    """Whether the weights are int8, NF4 or MXFP4."""
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    weights = [group["weights"] for group in settings.get("config_groups", {}).values()]
    return (
        settings["quant_method"] in ("bitsandbytes", "mxfp4")
        or settings.get("format") == "mxfp4-pack-quantized"
        or settings.get("bits") == 8
        or any((one["type"], one["num_bits"]) == ("int", 8) for one in weights)
    )


MODELS = [file.parent for file in found("GEMCUT_TEST_MODELS", "*/expected.safetensors")]
READABLE = pytest.mark.parametrize(
    "folder", [folder for folder in MODELS if not lacks_its_format(folder)], ids=lambda folder: folder.name
)
pytestmark = pytest.mark.filterwarnings("ignore:.*no kernel for int8", "ignore:gemcut can load")


@READABLE
def test_model_gives_its_producers_weights_and_logits(tmp_path, folder):
    expected, checkpoint = load_file(folder / "expected.safetensors"), Checkpoint.open(folder)
    model = gemcut.load(folder, device="cpu", dtype=torch.float32)
    assert tiny.distance(tiny.output(model, expected["input_ids"]), expected["logits"]) < 1e-4

    contents = checkpoint.contents()
    used = [contents[name] for name in contents.keys() - checkpoint.drafts(contents)]
    assert len(tiny.packed(model)) == sum(isinstance(s, StoredWeight) and s.format in FORMATS for s in used)
    (key,) = (key for key in expected if key.startswith("weight:"))
    assert any(torch.equal(layer.dequantize(), expected[key]) for layer in tiny.packed(model).values())

    assert tiny.packed(outline(folder)).keys() == tiny.packed(model).keys()  # as `explain` foresees them

    gemcut.save(model, tmp_path)
    tiny.assert_same_weights(gemcut.load(tmp_path, device="cpu"), model)


@pytest.mark.gpu
@READABLE
def test_model_runs_on_the_gpu(folder):
    expected = load_file(folder / "expected.safetensors")
    model = gemcut.load(folder, device="cuda", dtype=torch.bfloat16, expand=True)
    assert tiny.distance(tiny.output(model, expected["input_ids"]), expected["logits"]) < 5e-2


@pytest.mark.parametrize("folder", list(filter(lacks_its_format, MODELS)), ids=lambda folder: folder.name)
def test_model_in_another_number_format_is_refused(folder):
    with pytest.raises(CheckpointError, match="which gemcut does not support"):
        gemcut.load(folder, device="cpu")


@pytest.mark.parametrize("script", found("GEMCUT_TEST_SCRIPTS", "*.py"), ids=lambda script: script.stem)
def test_script(script):
    with pytest.raises(SystemExit) as exit:
        runpy.run_path(str(script), run_name="__main__")
    assert exit.value.code == 0


@READABLE
@pytest.mark.filterwarnings("ignore::gemcut.SlowPathWarning")
def test_explain_for_an_absent_gpu_names_the_loop_that_runs(device, folder, monkeypatch):
    assert_loop_is_predicted(folder, device, monkeypatch)
