"""Draws the chart in docs/speed.md from a file written by `scoreboard.py --json`."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure
from timing import fastest_us, peers_of

TITLES = {"int4": "int4", "nvfp4": "NVFP4", "fp8": "FP8"}


def block_us(times: dict, keys: list[str], rows: str) -> float:
    return sum(fastest_us(times, keys, rows).values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    times = json.loads(options.json.read_text())
    counts = [rows for rows in times["bf16/nn_linear"] if rows != "host"]
    dense = [block_us(times, ["bf16/nn_linear"], rows) for rows in counts]

    figure = Figure(figsize=(10, 3.2), layout="constrained")
    panels = figure.subplots(1, len(TITLES), sharey=True)
    for axes, (format, title) in zip(panels, TITLES.items(), strict=True):
        for label, keys, colour in [
            ("gemcut", [f"{format}/gemcut"], "#0b7a75"),
            ("best peer", peers_of(times, format), "#c2571a"),
        ]:
            speeds = [us / block_us(times, keys, rows) for us, rows in zip(dense, counts, strict=True)]
            axes.plot(counts, speeds, "o-", color=colour, label=label)
        axes.axhline(1, color="grey", linestyle=":", label="bfloat16 cuBLAS")
        axes.set(title=title, xlabel="rows")
        axes.tick_params(axis="x", labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set(ylabel="speed over bfloat16", ylim=(0, None))
    panels[-1].legend(frameon=False)
    figure.savefig(options.picture, dpi=110)


if __name__ == "__main__":
    main()
