"""What `--plot` draws. matplotlib is optional, so it is imported only then."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gemcut.errors import ArgumentError

if TYPE_CHECKING:
    from gemcut.cli.measure import Timing
    from gemcut.models.evaluation.layers import LayerLoss

_IN_A_BLOCK = re.compile(r".*?\.(\d+)\.(.+)")


def draw_timings(results: dict[str, "Timing"], batch: int, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    panels = {
        "tokens per second": [batch * 1e3 / timing.step_ms for timing in results.values()],
        "first token, ms": [timing.first_token_ms for timing in results.values()],
        "peak memory, GB": [(timing.peak_bytes or 0) / 1e9 for timing in results.values()],
    }
    panels = {name: values for name, values in panels.items() if any(values)}
    figure = Figure(figsize=(10, 1.2 + 0.5 * len(results)), layout="constrained")
    figure.suptitle(title)
    colours = ["tab:green"] + ["tab:gray"] * (len(results) - 1)
    for axes, (name, values) in zip(
        figure.subplots(1, len(panels), sharey=True), panels.items(), strict=True
    ):
        axes.bar_label(axes.barh(list(results), values, color=colours), fmt="%.3g", padding=3)
        axes.set(xlabel=name, ylim=(len(results) - 0.5, -0.5), xlim=(0, 1.2 * max(values)))
        axes.spines[["top", "right"]].set_visible(False)
    _save(figure, path)


def draw_layers(layers: "Sequence[LayerLoss]", title: str, path: Path) -> None:
    """A heat map, with a column for each block and a row for each of its layers."""
    from matplotlib.figure import Figure

    cells = {}
    for layer in layers:
        found = _IN_A_BLOCK.fullmatch(layer.name)
        cells[(found[2], found[1]) if found else (layer.name, "-")] = layer.kl
    kinds, blocks = (list(dict.fromkeys(place[axis] for place in cells)) for axis in (0, 1))
    grid = [[cells.get((kind, block), float("nan")) for block in blocks] for kind in kinds]
    figure = Figure(figsize=(max(8, 3.5 + 0.22 * len(blocks)), 1.6 + 0.32 * len(kinds)), layout="constrained")
    figure.suptitle(title, parse_math=False)
    axes = figure.subplots()
    figure.colorbar(axes.imshow(grid, cmap="Reds", vmin=0, aspect="auto"), label="part of the KL")
    axes.set_xticks(range(len(blocks)), blocks, fontsize=7)
    axes.set_yticks(range(len(kinds)), kinds, parse_math=False)
    axes.set_xlabel("block")
    _save(figure, path)


def _save(figure: Any, path: Path) -> None:
    try:
        figure.savefig(path, dpi=150)
    except OSError as error:
        raise ArgumentError(f"cannot write {path} ({error.strerror}); choose another place") from error
