import json

import pytest
import tiny
import torch
from safetensors import safe_open

import gemcut
from gemcut.checkpoints import writer
from gemcut.errors import ArgumentError, CheckpointError

pytestmark = pytest.mark.filterwarnings("ignore:gemcut can load")
RECIPES = [
    ("int4", {}),
    ("int4", {"symmetric": True, "group_size": 32}),
    ("int4", {"group_size": -1}),
    ("fp8", {}),
    ("fp8", {"group_size": -1}),
    ("nvfp4", {}),
]


def assert_survives(model, folder):
    gemcut.save(model, folder)
    again = gemcut.load(folder, device=model.device)
    tiny.assert_same_weights(again, model)
    assert torch.equal(tiny.output(again), tiny.output(model))
    return again


def contents(folder):
    return {str(file.relative_to(folder)): file.is_file() and file.read_bytes() for file in folder.rglob("*")}


@pytest.fixture
def model():
    return gemcut.quantize(tiny.model(), "int4")


@pytest.mark.parametrize(("format", "options"), RECIPES)
def test_ragged_shapes(tmp_path, format, options, device):
    plain = tiny.model(dtype=torch.bfloat16, hidden_size=72, intermediate_size=131).to(device)
    assert_survives(gemcut.quantize(plain, format, **options), tmp_path)


@pytest.mark.parametrize("folder", tiny.all_samples(), ids=lambda folder: folder.name)
def test_every_producers_weights_in_a_bfloat16_model(tmp_path, folder):
    assert_survives(gemcut.load(folder, device="cpu", dtype=torch.bfloat16), tmp_path)


@pytest.mark.parametrize("head", [False, True])
@pytest.mark.parametrize("kind", [kind for kind in tiny.ARCHITECTURES if kind != "gpt_oss"])
def test_architectures_keep_their_stored_names(tmp_path, kind, head):
    def layers(folder):
        with safe_open(folder / "model.safetensors", "pt") as file:
            return {name.rpartition(".")[0] for name in file.keys()}  # noqa: SIM118

    plain = tiny.saved(tmp_path / "plain", kind)
    model = gemcut.load(plain, "nvfp4", device="cpu", head=head)
    assert_survives(model, tmp_path / "packed")
    assert layers(tmp_path / "packed") - {"lm_head"} == layers(plain) - {"lm_head"}


def test_experts_that_are_left_plain(tmp_path):
    assert_survives(gemcut.quantize(tiny.model("mixtral"), "fp8", skip="layers.0.mlp.experts"), tmp_path)


def test_multiplier_whose_reciprocal_is_not_exact(tmp_path):
    multiplier = next(m for m in torch.rand(100) * 1e-4 if m.reciprocal().reciprocal() != m).item()
    folder, layer = tiny.saved(tmp_path / "theirs"), "model.layers.0.mlp.up_proj"
    tiny.quantize_folder(folder, tiny.NVFP4_SETTINGS, lambda _, n, k: tiny.modelopt_nvfp4(n, k, multiplier))
    model = gemcut.load(folder, device="cpu")
    assert_survives(assert_survives(model, tmp_path / "once"), tmp_path / "twice")

    # A tool that changes the divisor and keeps the metadata is obeyed.
    with safe_open(tmp_path / "once/model.safetensors", "pt") as file:
        tensors, metadata = {name: file.get_tensor(name).clone() for name in file.keys()}, file.metadata()  # noqa: SIM118
    tensors[f"{layer}.weight_global_scale"] /= 2
    writer.save_file(tensors, tmp_path / "once/model.safetensors", metadata)
    edited = gemcut.load(tmp_path / "once", device="cpu").get_submodule(layer)
    torch.testing.assert_close(edited.dequantize(), 2 * model.get_submodule(layer).dequantize())


def test_shards_and_mixed_formats(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_BYTES", 30_000)
    model = gemcut.quantize(gemcut.quantize(tiny.model(), "int4", skip="mlp"), "fp8", skip="layers.1")
    assert_survives(model, tmp_path)
    places = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert set(places.values()) == {file.name for file in tmp_path.glob("*.safetensors")}
    assert len(set(places.values())) > 2


def test_a_model_that_could_not_be_loaded_again_is_not_saved(tmp_path, model):
    del model.model.layers[1]
    with pytest.raises(CheckpointError, match=r"could not be loaded again.*layers\.1"):
        gemcut.save(model, tmp_path / "pruned")
    assert not contents(tmp_path)


def test_wrong_argument(tmp_path, model):
    with pytest.raises(ArgumentError, match="state_dict"):
        gemcut.save(model.model.layers[0], tmp_path)
    with pytest.raises(ArgumentError, match="no quantised layers"):
        gemcut.save(tiny.model(), tmp_path)
    with pytest.raises(ArgumentError, match="must be a path"):
        gemcut.save(model, None)
