"""`gemcut eval`, and the figures with which `gemcut quantize` ends."""

import json
import math

import pytest
import texts
import tiny
import torch

import gemcut
from gemcut.cli import main
from gemcut.models.evaluation import original as originals
from gemcut.models.evaluation import scores
from gemcut.models.evaluation import texts as built_in

ROWS = torch.randint(258, (4, 40), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(built_in, "TOKENS", 256)
    texts.byte_tokenizer().save_pretrained(tiny.saved("plain", vocab_size=258, initializer_range=0.1))
    (tmp_path / "ids.jsonl").write_text("\n".join(json.dumps({"input_ids": row}) for row in ROWS.tolist()))

    def command(line):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([*line.split(), "--device", "cpu"])
        return stop.value.code, *capsys.readouterr()

    return command


def test_the_figures_are_the_definitions(run):
    original, model = gemcut.load("plain", device="cpu"), gemcut.load("plain", "int4", device="cpu")
    ours, theirs = (tiny.output(one, ROWS)[:, :-1].double().softmax(-1) for one in (model, original))
    expected = {
        "tokens": 160,
        "perplexity": math.exp(model(ROWS, labels=ROWS).loss.item()),
        "original_perplexity": math.exp(original(ROWS, labels=ROWS).loss.item()),
        "kl": float((theirs * (theirs / ours).log()).sum(-1).mean()),
        "agreement": float((ours.argmax(-1) == theirs.argmax(-1)).float().mean()),
    }
    gemcut.save(model, "out")
    for line in ("plain --format int4", "out --against plain"):
        found = json.loads(run(f"eval {line} --text ids.jsonl --json")[1])
        assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-3)
    status, out, _ = run("eval out --text ids.jsonl")
    assert status == 0 and f"{expected['perplexity']:.2f}" in out and "--against" in out


@pytest.mark.parametrize(("kind", "layer"), [("llama", "mlp.up_proj"), ("mixtral", "mlp.experts")])
def test_the_layer_that_loses_most_is_listed_and_drawn(run, tmp_path, kind, layer):
    model = tiny.model(kind, vocab_size=258)
    model.save_pretrained("original")
    for weight in model.get_submodule(name := f"model.layers.1.{layer}").parameters():
        weight.data += 0.3 * weight.std() * torch.randn_like(weight)
    gemcut.save(gemcut.quantize(model, "int8"), "out")
    line = "eval out --against original --text ids.jsonl"
    found = json.loads(run(f"{line} --layers 99 --json")[1])
    assert found["layers"][0] == {"name": name, "kl": pytest.approx(found["kl"], rel=0.25)}
    assert len(found["layers"]) == (14 if kind == "llama" else 10)
    if kind == "llama":
        status, out, _ = run(f"{line} --layers 2 --plot losses.svg")
        assert status == 0 and f"--skip {name}" in out and layer in (tmp_path / "losses.svg").read_text()


def test_quantize_ends_with_the_figures_and_writes_them_to_the_card(run, tmp_path):
    status, out, _ = run(
        "quantize plain --format int4 --out out --calibrate self --calibrate-tokens 512 --seed 3"
    )
    found, card = (
        json.loads(run("eval out --against plain --tokens 256 --json")[1]),
        (tmp_path / "out/README.md").read_text(),
    )
    assert status == 0 and f"{found['kl']:.4f}" in out and found["parts"].keys() == {"prose", "code"}
    assert f"| KL divergence | {found['kl']:.4f} |" in card and "no measure" not in card
    assert "512 tokens that the model wrote itself" in card and not list((tmp_path / "out").glob(".*"))
    expected = gemcut.load(
        "plain", "int4", calibration=gemcut.Calibration(tokens=512, seed=3, device="cpu"), device="cpu"
    )
    tiny.assert_same_weights(gemcut.load("out", device="cpu"), expected)


def test_the_checkpoint_outlives_a_measurement_that_fails(run, tmp_path, monkeypatch):
    def saved(line):
        status, _, err = run(f"quantize {line} --format int4 --out out --overwrite")
        assert "no measure" in (tmp_path / "out/README.md").read_text() and gemcut.load("out", device="cpu")
        return status, err

    def interrupt(*args):
        raise KeyboardInterrupt

    tiny.saved("bare")
    status, err = saved("bare")
    assert status == 0 and "accuracy was not measured" in err and "tokenizer" in err
    (tmp_path / "out").rename("earlier")
    assert "quantised already" in saved("earlier")[1]  # against itself it would seem to have lost nothing
    monkeypatch.setattr(scores, "score", interrupt)
    assert saved("plain --no-eval")[0] == 0 and saved("plain")[0] == 130
    monkeypatch.setattr(originals, "fits_in_memory", lambda checkpoint: False)
    assert "too large" in saved("plain")[1]


def test_measuring_on_the_calibration_data_is_pointed_out(run):
    status, _, err = run("eval plain --format nvfp4 --calibrate ids.jsonl --text ./ids.jsonl")
    assert status == 0 and "flatters" in err


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("eval plain --text absent.txt", "No such file"),
        ("eval plain --layers 3", "give --against or --format"),
        ("eval plain --against plain --layers 3 --text ids.jsonl", "no quantised layers"),
        ("eval plain --format int4 --plot x.txt", ".png"),
        ("eval plain --calibrate self --text ids.jsonl", "--format"),
        ("eval plain --format int4 --seed 1", "give --calibrate"),
        (f"eval plain --against {tiny.SAMPLES / tiny.GPTQ}", "different vocabularies"),
        (f"eval {tiny.SAMPLES / tiny.GPTQ} --format int4", "quantised already"),
        ("quantize plain --format int4 --out out --calibrate absent.txt", "No such file"),
    ],
)
def test_a_mistake_gives_one_line(run, tmp_path, line, cause):
    status, out, err = run(line)
    assert (status, out) == (1, "") and err.startswith("error: ") and err.count("\n") == 1 and cause in err
    assert not (tmp_path / "out").exists()


@pytest.mark.gpu
def test_an_original_that_does_not_fit_on_the_gpu(run, monkeypatch):
    model, windows = gemcut.load("plain", "int4", dtype="bfloat16"), {"text": ROWS.tolist()}
    expected = scores.score(model, originals.load_original("plain", model), windows)
    monkeypatch.setattr(originals, "free_bytes", lambda device: 0)
    with pytest.warns(gemcut.SlowPathWarning, match="in turn"):
        assert scores.score(model, originals.load_original("plain", model), windows) == expected
