"""`gemcut explain` and `gemcut list kernels`."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option, Typer

from gemcut.cli import options
from gemcut.errors import SlowPathError

if TYPE_CHECKING:
    from gemcut.routing.devices import Device

Gpu = Annotated[
    str | None,
    Option(help="Such as a100 or rtx4090, or a compute capability such as 8.7.", show_default="this machine"),
]
Json = Annotated[bool, Option("--json", help="Give everything as JSON.")]

FROM_CONFIG = "This goes by the config alone. gemcut.explain on the loaded model goes by its weights."

listing = Typer(no_args_is_help=True, rich_markup_mode=None, help="List what gemcut has.")


def explain(
    source: options.Model,
    format: options.Format = None,
    gpu: Gpu = None,
    rows: Annotated[int, Option(min=1, help="Tokens in one call: the batch, or the prompt.")] = 1,
    as_json: Json = False,
    strict: options.Strict = False,
    group_size: options.GroupSize = None,
    symmetric: options.Symmetric = False,
    head: options.Head = False,
    skip: options.Skip = None,
    dtype: options.Dtype = None,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Say which kernel each layer would run, and why. It needs no GPU, and fetches no weights."""
    device = _device(gpu)

    from gemcut.models.explain import explain_on
    from gemcut.models.outline import outline

    if Path(source).name == "config.json" and Path(source).is_file():
        source = str(Path(source).parent)
    model = outline(
        source,
        format and format.lower(),
        dtype=dtype,
        group_size=group_size,
        symmetric=symmetric or None,
        head=head,
        skip=skip or (),
        revision=revision,
        trust_remote_code=trust_remote_code,
    )
    found = explain_on(model, rows, device)
    found = replace(found, notes=(*found.notes, FROM_CONFIG))
    print(json.dumps(found.as_dict(), indent=1) if as_json else found)
    if strict and (slow := [layer for layer in found.layers if layer.slow]):
        raise SlowPathError(f"{len(slow)} layers would be slow, {slow[0].name} because {slow[0].reason}")


@listing.command()
def kernels(gpu: Gpu = None, as_json: Json = False) -> None:
    """Each kernel, the instructions that it needs, and whether the GPU runs it."""
    from gemcut.routing.listing import list_kernels

    device = _device(gpu)
    entries = list_kernels(device)
    if as_json:
        print(json.dumps({"device": device.name, "kernels": [asdict(entry) for entry in entries]}, indent=1))
        return
    rows = [("Route", "Kernel", "Native", "Needs", f"On {device.name}")] + [
        (
            entry.route or "-",
            entry.kernel,
            "yes" if entry.compiled else "no",
            entry.requires or "-",
            entry.status,
        )
        for entry in entries
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    if device.capability is None:
        print("\nThere is no GPU here. Name one to see what it would run, as in --gpu a100.")


def _device(gpu: str | None) -> "Device":
    if gpu is None:
        from gemcut.backend.torch.routes import default_device

        return default_device()
    from gemcut.routing.devices import named_gpu

    return named_gpu(gpu)
