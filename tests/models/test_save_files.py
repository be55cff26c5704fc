"""What `save` takes over from the model's source: its other files, its draft layers and its card."""

import copy
import html
import json
import re

import pytest
import tiny
import torch
import transformers
from huggingface_hub import PyTorchModelHubMixin, metadata_load
from markdown_it import MarkdownIt
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import gemcut
from gemcut.checkpoints import Checkpoint
from gemcut.errors import CheckpointError
from gemcut.models.saving import companions

NAME = "owner/model"
OWN = {"config.json", "generation_config.json", "model.safetensors", "README.md"}
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:gemcut can load")


def files(folder):
    return {file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()}


def write(folder, *names, text=None):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text or name)


def load(source, *arguments, **options):
    return gemcut.load(source, *arguments, device="cpu", **options)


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


@pytest.mark.parametrize("on_the_hub", [False, True])
def test_all_files_come_along_but_for_other_weights(tmp_path, hub, on_the_hub):
    folder, out = tiny.saved(tmp_path / "plain"), tmp_path / "out"
    kept = {"normalizer.json", "additional_chat_templates/tools.jinja", "spk_dict.pt", "NOTICE"}
    kept |= {"1_Pooling/config.json", "2_Dense/model.safetensors"}
    write(folder, *kept, "pytorch_model.bin", "consolidated.safetensors", "model.gguf", "recipe.yaml")
    write(folder, "original/params.json", "original/consolidated.00.pth", ".git/config", "optimizer.pt")
    hub.publish(NAME, folder)
    model = load(NAME if on_the_hub else folder, "int4")
    gemcut.save(model, out)
    assert files(out) == OWN | kept and all((out / name).read_text() == name for name in kept)
    assert not any("consolidated" in path or "gguf" in path for path in hub.requests)

    gemcut.save(model, out, tokenizer=tiny.add_tokenizer(tmp_path / "other"), overwrite=True)
    assert {"normalizer.json", "tokenizer.json"} < files(out) and not (
        out / "additional_chat_templates"
    ).exists()


def test_files_that_are_left_out_are_named(tmp_path, monkeypatch):
    folder = tiny.saved(tmp_path / "plain")
    write(tmp_path, "private", "base/vocab.txt")
    write(folder, "corpus.txt", text="x" * 2000)
    for name, target in {"notes": "private", "README.md": "private", "vocab.txt": "base/vocab.txt"}.items():
        (folder / name).symlink_to(tmp_path / target)
    monkeypatch.setattr(companions, "MAX_BYTES", 1000)
    with pytest.warns(UserWarning, match=r"(?=.*corpus\.txt is over).*notes is a link"):
        gemcut.save(load(folder, "int4"), tmp_path / "out")
    assert files(tmp_path / "out") == OWN | {"vocab.txt"}


def test_a_hub_that_fails_loses_no_file_in_silence(tmp_path, hub):
    folder, out = tiny.saved(tmp_path / "plain"), tmp_path / "out"
    write(folder, "vocab.txt", "unusual.json")
    hub.publish(NAME, folder)
    model = load(NAME, "int4")
    hub.failing = "vocab"
    with pytest.raises(CheckpointError, match=r"could not download vocab\.txt"):
        gemcut.save(model, out)
    assert not out.exists()
    for hub.failing, cause in ("/tree/", "only the usual ones"), (".", "only those in the cache"):
        with pytest.warns(UserWarning, match=cause):
            gemcut.save(model, out, overwrite=True)
        assert "vocab.txt" in files(out)


@pytest.mark.parametrize("by_gemcut", [False, True])
def test_the_files_are_those_of_the_revision_that_was_loaded(tmp_path, hub, by_gemcut):
    for branch in ("old", "main"):
        write(tiny.saved(tmp_path / branch), "vocab.txt", text=branch)
        hub.publish(NAME, tmp_path / branch, branch)
    for branch in ("old", "main", "old"):  # the last time, both are in the cache
        if by_gemcut:
            model = load(NAME, "int4", revision=branch)
        else:
            model = gemcut.quantize(AutoModelForCausalLM.from_pretrained(NAME, revision=branch), "int4")
        gemcut.save(model, tmp_path / "out", overwrite=True)
        assert (tmp_path / "out/vocab.txt").read_text() == branch


def test_a_revision_that_cannot_be_told_is_warned_of(tmp_path, hub):
    for branch in ("old", "main"):  # with the same weights
        write(tmp_path / "plain", "vocab.txt", text=branch)
        hub.publish(NAME, tmp_path / "plain" if branch == "main" else tiny.saved(tmp_path / "plain"), branch)
    for branch in ("main", "old"):
        model = AutoModelForCausalLM.from_pretrained(NAME, revision=branch)
    model.config._commit_hash = None  # which older releases of transformers record
    with pytest.warns(UserWarning, match="does not record which revision"):
        gemcut.save(gemcut.quantize(model, "int4"), tmp_path / "out")


