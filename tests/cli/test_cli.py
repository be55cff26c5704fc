import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch

import gemcut
from gemcut.cli import answer as answering
from gemcut.cli import main
from gemcut.engine.architectures import registry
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
    assert re.search(rf"\b{len(answer)} tokens.* [\d.]+ tokens/s", err)
    assert re.search(r"0\.1 MB.*int4.*0\.2 MB", err)


def test_answer_stops_where_the_context_ends(run, folder):
    status, _, err = run("generate", folder, "--prompt", "w20 " * 61, "--device", "cpu")
    assert status == 0 and re.search(r"^warning: .*context", err, re.M)
    assert re.search(r"^1 token\b", err, re.M)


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
    assert status == 0 and re.search(r"\b13\b.*nvfp4", out) and "100%" in err
    expected = gemcut.load(folder, "nvfp4", skip="down_proj", head=True, device="cpu")
    tiny.assert_same_weights(gemcut.load(tmp_path / "out", device="cpu"), expected)

    assert (
        "(nvfp4)"
        in run("generate", tmp_path / "out", "--prompt", "w9", "--max-new-tokens", 2, "--device", "cpu")[2]
    )
    assert run("quantize", folder, *options)[0] == 1
    assert run("quantize", folder, *options, "--overwrite")[0] == 0

    inner = tiny.saved(tmp_path / "out/original")
    status, _, err = run("quantize", inner, *options, "--overwrite")
    assert status == 1 and "would be deleted" in err and "100%" not in err  # before any work
    assert (inner / "model.safetensors").exists()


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
    status, _, err = run("quantize", folder)
    assert status == 2 and "Missing option" in err


def test_the_prompt_comes_from_a_pipe(run, folder, monkeypatch):
    def piped(data, *flags):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data), "ascii"))
        return run("generate", folder, "--max-new-tokens", 6, "--device", "cpu", *flags)

    prompts, encode = [], answering.encode
    monkeypatch.setattr(answering, "encode", lambda *given: prompts.append(given[1]) or encode(*given))
    for data, flags in [
        ("w20\n\xe9\n".encode(), []),
        (b"w21", ["--prompt", "-"]),
        (b"w22", ["--prompt", "w23"]),
    ]:
        assert piped(data, *flags)[0] == 0
    assert prompts == ["w20\n\xe9", "w21", "w23"]
    assert "prompt is empty" in piped(b"\n")[2] and "not valid UTF-8" in piped(b"\xff")[2]


def test_an_answer_that_the_terminal_cannot_encode(run, folder, monkeypatch):
    file, screen = folder / "tokenizer.json", io.TextIOWrapper(io.BytesIO(), "ascii")
    file.write_text(re.sub(r'"w(\d+)"', '"\u732b\\1"', file.read_text()), "utf-8")
    monkeypatch.setattr(sys, "stdout", screen)
    status, _, _ = run("generate", folder, "--prompt", "w9", "--max-new-tokens", 6, "--device", "cpu")
    assert status == 0 and re.match(rb"\?\d+", screen.buffer.getvalue())


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_full_or_closed_stdout_gives_no_traceback(unbuffered):
    def result(stdout):
        command, environment = [sys.executable, "-m", "gemcut", "--version"], {"PYTHONUNBUFFERED": unbuffered}
        done = subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, env=os.environ | environment)
        return done.returncode, done.stderr.decode()

    with Path("/dev/full").open("w") as full:
        status, err = result(full)
    assert status == 1 and re.fullmatch(r"error: .*No space left on device.*\n", err)
    reader, writer = os.pipe()
    os.close(reader)
    assert result(writer) == (1, "")
    os.close(writer)


@pytest.mark.parametrize(
    "path", ["~no-such-user/model", "{loop}", "{loop}/config.json", "x" * 5000], ids=lambda path: path[:20]
)
@pytest.mark.parametrize(
    "command",
    [
        "generate {path} --prompt w9",
        "explain {path}",
        "bench {path}",
        "bench {folder} --plot {path}/plot.png",
        "quantize {path} --format int4 --out {folder}-out",
        "quantize {folder} --format int4 --out {path}",
    ],
)
def test_a_path_that_leads_nowhere_gives_one_line(run, folder, tmp_path, monkeypatch, command, path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "loop").symlink_to(tmp_path / "loop")
    path = path.format(loop=tmp_path / "loop")
    status, out, err = run(*command.format(path=path, folder=folder).split())
    assert (status, out) == (1, "") and err.startswith("error: ") and err.count("\n") == 1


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
        ("int4", "fused"),
        ("int4", "stock"),
        ("bfloat16", "stock"),
    ]


