"""Parts of weights, and models shared by real processes, against the whole."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import reference
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gemcut
from gemcut import formats
from gemcut.checkpoints import Checkpoint, StoredWeight
from gemcut.errors import ArgumentError
from gemcut.formats.window import Window, length
from gemcut.models.parallel import ranks


def spans(size):
    return st.lists(st.integers(0, size), min_size=2, max_size=2, unique=True).map(
        lambda ends: slice(*sorted(ends))
    )


def assert_is_part(part, values, window):
    rows, columns = (held - length(span) for held, span in zip(part.shape, window, strict=True))
    assert 0 <= rows < 16 and 0 <= columns < 128
    assert part.format != "int4" or rows == columns == 0
    assert torch.equal(formats.unpack(formats.pack(part)).dequantize()[rows:, columns:], values[window])


@pytest.mark.parametrize("kind", reference.KINDS)
@settings(max_examples=10)
@given(rows=spans(200), columns=spans(417))
def test_any_window_keeps_its_values(kind, rows, columns):
    weight = reference.KINDS[kind](200, 417)
    assert_is_part(weight.cut(Window(rows, columns)), weight.dequantize(), Window(rows, columns))


@pytest.mark.parametrize("folder", tiny.all_samples(), ids=lambda folder: folder.name)
@settings(max_examples=8)
@given(data=st.data())
def test_any_window_is_read_from_the_file(folder, data):
    stored = Checkpoint.open(folder).contents()["model.layers.0.mlp.down_proj.weight"]
    assert isinstance(stored, StoredWeight)
    window, cpu = Window(*(data.draw(spans(size)) for size in stored.shape)), torch.device("cpu")
    assert_is_part(stored.read(cpu, window), stored.read(cpu).dequantize(), window)


@pytest.mark.parametrize("kind", reference.KINDS)
@pytest.mark.parametrize("ends", [(0, 256, 512), (0, 192, 320, 344, 512)])
def test_parts_of_the_inputs_sum_to_the_whole(device, kind, ends):
    weight, x = reference.KINDS[kind](128, 512), torch.randn(5, 512, device=device).bfloat16()
    total = 0
    for columns in map(slice, ends, ends[1:]):
        layer = gemcut.Linear(weight.to(device).cut(Window(slice(0, 128), columns)))
        total += layer(
            torch.nn.functional.pad(x[:, columns], (layer.in_features - length(columns), 0))
        ).float()
    assert tiny.distance(total.cpu(), x.cpu().float() @ weight.dequantize().T) < 4e-3


TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d",
            "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]  # fmt: skip
SAMPLES = [tiny.GPTQ, tiny.AWQ, tiny.COMPRESSED, tiny.BLOCK_FP8, tiny.MODELOPT]
WIDE = {"hidden_size": 256, "intermediate_size": 576, "num_hidden_layers": 1, "num_key_value_heads": 4}
# name: architecture, changes to it, and how it is loaded
CUTS = {
    "plain": ("llama", WIDE | {"attention_bias": True, "mlp_bias": True}, {}),
    "int4": ("llama", WIDE, {"format": "int4", "head": True}),
    "int4-by-row": ("llama", WIDE, {"format": "int4", "group_size": -1}),
    "fp8-biases": ("llama", WIDE | {"intermediate_size": 328, "mlp_bias": True}, {"format": "fp8"}),
    "nvfp4": ("llama", {"intermediate_size": 104}, {"format": "nvfp4"}),
    "odd-sizes": (
        "llama",
        {
            "hidden_size": 96,
            "num_attention_heads": 3,
            "num_key_value_heads": 1,
            "intermediate_size": 101,
            "vocab_size": 67,
        },
        {"format": "int4"},
    ),
}
MADE = CUTS | {
    "tied-head": ("qwen2", {}, {"format": "int4", "head": True}),
    "head-norms": ("qwen3", {"num_key_value_heads": 4}, {"format": "int4"}),
    "fused-projections": ("phi3", {}, {"format": "int4"}),
    "interleaved-qkv": ("gpt_neox", {}, {"format": "fp8"}),
    "experts": ("mixtral", {}, {"format": "int4"}),
    "biased-experts": ("gpt_oss", {}, {"format": "mxfp4", "head": "fp8"}),
    "narrow-experts": ("mixtral", {"intermediate_size": 16}, {"format": "fp8"}),
    "stored-experts": ("qwen2_moe", {}, {}),
    "random-weights": ("qwen2_moe", {}, {"format": "int4", "weights": "random", "skip": "o_proj"}),
}


@pytest.fixture(
    scope="module", params=[("cpu", 2), ("cpu", 4), pytest.param(("cuda", 2), marks=pytest.mark.gpu)], ids=str
)
def job(request, tmp_path_factory):
    """Runs every case in one launch, since a process takes seconds to start."""
    (device, count), folder = request.param, tmp_path_factory.mktemp("ranks")
    torch.manual_seed(0)
    cases = {name: {"source": str(tiny.SAMPLES / name)} for name in SAMPLES}
    for name, (kind, changes, options) in MADE.items():
        cases[name] = {"source": str(tiny.saved(folder / name, kind, **changes)), **options}
    tiny.quantize_folder(
        folder / "stored-experts", tiny.GPTQ_SETTINGS, lambda _, n, k: tiny.gptq(n, k, shuffled=True)
    )
    cases = {name: case for name, case in cases.items() if count == 2 or name in (*SAMPLES, *CUTS)}
    cases["behaviour"] = cases["int4"]
    dtype = "float32" if device == "cpu" else "bfloat16"
    (folder / "cases.json").write_text(
        json.dumps({name: case | {"dtype": dtype} for name, case in cases.items()})
    )
    script = [Path(__file__).parents[1] / "support/ranks.py", folder / "cases.json", device]
    command = [*TORCHRUN, *script] if count == 2 else [*script, str(count)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, *command], env=environment, check=True, timeout=400)
    return device, [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(count)]


def test_a_sharded_model_is_the_whole_model(job):
    device, results = job
    failures = {
        name: found["failed"] for rank in results for name, found in rank.items() if "failed" in found
    }
    assert not failures, "\n".join(f"{name}: {text}" for name, text in failures.items())
    for name in results[0].keys() - {"behaviour"}:
        for found in (rank[name] for rank in results):
            assert found["same values"], name
            # In bfloat16 a near tie may send a token to another expert.
            limit = 2e-5 if device == "cpu" else 0.3 if "experts" in name else 4e-2
            assert max(found[key] for key in ("logits", "input gradient", "norm gradients")) < limit, (
                name,
                found,
            )

    for name in ("plain", "int4", *SAMPLES):
        limit = 1 / len(results) + (0.01 if name == "plain" else 0.27)  # these layers are a few groups wide
        assert all(rank[name]["read"] < limit for rank in results), (name, [rank[name] for rank in results])
    assert all(rank["int4"]["held"] < 1.4 / len(results) for rank in results)

    assert "cannot be divided evenly" in results[0]["odd-sizes"]["warned"][0]
    assert not results[0]["int4"]["warned"]
    if "experts" in results[0]:
        assert not results[0]["experts"]["warned"] and results[0]["experts"]["held"] < 0.6
        assert "tp_plan" in results[0]["narrow-experts"]["warned"][0]
    assert all(rank["behaviour"]["sampled"] == results[0]["behaviour"]["sampled"] for rank in results)
    assert results[0]["behaviour"]["decoded"] < (2e-5 if device == "cpu" else 4e-2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp_plan": "auto"}, "torchrun"),
        ({"tp_plan": {"lm_head": "colwise"}}, 'must be "auto"'),
        ({"tp_plan": "auto", "device_map": "auto"}, "leave out"),
    ],
)
def test_mistakes(options, message, monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(ArgumentError, match=message):
        gemcut.load(tiny.SAMPLES / tiny.AWQ, **options)


@pytest.mark.parametrize(
    ("variables", "chosen", "gpu"),
    [
        ({"LOCAL_RANK": "1"}, 2, 1),
        ({"OMPI_COMM_WORLD_LOCAL_RANK": "5"}, None, 1),
        ({}, None, 3),
        ({}, 0, 3),
        ({}, 2, 2),
    ],
)
def test_each_rank_finds_a_gpu_of_its_own(variables, chosen, gpu, monkeypatch):
    monkeypatch.setattr(os, "environ", {"RANK": "7"} | variables)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: chosen is not None)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: chosen)
    assert ranks.own_gpu(4) == gpu
