"""Where release 0.2.0 kept what has since moved. Pickles name classes and functions by their module."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

# Old module -> name -> present module, all relative to `gemcut.models`.
MOVED = {
    "conv1d": {"DenseConv1D": "quantizing.conv1d"},
    "swap": {"_SavePretrained": "quantizing.swap", "_refuse_save_pretrained": "quantizing.swap"},
    "report": {"Explanation": "explaining.report", "LayerReport": "explaining.report"},
    "explain": {"Explanation": "explaining.report", "LayerReport": "explaining.report"},
    "decoding": {},
    "decoding.decoder": {"Decoder": "generation.decoder", "Loop": "generation.choice"},
    "decoding.switch": {"_blank_model": "generation.switch"},
}


class _OldModule(ModuleType):
    """Imports a name's present module only when the name is asked for."""

    def __getattr__(self, name: str) -> Any:
        homes = MOVED[self.__name__.removeprefix(f"{__package__}.")]
        if name not in homes:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__package__}.{homes[name]}"), name)


def register() -> None:
    for old in MOVED:
        module = sys.modules[f"{__package__}.{old}"] = _OldModule(f"{__package__}.{old}")
        module.__path__ = []  # so that it can be the parent of another