def test_routes_are_timed_only_on_a_gpu(run, folder):
    status, _, err = run("bench", folder, "--format", "int4", "--device", "cpu", "--routes")
    assert status == 1 and "on a GPU" in err


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["int4", "fp8"])
def test_bench_times_each_route_and_marks_the_chosen_one(run, folder, format):
    status, out, err = run("bench", folder, "--format", format, "--dtype", "bfloat16", "--routes")
    assert status == 0, err
    lines = [line.split(" | ") for line in out.splitlines() if line.startswith(f"| {format}")]
    assert {"decode", "tiled", "dequantize+cublas"} <= {route for _, route, *_ in lines}
    for layer in {layer for layer, *_ in lines}:
        columns = zip(*(cells for name, _, *cells in lines if name == layer), strict=True)
        assert all(sum("**" in cell for cell in column) <= 1 for column in columns)
    assert any(cells[0].startswith("**") for _, route, *cells in lines if route == "decode")


def test_eighty_blocks_are_explained_on_one_screen_without_their_weights(run, tmp_path):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8}
    config = {"model_type": "llama", "dtype": "bfloat16", **sizes, **heads}
    (tmp_path / "config.json").write_text(json.dumps(config))
    status, out, _ = run("explain", tmp_path, "--format", "int4", "--gpu", "a100", "--rows", 512)
    assert status == 0 and len(out.splitlines()) <= 24
    assert re.search(r"do NOT fit 40 GB and fit 80 GB.*tiled: .*not wgmma: .*up_proj +x80", out, re.DOTALL)

    found = json.loads(run("explain", tmp_path, "--format", "fp8", "--gpu", "t4", "--json")[1])
    assert (found["fits"], len(found["layers"])) == (False, 7 * 80 + 1)
    assert found["layers"][0]["bytes"] == 8192 * 8192 + 512 * 64 * 4
    assert found["layers"][0]["passed_over"][0]["kernel"] == "decode"


@pytest.mark.parametrize(
    ("before", "after", "wanted"),
    [
        ([], [], "float32"),
        (["--head"], [], "int4"),
        ([], ["--head"], "int4"),
        (["--head", "FP8"], [], "fp8"),
        ([], ["--head=nf4"], "nf4"),
    ],
)
def test_head_stands_alone_or_takes_a_format(run, folder, before, after, wanted):
    status, out, _ = run("explain", *before, folder, "--format", "int4", "--json", *after)
    assert status == 0 and json.loads(out)["layers"][-1]["format"].startswith(wanted)


def test_explain_fails_clearly(run, folder):
    for arguments, words in [
        (["--gpu", "z80"], "a100"),
        (["--head"], "--format"),
        (["--gpu", "a100", "--format", "int4", "--strict"], "cast the model"),
    ]:
        status, _, err = run("explain", folder, *arguments)
        assert status == 1 and words in err


def test_the_list_of_models_follows_the_engines_registry(run, monkeypatch):
    added = registry.Family("Newt", ("newt", "newt_moe"), print, ("experts",), "big ones are slow")
    for model_type in added.model_types:
        monkeypatch.setitem(registry.ARCHITECTURES, model_type, added)
    found = json.loads(run("list", "models", "--json")[1])["models"]
    assert sorted(name for entry in found for name in entry["model_types"]) == sorted(registry.ARCHITECTURES)
    assert {
        "family": "Newt",
        "model_types": ["newt", "newt_moe"],
        "loop": "fused",
        "packed": ["experts"],
        "caveat": "big ones are slow",
    } in found

    status, out, _ = run("list", "models")
    assert status == 0 and re.search(r"^Newt +newt, newt_moe +fused +experts$", out, re.M)
    assert "big ones are slow" in out


def test_the_list_of_kernels(run):
    def entries(*arguments):
        found = json.loads(run("list", "kernels", "--json", *arguments)[1])["kernels"]
        return {entry["kernel"].rpartition(".")[2]: entry for entry in found}

    t4, h100, b200 = (entries("--gpu", gpu) for gpu in ("t4", "h100", "b200"))
    assert [on["tiled_kernel"]["runs"] for on in (t4, h100, b200)] == [False, True, True]
    assert [on["wgmma_kernel"]["runs"] for on in (t4, h100, b200)] == [False, True, False]
    assert (
        h100["attention_kernel"]["requires"] == "mma_sync.bf16"
        and "self-check" in b200["tiled_kernel"]["status"]
    )
    assert all("never run on any GPU" in on["cutlass_nvfp4_sm100_kernel"]["status"] for on in (h100, b200))
    assert entries()["gather_kernel"]["runs"] == torch.cuda.is_available()
    assert re.search(
        r"wgmma +wgmma.wgmma_kernel +yes +wgmma.bf16 +runs\n", run("list", "kernels", "--gpu", "9.0")[1]
    )
