"""The manual: its Python examples run, its commands exist and its links lead somewhere."""

import os
import re
import shlex
from pathlib import Path
from unittest import mock

import pytest
import tiny
import torch
import typer.main

from gemcut import cli, controls
from gemcut.routing.crossovers import FUSED_ROWS, W8A16_INPUTS, W8A16_ROWS, decode_rows

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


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
    return pytest.mark.parametrize(
        "page", [page for page in PAGES if having(page)], ids=lambda page: page.name
    )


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
    with mock.patch.dict(os.environ):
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
    routing = prose(ROOT / "docs/routing.md")
    assert f"Up to {decode_rows(True)} rows on Hopper, and {decode_rows(False)} " in routing
    assert f"More than {W8A16_ROWS} rows and {W8A16_INPUTS} inputs; Hopper" in routing
    assert f"Up to {FUSED_ROWS} rows" in prose(ROOT / "docs/generate.md")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert not broken
