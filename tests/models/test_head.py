"""`head=` with a format of its own."""

import warnings

import pytest
import tiny
import torch

import gemcut
from gemcut.errors import ArgumentError
from gemcut.models.loading.outline import outline


def formats(model):
    return {name: layer.format for name, layer in tiny.packed(model).items()}


@pytest.mark.parametrize("kind", ["llama", "qwen2"])  # the second's head is tied
def test_every_way_in_gives_the_same_model(tmp_path, kind):
    plain, options = tiny.model(kind), {"head": "fp8", "group_size": 32}
    plain.save_pretrained(tmp_path / "plain")
    head = gemcut.Linear.from_float(plain.lm_head.weight, "fp8")
    model = gemcut.quantize(plain, "int4", **options)
    assert torch.equal(model.lm_head.dequantize(), head.dequantize())
    assert {name for name, format in formats(model).items() if format != "int4"} == {"lm_head"}

    gemcut.save(model, tmp_path / "saved")
    gemcut.save(gemcut.load(tmp_path / "plain", "int4", device="cpu", group_size=32), tmp_path / "body")
    config = gemcut.Config("int4", **options)
    for twin in (
        gemcut.load(tmp_path / "plain", "int4", device="cpu", **options),
        type(plain).from_pretrained(tmp_path / "plain", quantization_config=config),
        gemcut.load(tmp_path / "saved", device="cpu"),
        gemcut.load(tmp_path / "body", device="cpu", head="fp8"),
        gemcut.load(tmp_path / "body", "int4", device="cpu", head="fp8"),
    ):
        tiny.assert_same_weights(twin, model)
    for twin in (
        gemcut.load(tmp_path / "plain", "int4", device="cpu", weights="random", **options),
        outline(tmp_path / "plain", "int4", **options),
        outline(tmp_path / "body", head="fp8"),
    ):
        assert formats(twin) == formats(model)
    for format in (None, "dense"):
        assert formats(gemcut.load(tmp_path / "plain", format, device="cpu", head="fp8")) == {
            "lm_head": "fp8"
        }
        assert formats(outline(tmp_path / "plain", format, head="fp8")) == {"lm_head": "fp8"}
    with warnings.catch_warnings(action="error"):
        later = gemcut.quantize(gemcut.load(tmp_path / "body", device="cpu"), "int4", head="fp8")
    tiny.assert_same_weights(later, model)
    with pytest.raises(ArgumentError, match="lm_head quantised already"):
        gemcut.load(tmp_path / "saved", device="cpu", head="int4")


@pytest.mark.parametrize("name", ["dense", "", "FP9"])
def test_an_unknown_format_is_refused(name):
    with pytest.raises(ArgumentError, match="`head` must be True, False or one of int4"):
        gemcut.Config("int4", head=name)
