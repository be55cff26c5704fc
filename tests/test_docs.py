"""The manual: its examples run, its links lead somewhere, and its reference leaves nothing out."""

import inspect
import json
import os
import re
import runpy
import shlex
from dataclasses import fields
from importlib import import_module
from pathlib import Path
from unittest import mock

import pytest
import tiny
import torch
import typer.main

import gemcut
from gemcut import cli, controls, errors
from gemcut.engine.architectures.registry import ARCHITECTURES
from gemcut.routing import GemmDispatch
from gemcut.routing.crossovers import FUSED_ROWS, W4A8_ROWS, W8A16_INPUTS, W8A16_ROWS, decode_rows

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
REFERENCE = DOCS / "reference"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def label(page):
    return page.relative_to(ROOT).as_posix()


def blocks(page, language):
    """Each block's text, after enough empty lines that a traceback names the page's own line."""
    text = page.read_text()
    found = [block for block in FENCE.finditer(text) if block[1] == language]
    return ["\n" * text.count("\n", 0, block.start(2)) + block[2] for block in found]


def prose(page):
    return FENCE.sub("", page.read_text())


def commands(page):
    lines = "\n".join(blocks(page, "sh")).replace("\\\n", " ")
    return re.findall(r"^(?:\w+=\S+ )*gemcut ([^|>\n]*)", lines, re.MULTILINE)


def pages(having):
    return pytest.mark.parametrize("page", [page for page in PAGES if having(page)], ids=label)


@pytest.fixture
def readers_folder(tmp_path, monkeypatch):
    """Tiny models lie under the names that examples use, since a folder comes before the Hub."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    plain = tiny.saved(
        tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.bfloat16, max_position_embeddings=256
    )
    tiny.add_tokenizer(plain, chat_template="{{ messages[0].content }}")
    tiny.copy_sample(tiny.GPTQ, tmp_path / "path/to").rename("path/to/gptq-model")


@pages(lambda page: blocks(page, "python"))
def test_examples_run(page, readers_folder):
    names, settings = {"__name__": "__main__"}, controls.snapshot()
    with mock.patch.dict(os.environ), mock.patch.dict(ARCHITECTURES):
        for block in blocks(page, "python"):
            exec(compile(block, page, "exec"), names)
    assert controls.snapshot() == settings, "an example left a process-wide setting changed"


@pages(commands)
def test_commands_and_their_options_exist(page):
    for line in commands(page):
        command, words = typer.main.get_command(cli.app), shlex.split(line, comments=True)
        while words and hasattr(command, "commands") and not words[0].startswith("-"):
            assert words[0] in command.commands, line
            command = command.commands[words.pop(0)]
        if command.name == "run":  # the rest belongs to another program
            continue
        known = {"--help", *(name for one in command.params for name in one.opts + one.secondary_opts)}
        assert {word.partition("=")[0] for word in words if word.startswith("--")} <= known, line


def test_the_row_limits_are_the_rules_own():
    routing = prose(DOCS / "internals/routing.md")
    assert f"Up to {decode_rows(True)} rows on Hopper, and {decode_rows(False)} " in routing
    assert f"More than {W8A16_ROWS} rows and {W8A16_INPUTS} inputs; Hopper" in routing
    assert f"{W4A8_ROWS} rows or more and over {W8A16_INPUTS} inputs; Hopper" in routing
    assert f"Up to {FUSED_ROWS} rows the engine" in routing


def sections(page):
    """The text under each heading, by the heading's anchor."""
    _, *parts = re.split(r"^#+ (.*)", prose(page), flags=re.MULTILINE)
    anchors = (re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in parts[::2])
    return dict(zip(anchors, parts[1::2], strict=True))


def links(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        yield (page.parent / path if path else page).resolve(), anchor


def test_links_lead_somewhere():
    broken = [
        f"{label(page)}: {target}#{anchor}"
        for page in PAGES
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in sections(target))
    ]
    assert not broken


def test_the_index_lists_every_page():
    index = DOCS / "README.md"
    listed = {target for target, _ in links(index)} | {index.resolve()}
    assert {page.resolve() for page in DOCS.rglob("*.md")} <= listed


def test_the_pages_that_the_source_names_exist():
    files = [file for folder in ("src", "bench", "tools", "tests") for file in (ROOT / folder).rglob("*.py")]
    named = {path for file in files for path in re.findall(r"\bdocs/[\w/-]+\.md", file.read_text())}
    assert not {path for path in named if not (ROOT / path).exists()}


def code_words(page):
    """Every name that the page sets as code."""
    return set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", prose(page)) + blocks(page, "python"))))


