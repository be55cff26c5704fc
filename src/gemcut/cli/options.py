"""Options that several commands share, and what they stand for."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option
from typer.core import TyperGroup

import gemcut
from gemcut.errors import ArgumentError
from gemcut.models.explaining.report import size_text

if TYPE_CHECKING:
    from gemcut.routing import devices

UNQUANTISED = "unquantised"
_LIKE_THE_REST = "same"  # the value that a bare --head is given

Model = Annotated[str, Argument(metavar="MODEL", help="A checkpoint folder, or a model id on Hugging Face.")]
Format = Annotated[
    str | None,
    Option(help="Quantise a plain model to int4, int8, nf4, fp8, nvfp4 or mxfp4; dense only routes it."),
]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N.", show_default="the GPU if there is one")]
Dtype = Annotated[str | None, Option(help="bfloat16, float16 or float32.", show_default="the checkpoint's")]
GroupSize = Annotated[
    int | None,
    Option(help="Inputs that share a scale; -1 is a whole row.", show_default="by format and layer"),
]
Symmetric = Annotated[
    bool | None,
    Option(
        "--symmetric/--no-symmetric",
        help="int4 without zero points: faster, but less accurate.",
        show_default="in experts alone",
    ),
]
Head = Annotated[
    Any,
    Option(
        "--head",
        parser=lambda value: value and (value == _LIKE_THE_REST or value.lower()),
        metavar="[FORMAT]",
        help="Quantise the output head too, to this format or else like the rest.",
        show_default=False,
    ),
]
Skip = Annotated[list[str] | None, Option(help="Leave layers of this name plain. May be repeated.")]
Calibrate = Annotated[
    str | None,
    Option(
        metavar="self|FILE",
        help="Quantise more accurately, on text that the model writes or on a text or JSON Lines file.",
    ),
]
CalibrateTokens = Annotated[
    int | None, Option(help="The most tokens to calibrate on.", show_default="by device and data")
]
CalibrateSeed = Annotated[
    int | None, Option("--seed", help="Decides the calibration text.", show_default="0")
]
Activations = Annotated[
    str | None,
    Option(metavar="fp8", help="Let 4-bit weights meet FP8 activations from 128 rows up, on Hopper."),
]
Expand = Annotated[bool, Option("--expand", help="Round stored weights that cannot stay packed to 16 bits.")]
Strict = Annotated[bool, Option("--strict", help="Fail if a layer would take a slow path.")]
Gpu = Annotated[
    str | None,
    Option(help="Such as a100 or rtx4090, or a compute capability such as 8.7.", show_default="this machine"),
]
Json = Annotated[bool, Option("--json", help="Give everything as JSON.")]
Revision = Annotated[str | None, Option(help="A branch, tag or commit on Hugging Face.")]
TrustRemoteCode = Annotated[
    bool, Option("--trust-remote-code", help="Run the code that comes with the model.")
]


class Commands(TyperGroup):
    """Lets `--head` stand alone or take a format, since typer has no option whose value may be left out."""

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        name, command, words = super().resolve_command(ctx, args)
        if command and any(parameter.name == "head" for parameter in command.params):
            words = [
                f"--head={_LIKE_THE_REST}" if word == "--head" and not _is_format(following) else word
                for word, following in zip(words, [*words[1:], "-"], strict=False)
            ]
        return name, command, words


def _is_format(word: str) -> bool:
    from gemcut.formats import FORMATS  # it imports torch

    return word.lower() in FORMATS


def calibration(data: str | None, tokens: int | None, seed: int | None, device: str | None) -> Any:
    """The work is done where --device says."""
    if data is not None:
        return gemcut.Calibration(data, tokens=tokens, seed=seed or 0, device=device)
    if tokens is not None or seed is not None:
        raise ArgumentError("--calibrate-tokens and --seed say how to calibrate; give --calibrate too")
    return None


def formats_of(model: Any) -> str:
    formats = {
        module.format for module in model.modules() if isinstance(module, gemcut.Linear | gemcut.Experts)
    }
    return ", ".join(sorted(formats)) or UNQUANTISED


def described_device(gpu: str | None) -> "devices.Device":
    if gpu is None:
        from gemcut.backend.torch.dispatch import default_device

        return default_device()
    from gemcut.routing.devices import named_gpu

    return named_gpu(gpu)


def size(count: int) -> str:
    return size_text(count, kilobytes=False)


def check_plot(path: Path) -> None:
    if not find_spec("matplotlib"):
        raise ArgumentError("--plot needs matplotlib; install it, or gemcut's `plot` extra")
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir() or path.is_dir():
        raise ArgumentError(f"--plot must name a .png, .svg or .pdf file in an existing folder, not {path}")
