"""`gemcut list`: what gemcut has, as a table or as JSON."""

import json
from collections.abc import Sequence
from dataclasses import asdict

from typer import Typer

from gemcut.cli import options

listing = Typer(no_args_is_help=True, rich_markup_mode=None, help="List what gemcut has.")

_ABOUT_MODELS = """\
fused: gemcut's engine runs the model. This needs sm_80 or later, 16-bit activations and quantised experts.
graph: the model's own forward, captured in a CUDA graph. stock: transformers' own loop.
A multimodal model goes by the model_type of its text_config. Embeddings, norms and routers are never packed,
and the head only with --head. `gemcut explain MODEL` gives the answer for one model on one GPU."""


@listing.command()
def models(as_json: options.Json = False) -> None:
    """Each architecture, the loop that generates with it, and the layers that are packed."""
    from gemcut.engine.architectures import families

    if as_json:
        entries = [
            {
                "family": entry.name,
                "model_types": entry.model_types,
                "loop": "fused",
                "packed": entry.packed,
                "caveat": entry.caveat,
            }
            for entry in families()
        ]
        print(json.dumps({"models": entries}, indent=1))
        return
    _print_table(
        [
            ("Family", "model_type", "Loop", "Packed"),
            *((one.name, ", ".join(one.model_types), "fused", ", ".join(one.packed)) for one in families()),
            ("Others like Llama", "any", "fused", "attention, mlp"),
            ("The rest", "any", "graph or stock", "linear layers, experts"),
        ]
    )
    caveats = [f"{entry.name}: {entry.caveat}." for entry in families() if entry.caveat]
    print("", _ABOUT_MODELS, *caveats, sep="\n")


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
    _print_table(rows)
    if device.capability is None:
        print("\nThere is no GPU here. Name one to see what it would run, as in --gpu a100.")


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
