"""`gemcut bench`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import gemcut
from gemcut.cli import options, plots

if TYPE_CHECKING:
    from gemcut.cli.measure import Timing


def bench(
    source: options.Model,
    format: options.Format = None,
    random_weights: Annotated[
        bool, Option("--random-weights", help="Read only the config. Implied if MODEL is a config.json.")
    ] = False,
    batch: Annotated[int, Option(min=1, help="Prompts at once.")] = 1,
    prompt_tokens: Annotated[int, Option(min=1, help="The length of each prompt.")] = 128,
    new_tokens: Annotated[int, Option(min=2, help="The length of each answer.")] = 256,
    repeats: Annotated[int, Option(min=1, help="Timed calls after the first.")] = 3,
    plot: Annotated[Path | None, Option(help="Draw the comparison to this PNG, SVG or PDF file.")] = None,
    routes: Annotated[
        bool, Option("--routes", help="Instead, time each kernel that can run the model's layers.")
    ] = False,
    activations: options.Activations = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Time `generate` beside the stock loop, over the same layers and over unquantised ones."""
    if plot:
        options.check_plot(plot)

    import torch

    from gemcut.cli.measure import Workload, check_workload, expand, measure
    from gemcut.formats.base import dtype_name
    from gemcut.models.loading.load import folder_of_config

    model = gemcut.load(
        source,
        format and format.lower(),
        weights="random" if random_weights or folder_of_config(source) else "stored",
        activations=activations and activations.lower(),
        device=device,
        dtype=dtype,
        revision=revision,
        trust_remote_code=trust_remote_code,
    )
    if routes:
        from gemcut.cli.time_routes import report

        return print(report(model, model.dtype))
    work = Workload(batch, prompt_tokens, new_tokens)
    check_workload(model, work)
    formats, loop = options.formats_of(model), gemcut.explain(model, batch).loop
    assert loop is not None
    results: dict[str, Timing] = {}

    def run(name: str) -> None:
        print(f"timing {name} ...", file=sys.stderr, flush=True)
        results[name] = measure(model, work, repeats)

    run(f"{formats}, {loop.kind} loop")
    gemcut.set_fast_generate(model, False)
    if loop.kind != "stock":
        run(f"{formats}, stock loop")
    if formats != options.UNQUANTISED:
        try:
            expand(model)
            run(f"{dtype_name(model.dtype)}, stock loop")
        except torch.OutOfMemoryError:
            print("the unquantised model does not fit this GPU, and is left out", file=sys.stderr)

    where = torch.cuda.get_device_name(model.device) if model.device.type == "cuda" else "CPU"
    title = f"{where}, batch {batch}, {prompt_tokens} prompt and {new_tokens} new tokens"
    print(f"{title}\n{_table(results, batch)}\n\nThe {loop.kind} loop: {loop.reason}.")
    if plot:
        plots.draw_timings(results, batch, title, plot)


def _table(results: dict[str, "Timing"], batch: int) -> str:
    rows = [["", "first token", "per step", "tokens/s", "memory floor", "peak memory"]]
    for name, timing in results.items():
        rows.append(
            [
                name,
                f"{timing.first_token_ms:.0f} ms",
                f"{timing.step_ms:.2f} ms",
                f"{batch * 1e3 / timing.step_ms:.1f}",
                f"{timing.floor_ms / timing.step_ms:.0%}",
                "-" if timing.peak_bytes is None else options.size(timing.peak_bytes),
            ]
        )
    width = max(map(len, results))
    return "\n".join(name.ljust(width) + "".join(cell.rjust(14) for cell in cells) for name, *cells in rows)
