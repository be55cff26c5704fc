import json
import warnings
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from safetensors import safe_open
from transformers import AutoModelForCausalLM, AutoTokenizer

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


@pytest.mark.parametrize(
    ("kind", "format", "options"),
    [
        *(("llama", *recipe) for recipe in RECIPES),
        ("qwen2", "int4", {"head": True, "skip": "layers.0.mlp"}),
        ("gpt_neox", "int4", {}),
        ("mixtral", "int4", {"symmetric": True, "group_size": 32}),
        ("qwen2_moe", "fp8", {"group_size": -1}),
    ],
)
def test_stock_transformers_opens_it(tmp_path, kind, format, options):
    pytest.importorskip("compressed_tensors")
    plain = tiny.model(kind, torch.bfloat16, hidden_size=128, intermediate_size=192, num_hidden_layers=1)
    model = gemcut.quantize(plain, format, **options)
    with warnings.catch_warnings(action="error", category=UserWarning):
        gemcut.save(model, tmp_path)
    stock, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert tiny.distance(tiny.output(stock), tiny.output(model)) < 1e-2


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: gemcut.load(tiny.SAMPLES / tiny.COMPRESSED, device="cpu"), "act-order"),
        (lambda: gemcut.quantize(tiny.model(intermediate_size=72), "int4"), "72 inputs"),
        (lambda: gemcut.quantize(tiny.model("gpt2"), "int4"), "Conv1D"),
        (lambda: gemcut.quantize(tiny.model("mixtral"), "nvfp4"), "experts"),
        (lambda: gemcut.quantize(tiny.model("mixtral"), "int4", symmetric=True), "experts"),
    ],
)
def test_what_stock_transformers_cannot_open_is_said(tmp_path, make, cause):
    with pytest.warns(UserWarning, match=f"stock transformers cannot.*{cause}"):
        gemcut.save(make(), tmp_path)


def test_tokenizer_and_generation_settings_come_along(tmp_path):
    folder = tiny.saved(tmp_path / "plain")
    tokenizer = tiny.add_tokenizer(folder, chat_template="w7 {{ messages[0].content }}")
    transformers.GenerationConfig(do_sample=True, top_k=7).save_pretrained(folder)
    models = {
        "loaded": (gemcut.load(folder, "fp8", device="cpu"), None),
        "quantised": (gemcut.quantize(AutoModelForCausalLM.from_pretrained(folder), "fp8"), None),
        "given": (gemcut.quantize(tiny.model(), "fp8"), tokenizer),
    }
    for name, (model, given) in models.items():
        gemcut.save(model, tmp_path / name, tokenizer=given)
        again = AutoTokenizer.from_pretrained(tmp_path / name)
        assert again("w9 w30")["input_ids"] == [9, 30] and again.chat_template == tokenizer.chat_template
    assert gemcut.load(tmp_path / "loaded", device="cpu").generation_config.top_k == 7


def test_overwriting(tmp_path, model):
    folder = tiny.saved(tmp_path / "model")
    before = contents(tmp_path)
    with pytest.raises(CheckpointError, match="overwrite=True"):
        gemcut.save(model, folder)
    with pytest.raises(CheckpointError, match="is not a checkpoint"):
        gemcut.save(model, tmp_path, overwrite=True)
    with pytest.raises(CheckpointError, match="is a file"):
        gemcut.save(model, folder / "config.json", overwrite=True)
    assert contents(tmp_path) == before

    tiny.add_tokenizer(folder)
    model = gemcut.load(folder, "int4", device="cpu")
    gemcut.save(model, folder, overwrite=True)
    tiny.assert_same_weights(gemcut.load(folder, device="cpu"), model)
    assert list(tmp_path.iterdir()) == [folder] and (folder / "tokenizer.json").exists()


@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(28, "No space left on device")])
@pytest.mark.parametrize("moment", ["writing", "renaming"])
def test_a_failed_save_leaves_everything_as_it_was(tmp_path, model, monkeypatch, fault, moment):
    folder = tiny.saved(tmp_path / "model")
    before, rename = contents(tmp_path), Path.rename

    def failing(path, target):
        if path.suffix == {"writing": ".shard", "renaming": ".partial"}[moment]:
            raise fault
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", failing)
    with pytest.raises(CheckpointError if isinstance(fault, OSError) else KeyboardInterrupt):
        gemcut.save(model, folder, overwrite=True)
    assert contents(tmp_path) == before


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
