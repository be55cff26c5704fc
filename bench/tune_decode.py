"""Times the decode kernel over a grid of schedules, beside the one that it chooses for itself.

kernels/matmul/decode_schedule.cuh is fitted to this. A schedule prints as clusters, split, slots, stages,
in_flight, lead.
"""

import argparse
import copy
import itertools
import json
import statistics
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from timing import capture, cold_copies, parse_shapes, replay_us

import gemcut
from gemcut.backend.torch.ops.native import NativeWeight
from gemcut.core.abi import Matmul, Schedule
from gemcut.errors import CoreError


def chosen(weight: NativeWeight, rows: int) -> Schedule:
    gpu, schedule = torch.cuda.get_device_properties(), Schedule()
    limits = (
        gpu.multi_processor_count,
        gpu.shared_memory_per_block_optin,
        weight.core.architecture(weight.index),
    )
    weight.core.decode_schedule(Matmul(weight=weight.struct, m=rows), *limits, schedule)
    return schedule


def candidates(usual: Schedule, rows: int) -> Iterator[tuple[int, ...]]:
    blocks = torch.cuda.get_device_properties().multi_processor_count
    spreads = [(blocks // 2, 2), (blocks, 2)] if usual.split == 2 else [(blocks, 1), (2 * blocks, 1)]
    # Another stage of x takes about the room of a slot for every 8 rows.
    rings = [(usual.slots, usual.stages)] + [(usual.slots - rows // 8, usual.stages + 1)] * (rows >= 8)
    for spread, ring, in_flight, lead in itertools.product(spreads, rings, [2, 3, 4, 6], [2, 4, 8, 16]):
        yield *spread, *ring, in_flight, lead


def time_us(weights: list[NativeWeight], x: torch.Tensor, schedule: Schedule) -> float:
    for weight in weights:
        weight.schedule = schedule
    try:
        weights[0].decode(x, None)
    except CoreError:
        return float("inf")  # it does not fit
    graph = capture([partial(weight.decode, bias=None) for weight in weights], x)
    return statistics.median(replay_us(graph) for _ in range(3)) / len(weights)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", default="llama-3-8b")
    parser.add_argument("--formats", default="int4,nvfp4,fp8")
    parser.add_argument("--rows", default=[1, 8, 16], type=int, nargs="+")
    parser.add_argument("--json", type=Path, help="file for every time")
    options = parser.parse_args()
    torch.cuda.set_stream(torch.cuda.Stream())
    everything = []
    for format, (n, k) in itertools.product(options.formats.split(","), parse_shapes(options.shapes)):
        layer = gemcut.Linear.from_float(torch.randn(n, k, device="cuda", dtype=torch.bfloat16), format)
        weights = [copy.deepcopy(layer).matmul.native for _ in range(cold_copies(n, k, format))]
        for rows in options.rows:
            x = torch.randn(rows, k, device="cuda", dtype=torch.bfloat16)
            for weight in weights:
                weight.schedule = Schedule()
                weight.decode(x, None)  # the first launch does not overlap
            own = time_us(weights, x, Schedule())
            grid = candidates(chosen(weights[0], rows), rows)
            times = sorted((time_us(weights, x, Schedule(*values)), values) for values in grid)
            best, schedule = times[0]
            print(f"{format:6}{n:6}x{k:<6}{rows:3} rows: chosen {own:6.2f} us, best {best:6.2f} {schedule}")
            everything.append({"format": format, "n": n, "k": k, "rows": rows, "chosen": own, "times": times})
    if options.json:
        options.json.write_text(json.dumps(everything))


if __name__ == "__main__":
    main()
