"""`gemcut.Calibration`."""

import os
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch

from gemcut.engine.options import number
from gemcut.errors import ArgumentError
from gemcut.models.arguments import check_tokenizer
from gemcut.models.corpus.documents import Document, from_values
from gemcut.models.corpus.files import read_file
from gemcut.models.parallel.placement import DeviceLike, choose_device
from gemcut.quantizers.grids import GRIDS

SELF = "self"
FEWEST_TOKENS, MOST_TOKENS = 64, 1 << 24


@dataclass(frozen=True, eq=False)
class Calibration:
    """What `calibration=` takes where the data alone is not enough. It reads and checks the data at once.

    Args:
        data: "self", for text that the model writes; the path of a text or JSON Lines file; or a collection
            of texts, chats or token ids.
        tokens: The most to calibrate on. By default 16,384 on the CPU, and on a GPU 131,072 of the model's
            own or 262,144 of the data's.
        seed: Decides the model's text, or the sample of the data.
        device: Where the work is done. By default the GPU if there is one, wherever the model lies.
        tokenizer: In place of that of the model's checkpoint.
    """

    data: Any = field(default=SELF, repr=False)
    _: KW_ONLY
    tokens: int | None = None
    seed: int = 0
    device: DeviceLike | None = None
    tokenizer: Any = field(default=None, repr=False)
    _documents: list[Document] | None = field(init=False, repr=False)  # None for the model's own text

    def __post_init__(self) -> None:
        if self.tokens is not None:
            object.__setattr__(
                self, "tokens", number("tokens", self.tokens, least=FEWEST_TOKENS, most=MOST_TOKENS)
            )
        object.__setattr__(self, "seed", number("seed", self.seed, least=0, most=2**63 - 1))
        if self.device is not None:
            choose_device(self.device)
        check_tokenizer(self.tokenizer)
        if isinstance(self.data, str | os.PathLike):
            found = None if self.data == SELF else read_file(self.data)
        else:
            found = from_values(self.data)
        object.__setattr__(self, "_documents", found)


def checked(calibration: Any, format: str | None) -> Calibration | None:
    """Turns the `calibration` argument of `load` or `quantize` into settings, if the format supports it."""
    if calibration is None:
        return None
    if format not in GRIDS:
        formats = ", ".join(GRIDS)
        if format is None:
            raise ArgumentError(
                f"calibration says how to quantise; give a `format` (--format) too: {formats}"
            )
        raise ArgumentError(
            f"calibration serves {formats}; choose one of those, or leave it out for {format}"
        )
    return calibration if isinstance(calibration, Calibration) else Calibration(calibration)


def work_device(calibration: Calibration, model_device: torch.device) -> torch.device:
    if calibration.device is None and model_device.type == "cuda":
        return model_device
    return choose_device(calibration.device)