def test_plain_draft_layers_come_along(tmp_path):
    drafts = {
        "mtp.fc.weight": torch.randn(64, 128),
        "mtp.layers.0.mlp.experts.down_proj": torch.randn(2, 8, 8),
    }
    with tiny.edit_tensors(tiny.saved(tmp_path / "plain")) as tensors:
        tensors.update(drafts)
    stock = AutoModelForCausalLM.from_pretrained(tmp_path / "plain")
    for model in (load(tmp_path / "plain", "int4"), gemcut.quantize(stock, "int4")):
        gemcut.save(model, tmp_path / "out", overwrite=True)
        saved = load_file(tmp_path / "out/model.safetensors")
        assert all(torch.equal(saved[name], drafts[name]) for name in drafts)
        reader = Checkpoint.open(tmp_path / "out").reader
        assert reader.ignores("mtp.fc") and reader.ignores("mtp.layers.0.mlp.experts.1.down_proj")


def test_quantised_draft_layers_keep_their_values(tmp_path):
    folder = tiny.saved(tmp_path / "gptq", num_hidden_layers=3)
    weights, _ = tiny.quantize_folder(folder, tiny.GPTQ_SETTINGS, lambda _, n, k: tiny.gptq(n, k))
    with tiny.edit_json(folder / "config.json") as config:
        config.update(num_hidden_layers=2, num_nextn_predict_layers=1)
    model, layer = load(folder), "model.layers.2.mlp.up_proj"
    gemcut.save(model, tmp_path / "out")
    stored = Checkpoint.open(tmp_path / "out").contents()[f"{layer}.weight"]
    assert torch.equal(stored.read(torch.device("cpu")).dequantize(), weights[layer])

    with tiny.edit_tensors(folder) as tensors:
        del tensors[f"{layer}.scales"]
    with pytest.warns(UserWarning, match="draft layers of .* are not saved.*no `scales`"):
        gemcut.save(model, tmp_path / "without")
    assert not any("layers.2" in name for name in load_file(tmp_path / "without/model.safetensors"))


def test_a_model_is_no_tokenizer(tmp_path):
    model = gemcut.quantize(tiny.model(), "int4")
    with pytest.raises(gemcut.GemcutError, match="`tokenizer`"):
        gemcut.save(model, tmp_path / "out", tokenizer=model)


def readers_that_cannot(card):
    return re.findall(r"(?m)^- (.*?) cannot", card)


def test_the_card(tmp_path, hub):
    folder, original = (
        tiny.saved(tmp_path / "plain", "mixtral"),
        "---\nlicense: mit\ndatasets: [a]\n---\nTerms",
    )
    write(folder, "README.md", text=original)
    hub.publish(NAME, folder)
    gemcut.save(load(NAME, "nvfp4"), tmp_path / "once")
    gemcut.save(load(tmp_path / "once"), tmp_path / "twice")
    for out in (tmp_path / "once", tmp_path / "twice"):
        metadata, text = metadata_load(out / "README.md"), (out / "README.md").read_text()
        assert (metadata["license"], metadata["base_model"]) == ("mit", NAME) and "datasets" not in metadata
        assert re.search(r"(?m)^\| nvfp4.*\| 26 \|$", text) and str(tmp_path) not in text
        assert readers_that_cannot(text) == ["Stock transformers"]
        assert (out / "README.original.md").read_text() == original


@pytest.mark.parametrize("key", ["base_model", "license"])
def test_what_the_source_says_stays_text_in_the_card(tmp_path, key):
    text = "<b>a</b> [b](c) `d` *e* ![f](g)\n---\n# h &amp;"
    header = f"---\ntags: [gemcut]\n{key}: {json.dumps(text)}\n---\n"
    write(tiny.saved(tmp_path / "plain"), "README.md", text=header)
    gemcut.save(load(tmp_path / "plain", "int4"), tmp_path / "out")
    assert metadata_load(tmp_path / "out/README.md")[key] == text
    body = (tmp_path / "out/README.md").read_text().split("\n---\n", 1)[1]
    page = MarkdownIt().render(body)
    assert page.count("<h1>") == 1 and not any(tag in page for tag in ("<b>", "<a ", "<em>", "<img"))
    assert (html.escape(" ".join(text.split())) in page) == (key == "base_model")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252"])
def test_a_card_saved_on_windows_keeps_its_licence(tmp_path, encoding):
    text = "---\r\nlicense: mit\r\n---\r\nCaf\u00e9"
    (tiny.saved(tmp_path / "plain") / "README.md").write_bytes(text.encode(encoding))
    gemcut.save(load(tmp_path / "plain", "int4"), tmp_path / "out")
    assert metadata_load(tmp_path / "out/README.md")["license"] == "mit"


def test_another_librarys_save_pretrained_is_refused(tmp_path):
    class Denoiser(torch.nn.Sequential):  # as diffusers' models are
        def save_pretrained(self, folder):
            torch.save(self.state_dict(), folder / "weights.pt")

    class Published(torch.nn.Sequential, PyTorchModelHubMixin):
        pass

    for module in (Denoiser(torch.nn.Linear(64, 64)), Published(tiny.model())):
        gemcut.quantize(torch.nn.ModuleList([module]), "int4")
        with pytest.raises(CheckpointError, match="state_dict"):
            copy.deepcopy(module).save_pretrained(tmp_path)
    assert not files(tmp_path)

    gemcut.quantize(Denoiser(tiny.model()), "int4").save_pretrained(tmp_path)  # a wrapper may delegate
    assert files(tmp_path)
