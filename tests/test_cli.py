import re
import subprocess
import sys

import pytest
import tiny
import torch

import gemcut
from gemcut.cli import main
from gemcut.models import progress


@pytest.fixture
def run(capsys):
    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def folder(tmp_path):
    tiny.add_tokenizer(tiny.saved(tmp_path / "plain"), chat_template="w7 {{ messages[0].content }} w8")
    return tmp_path / "plain"


def test_help_does_not_wait_for_torch():
    command = [sys.executable, "-X", "importtime", "-m", "gemcut", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "generate" in result.stdout and "quantize" in result.stdout
    assert "typer" in result.stderr and not re.search(
        r"\| +(torch|transformers)$", result.stderr, re.MULTILINE
    )


@pytest.mark.parametrize(("flags", "prompt"), [([], [7, 20, 21, 8]), (["--raw"], [20, 21])])
def test_generate_prints_the_answer_then_speed_and_memory(run, folder, flags, prompt):
    options = ["--format", "int4", "--device", "cpu", "--max-new-tokens", 6, *flags]
    status, out, err = run("generate", folder, "--prompt", "w20 w21", *options)
    model = gemcut.load(folder, "int4", device="cpu")
    answer = model.generate(torch.tensor([prompt]), max_new_tokens=6)[0, len(prompt) :].tolist()
    assert status == 0
    assert out.split() == [f"w{token}" for token in answer if token > 3] != []
    assert re.search(rf"{len(answer)} tokens at [\d.]+ tokens/s", err)
    assert re.search(r"weights: 0\.1 MB \(int4\), plus 0\.2 MB of expanded copies", err)


def test_answer_stops_where_the_context_ends(run, folder):
    status, _, err = run("generate", folder, "--prompt", "w20 " * 61, "--device", "cpu")
    assert status == 0 and "warning: the model's context leaves room for 1 new tokens" in err


def test_quantize_writes_what_generate_reads(run, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    options = [
        "--format",
        "NVFP4",
        "--out",
        tmp_path / "out",
        "--skip",
        "down_proj",
        "--head",
        "--device",
        "cpu",
    ]
    status, out, err = run("quantize", folder, *options)
    assert status == 0 and "13 layers in nvfp4" in out
    assert "Quantising: 100%" in err and "Saving: 100%" in err
    expected = gemcut.load(folder, "nvfp4", skip="down_proj", head=True, device="cpu")
    tiny.assert_same_weights(gemcut.load(tmp_path / "out", device="cpu"), expected)

    assert (
        "(nvfp4)"
        in run("generate", tmp_path / "out", "--prompt", "w9", "--max-new-tokens", 2, "--device", "cpu")[2]
    )
    assert run("quantize", folder, *options)[0] == 1
    assert run("quantize", folder, *options, "--overwrite")[0] == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["generate", "{folder}/absent", "--prompt", "w9"], "there is no folder"),
        (["generate", "{folder}", "--prompt", " "], "prompt is empty"),
        (["generate", "{folder}", "--prompt", "\udcff"], "not valid UTF-8"),
        (["generate", "{folder}", "--prompt", "w9 " * 99], "shorten it"),
        (["generate", "{folder}", "--prompt", "w9", "--format", "int5"], "unknown format 'int5'"),
        (["generate", "{folder}", "--prompt", "w9", "--device", "tpu"], "device must be"),
        (["generate", str(tiny.SAMPLES / tiny.GPTQ), "--prompt", "w9"], "no usable tokenizer"),
        (["quantize", "{folder}", "--format", "fp8", "--out", "{folder}", "--overwrite"], "own folder"),
        (["quantize", "{folder}", "--format", "fp8", "--out", "{folder}/config.json/out"], "cannot write"),
        (
            ["quantize", "{folder}", "--format", "fp8", "--out", "{folder}/out", "--group-size", "7"],
            "group_size",
        ),
    ],
)
def test_a_mistake_gives_one_line(run, folder, arguments, cause):
    status, out, err = run(*(argument.format(folder=folder) for argument in arguments))
    assert (status, out) == (1, "")
    assert err.startswith("error: ") and err.count("\n") == 1 and cause in err


def test_missing_option(run, folder):
    status, _, err = run("generate", folder)
    assert status == 2 and "Missing option" in err


@pytest.mark.hub
def test_a_real_model_answers(run):
    question = ["--prompt", "What is the capital of France?", "--max-new-tokens", 12]
    status, out, _ = run("generate", "HuggingFaceTB/SmolLM2-135M-Instruct", "--format", "int4", *question)
    assert status == 0 and "Paris" in out


def test_bench_compares_and_draws(run, folder, tmp_path):
    sizes = ["--prompt-tokens", 4, "--new-tokens", 3, "--repeats", 1, "--device", "cpu"]
    status, out, _ = run("bench", folder, "--format", "fp8", *sizes, "--plot", tmp_path / "plot.png")
    assert status == 0 and (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert len(re.findall(r"^(fp8|b?float\d+), stock loop +\d+ ms +[\d.]+ ms +[\d.]+ +\d+%", out, re.M)) == 2

    (folder / "model.safetensors").unlink()
    status, out, _ = run("bench", folder / "config.json", "--format", "int4", *sizes)
    assert status == 0 and "int4, stock loop" in out
    for wrong, message in [(["--plot", tmp_path / "a.txt"], ".png"), (["--new-tokens", 10**6], "fewer")]:
        status, _, err = run("bench", folder, "--random-weights", *wrong)
        assert status == 1 and message in err


@pytest.mark.gpu
def test_bench_times_the_fast_loop_on_a_gpu(run, folder):
    sizes = ["--prompt-tokens", 4, "--new-tokens", 3, "--repeats", 1]
    status, out, _ = run("bench", folder, "--format", "int4", "--dtype", "bfloat16", *sizes)
    assert status == 0
    assert re.findall(r"^(\w+), (\w+) loop .* [MG]B$", out, re.M) == [
        ("int4", "graph"),
        ("int4", "stock"),
        ("bfloat16", "stock"),
    ]
