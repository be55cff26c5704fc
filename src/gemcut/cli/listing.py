"""`gemcut list kernels`."""

import json
from dataclasses import asdict

from typer import Typer

from gemcut.cli import options

listing = Typer(no_args_is_help=True, rich_markup_mode=None, help="List what gemcut has.")


@listing.command()
def kernels(gpu: options.Gpu = None, as_json: options.Json = False) -> None:
    """Each kernel, the instructions that it needs, and whether the GPU runs it."""
    from gemcut.routing.listing import list_kernels

    device = options.described_device(gpu)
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
