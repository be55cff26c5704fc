"""Reads a data file: JSON Lines or a JSON array by its suffix, and otherwise text."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from gemcut.errors import ArgumentError
from gemcut.models.corpus.documents import KEYS, MOST_RECORDS, Document, documents

MOST_BYTES = 256 << 20
_JSON_LINES = (".jsonl", ".ndjson")
_NOT_PROSE = (".csv", ".tsv", ".parquet", ".arrow", ".xlsx", ".gz", ".zip", ".zst", ".pdf", ".docx")


def read_file(place: str | os.PathLike[str]) -> list[Document]:
    path = Path(os.path.expanduser(place))  # noqa: PTH111 (pathlib's raises for an unknown user)
    name, suffix = os.fspath(place), path.suffix.lower()
    if suffix in _NOT_PROSE:
        raise _convert(name, f"is a {suffix} file")
    text = _text(path, name)
    if suffix in _JSON_LINES or suffix == ".json":
        return documents(islice(_records(text, name), MOST_RECORDS), name)
    if _starts_with_record(text):
        raise ArgumentError(f"{name} holds JSON Lines, but its name says text; end the name in .jsonl")
    return documents([(text, name)], name)


def _starts_with_record(text: str) -> bool:
    with suppress(ValueError, RecursionError):
        first = json.loads(text.lstrip().partition("\n")[0])
        return isinstance(first, dict) and any(key in first for key in KEYS)
    return False


def _text(path: Path, name: str) -> str:
    try:
        size = path.stat().st_size
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MOST_BYTES + 1 if size <= MOST_BYTES else 0)  # a pipe's size is always 0
    except UnicodeError:
        raise _convert(name, "is not UTF-8") from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ArgumentError(
            f"cannot read {name!r:.200} ({cause}); name a text or JSON Lines file, or pass texts in a list"
        ) from None
    if max(size, len(text)) > MOST_BYTES:
        raise ArgumentError(f"{name} is over the limit of {MOST_BYTES >> 20} MiB; give a part of it")
    if "\0" in text:
        raise _convert(name, "is not UTF-8 text, since it holds NUL bytes")
    return text


def _records(text: str, name: str) -> Iterator[tuple[Any, str]]:
    """Reads JSON Lines or one JSON value. Both are found under either suffix, so the content decides."""
    with suppress(ValueError, RecursionError):
        whole = json.loads(text)
        is_array = isinstance(whole, list) and whole and not _is_one_record(whole)
        return iter(
            [(record, f"{name}, item {index}") for index, record in enumerate(whole)]
            if is_array
            else [(whole, name)]
        )
    if text.lstrip().partition("\n")[0].strip() in ("[", "{", "[{"):  # one value over many lines
        return iter([(_parse(text, name, 1), name)])
    lines = ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())
    return ((_parse(line, name, number), f"{name}, line {number}") for number, line in lines)


def _is_one_record(array: list) -> bool:
    """Whether a top-level array is one row of token ids or one chat, and not a list of records."""
    return isinstance(array[0], int) or (isinstance(array[0], dict) and "role" in array[0])


def _parse(text: str, name: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        place, cause = f"line {first_line + error.lineno - 1}, column {error.colno}", error.msg
    except (ValueError, RecursionError):
        place, cause = f"line {first_line}", "too deep, or a number too long"
    raise ArgumentError(f"{name}, {place}, is not JSON ({cause}); correct it, or end a text's name in .txt")


def _convert(name: str, problem: str) -> ArgumentError:
    return ArgumentError(f"{name} {problem}; save it as text or JSON Lines, in UTF-8")
