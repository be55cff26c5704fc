"""The text that a model is measured on. By default it is Python's own, so nothing is fetched."""

import inspect
import sys
from importlib import import_module

from gemcut.errors import ArgumentError
from gemcut.models.corpus.documents import Document
from gemcut.models.corpus.windows import Reader, windows

WINDOW, TOKENS = 512, 8192
_MODULES = (
    "argparse",
    "configparser",
    "difflib",
    "fractions",
    "ipaddress",
    "logging",
    "statistics",
    "tarfile",
)
_PYTHON = f"Python {sys.version_info.major}.{sys.version_info.minor}"
BUILT_IN = f"the language reference and the standard library of {_PYTHON}"

Texts = dict[str, list[list[int]]]  # windows, by the name of their kind


def built_in() -> dict[str, list[Document]]:
    try:
        prose = list(import_module("pydoc_data.topics").topics.values())
        code = [inspect.getsource(import_module(name)) for name in _MODULES]
    except (ImportError, OSError) as error:
        raise ArgumentError(
            f"this Python lacks its reference or its sources ({error}); give --text"
        ) from None
    kinds = {"prose": prose, "code": code}
    return {kind: [Document("\n".join(dict.fromkeys(texts)), BUILT_IN)] for kind, texts in kinds.items()}


def in_windows(kinds: dict[str, list[Document]], reader: Reader, tokens: int) -> Texts:
    """The kinds share the tokens equally."""
    return {
        kind: windows(found, reader, tokens // len(kinds), WINDOW, seed=0) for kind, found in kinds.items()
    }
