"""The model card: what the folder holds, where it came from, and what opens it."""

import re
import shutil
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData, RepoCard

from gemcut import __version__
from gemcut.checkpoints import Source
from gemcut.checkpoints.writer import Written

CARD, ORIGINAL_CARD = "README.md", "README.original.md"
UNMEASURED = "This card reports no measure of accuracy."
_CALIBRATION = "_gemcut_calibration"  # of a model; users' pickles hold it, as a sentence
_INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")


def write_card(
    folder: Path,
    source: Source | None,
    original: Path | None,
    model: Any,
    method: str,
    layers: dict[str, Written],
    caveats: dict[str, list[str]],
) -> None:
    """`caveats` has, for each other reader, the reasons why it will not open the folder."""
    theirs = _metadata(original)
    is_ours = isinstance(theirs.get("tags"), list) and "gemcut" in theirs["tags"]
    if original and not is_ours:  # it may hold terms of use
        shutil.copyfile(original, folder / ORIGINAL_CARD)
    # A folder's path is the user's own business, so only a repository is named.
    base = theirs.get("base_model") if is_ours else source and source.repository
    metadata = {key: theirs[key] for key in _INHERITED if _is_text(theirs.get(key))}
    if isinstance(base, str):
        metadata |= {"base_model": base, "base_model_relation": "quantized"}
    header = ModelCardData(library_name="transformers", tags=["gemcut", method], **metadata)

    schemes = Counter(layer.description for layer in layers.values())
    origin = f" of {_text(base)}" if isinstance(base, str) else ""
    calibration = f"{_text(note)} " if (note := vars(model).get(_CALIBRATION)) else ""
    lines = [
        f"---\n{header.to_yaml()}\n---\n",
        f"# Quantised {_text(type(model).__name__)}\n",
        f"A checkpoint{origin} in the {method} format, written by gemcut {__version__}.\n",
        "| Weights | Layers |\n|---|--:|",
        *(f"| {scheme} | {count} |" for scheme, count in schemes.most_common()),
        f"\n{calibration}All other weights are unquantised.\n",
        f"## Accuracy\n\n{UNMEASURED}\n",
        "## Loading it\n",
        '```python\nimport gemcut\n\nmodel = gemcut.load("this folder, or its id on Hugging Face")\n```\n',
    ]
    for reader, reasons in caveats.items():
        verdict = f"cannot open it: {_text('; '.join(reasons))}" if reasons else "has no known obstacle to it"
        lines.append(f"- {reader[0].upper() + reader[1:] if ' ' in reader else reader} {verdict}.")
    if (folder / ORIGINAL_CARD).exists():
        lines.append(f"\nThe original model's card, with its terms, is [{ORIGINAL_CARD}]({ORIGINAL_CARD}).")
    (folder / CARD).write_text("\n".join(lines) + "\n", encoding="utf-8", errors="replace")


def note_calibration(model: Any, sentence: str) -> None:
    vars(model)[_CALIBRATION] = sentence


def add_accuracy(folder: Path, method: str, figures: dict[str, str]) -> None:
    """Puts figures into a card that has been written. It is replaced whole, or not at all."""
    table = "".join(f"\n| {_text(name)} | {_text(value)} |" for name, value in figures.items())
    card, draft = folder / CARD, folder / f".{CARD}.new"
    head, _, tail = card.read_text("utf-8").partition(f"\n{UNMEASURED}\n")
    try:
        text = f"{head}\n{_text(method)}\n\n| Measure | Value |\n|---|--:|{table}\n{tail}"
        draft.write_text(text, encoding="utf-8", errors="replace")
        draft.replace(card)
    finally:
        draft.unlink(missing_ok=True)


def _metadata(card: Path | None) -> dict[str, Any]:
    with suppress(Exception):  # YAML fails in many ways, and the card itself is kept in any case
        return RepoCard(card.read_text("utf-8-sig", errors="replace")).data.to_dict() if card else {}
    return {}


def _is_text(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(isinstance(v, str) for v in value))


def _text(value: str) -> str:
    """Names come from the model and its source. Escaped, they make no markup, link or new line."""
    return re.sub(r"[\\`*_\[\]<>&|#!~$@]|:(?=/)", r"\\\g<0>", " ".join(value.split()))
