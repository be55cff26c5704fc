"""`gemcut chat`, and the options that it shares with `gemcut generate`."""

import io
import re
import sys

import pytest
import tiny
import torch
from generation import with_lora

import gemcut
from gemcut.cli import main
from gemcut.engine.runner import Runner

TEMPLATE = (
    "{% for one in messages %}{{ 'w6' if one.role == 'system' else 'w7' }} {{ one.content }} {% endfor %}w7"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    folder = tiny.saved(tmp_path_factory.mktemp("chat") / "plain", initializer_range=0.1)
    tiny.add_tokenizer(folder, TEMPLATE)
    return folder


@pytest.fixture
def run(folder, capsys, monkeypatch):
    def run(command, *arguments, typed=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed)))
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([command, str(folder), "--device", "cpu", "--max-new-tokens", "5", *map(str, arguments)])
        return stop.value.code, *capsys.readouterr()

    return run


def answer(model, prompt):
    ids = torch.tensor([prompt], device=model.device)
    tokens = model.generate(input_ids=ids, max_new_tokens=5)[0, len(prompt) :]
    return [token for token in tokens.tolist() if token > 2]


def numbers(line):
    return [int(word[1:]) if word != "<unk>" else 3 for word in line.split()]


@pytest.mark.parametrize(
    ("device", "format"),
    [("cpu", None), ("cpu", "int4"), pytest.param("cuda", "int4", marks=pytest.mark.gpu)],
)
def test_turns_build_on_each_other_and_on_the_cache(run, folder, device, format):
    typed = (
        b"\xef\xbb\xbf"
        + b"w20 " * 14
        + b"\\\r\nw21\r\n\r\nw22\n"
        + b"w9 " * 60
        + b"\n/reset\nw22\n/exit\nw9\n"
    )
    dtype = "float16" if device == "cuda" else "float32"
    options = ["--format", format] * bool(format) + ["--device", device, "--dtype", dtype]
    status, out, err = run("chat", *options, "--system", "w30", typed=typed)
    model, first = gemcut.load(folder, format, device=device, dtype=dtype), [6, 30, 7, *[20] * 14, 21, 7]
    second = [*first, *answer(model, first), 7, 22, 7]
    assert status == 0
    assert list(map(numbers, out.splitlines())) == [
        answer(model, one) for one in (first, second, [6, 30, 7, 22, 7])
    ]
    assert f"16 of the prompt's {len(second)} were cached" in err and "start again with /reset" in err


def test_ctrl_c_stops_an_answer_and_not_the_chat(run, monkeypatch):
    calls, step = iter(range(99)), Runner.run

    def interrupted(self, cache, *more):
        if len(more[1]) == 1 and next(calls) == 2:
            raise KeyboardInterrupt
        return step(self, cache, *more)

    monkeypatch.setattr(Runner, "run", interrupted)
    status, out, err = run("chat", typed=b"w20\nw21\n")
    assert status == 0 and len(out.splitlines()) == 2
    assert re.search(r"\[2 tokens .*, stopped.*\n\[5 tokens", err), (out, err)


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_sampling_options(run, command):
    def said(*options):
        return run(command, *options, typed=b"w20")[1].split()

    drawn = said("--top-p", 0.99, "--seed", 1)
    assert drawn == said("--top-p", 0.99, "--seed", 1) != said() == said("--temperature", 9, "--top-k", 1)
    assert "`top_p` must be a number from 0 to 1" in run(command, "--top-p", 2, typed=b"w20")[2]


def test_an_adapter_and_a_system_prompt(run, folder, tmp_path):
    pytest.importorskip("peft")
    plain, prompt = gemcut.load(folder, device="cpu"), [6, 30, 7, 20, 7]
    before, adapted = answer(plain, prompt), with_lora(plain)
    adapted.save_pretrained(tmp_path)
    for command in ("generate", "chat"):
        out = run(command, "--adapter", tmp_path, "--system", "w30", typed=b"w20")[1]
        assert numbers(out) == answer(adapted, prompt) != before
    assert "holds no adapter" in run("chat", "--adapter", folder)[2]
    assert "needs a chat template" in run("generate", "--raw", "--system", "w30", typed=b"w20")[2]