@pytest.mark.parametrize(
    ("module", "page"),
    [
        ("gemcut", "api.md"),
        ("gemcut.routing", "api.md"),
        ("gemcut.backend.jax", "api.md"),
        ("gemcut.availability", "availability.md"),
        ("gemcut.blas", "blas.md"),
        ("gemcut.controls", "controls.md"),
    ],
)
def test_the_reference_names_every_export(module, page):
    # Those two pages give a rule in place of each setting's getter and setter, and each `_result` form.
    by_rule = r"^[gs]et_|_result$" if module in ("gemcut.controls", "gemcut.blas") else "^$"
    named = code_words(REFERENCE / page)
    assert not {
        name for name in import_module(module).__all__ if not {name, re.sub(by_rule, "", name)} & named
    }


def test_the_reference_names_every_error():
    assert {name for name, _ in inspect.getmembers(errors, inspect.isclass)} <= code_words(
        REFERENCE / "api.md"
    )


def test_the_reference_names_every_argument():
    functions = [one for name in gemcut.__all__ if inspect.isfunction(one := getattr(gemcut, name))]
    methods = [one for name, one in vars(gemcut.Engine).items() if inspect.isfunction(one) and name[0] != "_"]
    for page, callables in {
        "api.md": [*functions, gemcut.Calibration, gemcut.Config],
        "engine.md": [gemcut.Engine, *methods],
        "layers.md": [gemcut.Linear.from_float, gemcut.Experts.from_float],
    }.items():
        names = {name for one in callables for name in (one.__name__, *inspect.signature(one).parameters)}
        assert not names - {"self"} - code_words(REFERENCE / page), page


def each_command(command, name="gemcut"):
    if not hasattr(command, "commands"):
        yield name, command
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from each_command(subcommand, f"{name} {word}")


def flags(text):
    return set(re.findall(r"(?<![\w-])--[a-z][\w-]*", " ".join(re.findall(r"`([^`]+)`", text))))


@pytest.mark.parametrize("name", dict(each_command(typer.main.get_command(cli.app))))
def test_the_reference_gives_each_commands_options(name):
    """A command's section names its options, or links to a group of shared ones that does."""
    command = dict(each_command(typer.main.get_command(cli.app)))[name]
    taken = {flag for one in command.params for flag in one.opts + one.secondary_opts if flag[0] == "-"}
    page = sections(REFERENCE / "cli.md")
    own = page[name.replace(" ", "-")]
    shared = " ".join(page[anchor] for anchor in re.findall(r"\]\(#([\w-]+)\)", own))
    assert not taken - flags(own + shared)
    table = " ".join(re.findall(r"^\| (`--.*?) \|", own, re.MULTILINE))
    assert not flags(table) - taken


def variables_read():
    """Those that the source spells out as it asks for them, and those that the levers put together."""
    asked = re.compile(
        r"""(?:environ(?:\.get\(|\[)|getenv\(|is_switched_on\()"([A-Z]\w+)"|"(\w+)" in os\.environ"""
    )
    files = [ROOT / "setup.py", *(ROOT / "src").rglob("*.py")]
    names = {"".join(groups) for file in files for groups in asked.findall(file.read_text())}
    with mock.patch.object(os.environ, "get", wraps=os.environ.get) as get:
        GemmDispatch.from_env()
    return names | {call.args[0] for call in get.call_args_list}


def test_the_reference_names_every_environment_variable():
    read, named = variables_read(), code_words(REFERENCE / "environment.md")
    assert not read - named
    assert not {name for name in named if name.startswith("GEMCUT_")} - read
    assert not {field.name for field in fields(GemmDispatch)} - named


def test_the_table_of_models_is_the_registrys(capsys):
    with pytest.raises(SystemExit):
        cli.main(["list", "models", "--json"])
    rows = [
        f"| {one['family']} | `{'`, `'.join(one['model_types'])}` | {one['loop']} | "
        f"{', '.join(one['packed'])} |"
        for one in json.loads(capsys.readouterr().out)["models"]
    ]
    table = re.findall(r"^\|.*", sections(DOCS / "start/models.md")["the-fused-families"], re.MULTILINE)
    assert table[2:] == rows, "docs/start/models.md should have these rows:\n" + "\n".join(rows)


def test_the_chart_can_be_drawn_from_the_table(tmp_path):
    chart = runpy.run_path(str(ROOT / "bench/chart.py"))
    speeds = chart["read_speeds"]()
    assert all(0 < speed.measured < speed.floor for speed in speeds)
    chart["draw"](speeds).savefig(tmp_path / "speed.png")
