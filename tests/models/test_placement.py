"""`device_map`. The CPU and one GPU stand for two devices."""

import re

import pytest
import tiny
import torch

import gemcut
from gemcut.checkpoints import Checkpoint
from gemcut.errors import ArgumentError, SlowPathError
from gemcut.models.loading.architecture import Architecture
from gemcut.models.parallel import placement

pytest.importorskip("accelerate")
gpu = pytest.mark.gpu
SOURCE = tiny.SAMPLES / tiny.COMPRESSED


@pytest.mark.parametrize("kind", ["auto", "sequential", "name", "dict"])
def test_a_map_to_one_device_is_that_device(device, kind):
    if device == "cpu" and torch.cuda.is_available() and kind not in ("name", "dict"):
        pytest.skip("an automatic map would take the GPU")
    device_map = {"name": device, "dict": {"model": device, "lm_head": device}}.get(kind, kind)
    model, plain = gemcut.load(SOURCE, device_map=device_map), gemcut.load(SOURCE, device=device)
    assert torch.equal(tiny.output(model), tiny.output(plain))
    assert gemcut.explain(model).loop == gemcut.explain(plain).loop


def test_blocks_are_shared_out_by_their_packed_sizes(tmp_path, monkeypatch):
    monkeypatch.setattr(placement, "choose_device", lambda device: device)
    tiny.saved(tmp_path, dtype=torch.bfloat16, num_hidden_layers=16)
    architecture = Architecture(Checkpoint.open(tmp_path))

    def share_out(format, strategy, budgets):
        outline = architecture.outline(torch.bfloat16)
        formats = {name: format for name, _ in outline.named_parameters() if "_proj" in name}
        return placement.share_out(outline, formats, strategy, budgets)

    size = sum(tensor.nbytes for tensor in gemcut.load(tmp_path, "int4", device="cpu").state_dict().values())
    assert share_out("int4", "sequential", {0: int(1.2 * size), 1: size}) == {"": 0}
    found = share_out("int4", "auto", {0: 4 * size, 1: 4 * size})
    assert 6 <= sum(found[f"model.layers.{number}"] for number in range(16)) <= 10
    with pytest.raises(ArgumentError, match="do not fit in max_memory"):
        share_out("fp8", "auto", {0: size // 2, 1: size // 2})


@gpu
@pytest.mark.filterwarnings("ignore::gemcut.SlowPathWarning")
@pytest.mark.parametrize("format", ["int4", "fp8", "nvfp4"])
@pytest.mark.parametrize(
    "device_map",
    [
        {"": 0, "model.layers.1": "cpu"},
        {"": "cpu", "model.layers.0": "cuda", "lm_head": "cuda:0"},  # which parts tied weights
        {"model": 0, "model.layers.0.mlp": "cpu", "model.layers.1.self_attn.k_proj": "cpu"},
    ],
)
def test_layers_run_where_they_are_placed(tmp_path, format, device_map):
    tiny.saved(tmp_path / "plain", "qwen2", torch.float16)
    model = gemcut.load(tmp_path / "plain", format, device_map=device_map)
    for name, device in device_map.items():
        if name not in ("", "model"):
            module = model.get_submodule(name)
            assert {tensor.is_cpu for tensor in (*module.parameters(), *module.buffers())} == {
                device == "cpu"
            }
    gemcut.save(model, tmp_path / "saved")
    whole = gemcut.load(tmp_path / "saved", device="cpu", dtype=torch.float32)
    assert tiny.distance(tiny.output(model), tiny.output(whole)) < 1e-2

    ids = tiny.IDS.to(model.device)
    result = model.generate(
        ids, max_new_tokens=4, min_new_tokens=4, return_dict_in_generate=True, output_logits=True
    )
    expected = tiny.output(whole, result.sequences[:, :-1])[:, -4:]
    assert tiny.distance(torch.stack(result.logits, 1).cpu(), expected) < 1e-2
    model(ids, labels=ids).loss.backward()
    assert model.get_input_embeddings().weight.grad.any()


@gpu
def test_spilling_to_the_cpu_is_reported(tmp_path):
    tiny.saved(tmp_path, dtype=torch.float16, num_hidden_layers=8)
    options = {"device_map": "auto", "max_memory": {0: 100_000, "cpu": "1GiB"}}
    with pytest.warns(gemcut.SlowPathWarning, match="no room"):
        model = gemcut.load(tmp_path, "int4", **options)
    assert {layer.codes.device.type for layer in tiny.packed(model).values()} == {"cpu", "cuda"}
    assert tiny.output(model).isfinite().all()
    with pytest.raises(SlowPathError, match="no room"):
        gemcut.load(tmp_path, "int4", strict=True, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device_map": "automatic"}, "must be one of"),
        ({"device_map": ["cpu"]}, "the device must be"),
        ({"device_map": {"": "disk"}}, "does not offload"),
        ({"device_map": {"": 99}}, "no device cuda:99"),
        ({"device_map": {"": "cpu", "layers.0": "cpu"}}, "no part of"),
        ({"device_map": {"model.layers": "cpu"}}, "embed_tokens.weight no device"),
        ({"device_map": {}}, "no device"),
        ({"device_map": "auto", "device": "cpu"}, "leave out"),
        ({"max_memory": {"cpu": "1GB"}}, "automatic"),
        ({"device_map": "auto", "max_memory": {"cpu": "much"}}, "should look like"),
        ({"device_map": "auto", "max_memory": 5}, "should look like"),
        ({"device_map": "auto", "max_memory": {"cpu": 1000}}, "do not fit"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(ArgumentError, match=message):
        gemcut.load(SOURCE, **options)


def test_a_tied_head_that_is_quantised_needs_room_of_its_own(tmp_path):
    tiny.saved(tmp_path, "qwen2", torch.bfloat16, vocab_size=8192)

    def needed(head):
        with pytest.raises(ArgumentError, match="do not fit") as refusal:
            gemcut.load(tmp_path, "fp8", head=head, device_map="sequential", max_memory={"cpu": 1000})
        return float(re.search(r"model's (\S+) GB", str(refusal.value))[1]) * 1e9

    assert needed(True) - needed(False) == pytest.approx(8192 * 64, rel=0.1)
