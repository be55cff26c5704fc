"""Draws the README's chart from the table in docs/reference/speed.md, so the figures stand in one place."""

import argparse
from itertools import dropwhile, takewhile
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

PAGE = Path(__file__).parents[1] / "docs/reference/speed.md"
HEADER = "| Model | ms a token | Floor, ms |"


class Speed(NamedTuple):
    """In tokens a second."""

    model: str
    measured: float
    floor: float


def read_speeds(page: Path = PAGE) -> list[Speed]:
    """The table's rows, less those that have no floor."""
    lines = dropwhile(lambda line: not line.startswith(HEADER), page.read_text().splitlines())
    rows = [line.split("|")[1:4] for line in takewhile(str.strip, lines)][2:]
    if not rows:
        raise SystemExit(f"{page} has no table that begins {HEADER}")
    return [
        Speed(model.strip(), 1e3 / float(step_ms), 1e3 / float(floor_ms))
        for model, step_ms, floor_ms in rows
        if floor_ms.strip()
    ]


def draw(speeds: list[Speed]) -> Figure:
    models, measured, floors = zip(*speeds, strict=True)
    figure = Figure(figsize=(8.5, 0.9 + 0.27 * len(speeds)), layout="constrained")
    axes = figure.subplots()
    floor_bars = axes.barh(models, floors, color="#d5dcdf", label="memory floor, computed")
    bars = axes.barh(models, measured, color="#0b7a75", label="gemcut, measured")
    # Rounded to tens, since the times have only two or three digits.
    axes.bar_label(floor_bars, [f"{round(one, -1):,.0f}" for one in floors], padding=4, color="#5c666b")
    axes.bar_label(bars, [f"{round(one, -1):,.0f}" for one in measured], label_type="center", color="white")
    axes.set(xticks=[], xlim=(0, 1.08 * max(floors)), ylim=(len(speeds) - 0.5, -0.5))
    axes.tick_params(axis="y", length=0)
    axes.spines[:].set_visible(False)
    axes.legend(handles=[bars, floor_bars], frameon=False, loc="upper right")
    figure.suptitle("Tokens a second for one user: model.generate() on an H200, with 4-bit weights")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path, nargs="?", default=PAGE.with_suffix(".png"))
    draw(read_speeds()).savefig(parser.parse_args().picture, dpi=110)


if __name__ == "__main__":
    main()
