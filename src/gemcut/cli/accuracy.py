"""How `eval` and `quantize` show what they measured."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gemcut.models.evaluation.layers import LayerLoss
    from gemcut.models.evaluation.scores import Scores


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
