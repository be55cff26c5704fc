"""Times the tiled kernel over a grid of tilings, beside the one that it chooses for itself.

kernels/matmul/tiled_schedule.cuh is fitted to this. A tiling prints as tokens, outputs, teams, split.
"""

import argparse
import copy
import itertools
from collections.abc import Iterator
from functools import partial

import torch
from timing import capture, cold_copies, parse_shapes, replay_us

import gemcut
from gemcut.backend.torch.ops.native import NativeWeight, limits
from gemcut.core.abi import Tiling
from gemcut.errors import CoreError
from gemcut.formats.tiles import STRIP, ceil_div


def candidates(rows: int, n: int) -> Iterator[tuple[int, ...]]:
    """Those that keep most of the GPU busy."""
    sms = limits(0).multiprocessors
    for tokens, teams, strips, split in itertools.product([32, 64], [2, 4, 8], range(1, 17), range(1, 9)):
        blocks = ceil_div(rows, tokens) * ceil_div(n, STRIP * strips) * split
        is_busy = blocks >= 0.7 * sms * ceil_div(blocks, sms) and (split == 1 or blocks <= 2 * sms)
        if is_busy and tokens <= max(rows, 32) and strips * teams % 4 == 0:
            yield tokens, STRIP * strips, teams, split


def time_us(weights: list[NativeWeight], x: torch.Tensor, choice: tuple[int, ...]) -> float:
    for weight in weights:
        weight.tiling = Tiling(**dict(zip(("tokens", "outputs", "teams", "split"), choice, strict=True)))
    try:
        weights[0].tiled(x, None)
    except CoreError:
        return float("inf")  # it does not fit
    graph = capture([partial(weight.tiled, bias=None) for weight in weights], x)
    return min(replay_us(graph) for _ in range(2)) / len(weights)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", default="llama-3-8b")
    parser.add_argument("--formats", default="int4,fp8")
    parser.add_argument("--rows", default=[32, 64, 128, 256], type=int, nargs="+")
    options = parser.parse_args()
    torch.cuda.set_stream(torch.cuda.Stream())
    for format, (n, k) in itertools.product(options.formats.split(","), parse_shapes(options.shapes)):
        layer = gemcut.Linear.from_float(torch.randn(n, k, device="cuda", dtype=torch.bfloat16), format)
        weights = [copy.deepcopy(layer).matmul.native for _ in range(cold_copies(n, k, format))]
        for rows in options.rows:
            x = torch.randn(rows, k, device="cuda", dtype=torch.bfloat16)
            t = layer.matmul.native.tiled_tiling(x)
            chosen = t.tokens, t.outputs, t.teams, t.split
            times = {one: time_us(weights, x, one) for one in (chosen, *candidates(rows, n))}
            best = min(times, key=times.__getitem__)
            found = f"chosen {times[chosen]:7.2f} us {chosen}, best {times[best]:7.2f} {best}"
            print(f"{format:6}{n:6}x{k:<6}{rows:5}: {found}")


if __name__ == "__main__":
    main()
