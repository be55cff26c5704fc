"""How `eval` and `quantize` show what they measured."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from gemcut.errors import ArgumentError

if TYPE_CHECKING:
    from gemcut.models.evaluation.layers import LayerLoss
    from gemcut.models.evaluation.scores import Scores


_IN_A_BLOCK = re.compile(r".*?\.(\d+)\.(.+)")


def figures(scores: "Scores") -> dict[str, str]:
    shown = {"Perplexity": f"{scores.perplexity:.2f}"}
    if scores.kl is not None:
        shown["Original's perplexity"] = f"{scores.original_perplexity:.2f}"
        shown["KL divergence"] = f"{scores.kl:.4f}"
        shown["Top-token agreement"] = f"{scores.agreement:.1%}"
    return shown


def table(total: "Scores", parts: "dict[str, Scores]") -> str:
    columns = {"all": total, **parts} if len(parts) > 1 else {"": total}
    rows = [(name, [figures(one)[name] for one in columns.values()]) for name in figures(total)]
    lines = (
        f"{name:22}" + "".join(f" {cell:>9}" for cell in cells) for name, cells in [("", columns), *rows]
    )
    return "\n".join(line.rstrip() for line in lines)


def layer_table(worst: "Sequence[LayerLoss]", every: "Sequence[LayerLoss]") -> str:
    total, width = sum(layer.kl for layer in every), max(len(layer.name) for layer in worst)
    lines = [f"{'Layers that lose most':{max(width, 21)}} {'KL':>9} {'share':>7}"]
    for layer in worst:
        share = f"{layer.kl / total:.1%}" if total > 0 else "-"
        lines.append(f"{layer.name:{max(width, 21)}} {layer.kl:9.4f} {share:>7}")
    return "\n".join([*lines, f"To leave one unquantised: --skip {worst[0].name}"])


def draw(layers: "Sequence[LayerLoss]", title: str, path: Path) -> None:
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
    try:
        figure.savefig(path, dpi=150)
    except OSError as error:
        raise ArgumentError(f"cannot write {path} ({error.strerror}); choose another place") from error
