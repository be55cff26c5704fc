"""Times the Hopper kernels over a grid of tilings, beside the one that they choose for themselves.

kernels/matmul/hopper/tiling.cuh is fitted to this. A tiling prints as tokens, outputs, groups, teams, split,
pair, stages, clusters, band, lead.
"""

import argparse
import copy
import itertools
import json
import statistics
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from timing import capture, cold_copies, parse_shapes, replay_us

import gemcut
from gemcut.backend.torch.ops.native import NativeWeight
from gemcut.core.abi import KERNEL_CODES, Matmul, Tiling
from gemcut.formats.tiles import ceil_div

WGMMA_PATCHES = [
    (t, 64 * g, g) for t in (16, 32, 48, 64, 80, 96, 128, 144, 176, 192, 256) for g in (1, 2, 3, 4)
]
W8A8_PATCHES = [
    (t * g, o, g)
    for t in (64, 128)
    for o in (64, 80, 96, 112, 128, 160, 192)
    for g in (1, 2, 3, 4)
    if t * g <= 256
]
W4A8_PATCHES = [(t, 64 * g, g) for t in (128, 192, 256) for g in (1, 2, 3)]
PATCHES = {"wgmma": WGMMA_PATCHES, "w8a8": W8A8_PATCHES, "w4a8": W4A8_PATCHES}
KINDS = {"w8a8": ("fp8", "w8a8"), "w4a8": ("int4", "w4a8")}  # any other is a format, for wgmma


def complete(
    weight: NativeWeight, rows: int, kernel: str, tiling: Tiling, shared_bytes: int
) -> Tiling | None:
    """The tiling with the deepest ring that fits, or for an empty one the kernel's own choice."""
    call = Matmul(weight=weight.struct, tiling=tiling, m=rows, type=1)
    blocks, result = torch.cuda.get_device_properties().multi_processor_count, Tiling()
    return (
        None
        if weight.core.hopper_tiling(call, KERNEL_CODES[kernel], blocks, shared_bytes, result)
        else result
    )


def candidates(weight: NativeWeight, rows: int, kernel: str, leads: list[int]) -> Iterator[Tiling]:
    gpu = torch.cuda.get_device_properties()
    whole, blocks = gpu.shared_memory_per_block_optin - 2048, gpu.multi_processor_count
    for tokens, outputs, groups in PATCHES[kernel]:
        patch_rows = ceil_div(rows, tokens)
        if tokens * patch_rows > max(1.5 * rows, PATCHES[kernel][0][0]):
            continue
        if tokens < min(rows / 4, 128) or (rows >= 1024 and tokens * outputs < 128 * 96):
            continue
        for teams, share, split, pair in itertools.product([1, 2, 3, 4], [1, 2, 4], [1, 2, 3, 4, 6], [1, 2]):
            # A block that takes a half or a quarter of a multiprocessor leaves room for the next kernel's.
            if groups * teams * share > 4 or (share > 1 and rows > 256) or (pair == 2 and rows < 1024):
                continue
            patches = patch_rows * ceil_div(weight.n, outputs * pair)
            room = blocks * share // (split * pair)
            if patches * split * pair < min(blocks / 2, weight.n / 64) or (
                split * teams > 1 and patches > room
            ):
                continue
            for band, lead in itertools.product(
                [4, 16] if patch_rows > 8 else [4], leads if rows <= 256 else [8]
            ):
                clusters = ceil_div(patches, ceil_div(patches, room))
                wanted = Tiling(tokens, outputs, groups, teams, split, pair, 0, clusters, band, lead)
                if tiling := complete(weight, rows, kernel, wanted, whole // share):
                    yield tiling


def time_us(
    weights: list[NativeWeight], x: torch.Tensor, kernel: str, tiling: Tiling, exact: torch.Tensor
) -> float:
    for weight in weights:
        weight.tiling = tiling
    layers = [partial(getattr(weight, kernel), bias=None) for weight in weights]
    error = torch.linalg.vector_norm(layers[0](x) - exact) / torch.linalg.vector_norm(exact)
    if not error < (0.008 if kernel == "wgmma" else 0.04):
        raise ArithmeticError(f"relative error {error:.3g} with {values(tiling)}")
    graph = capture(layers, x)
    if len(x) < 1024:
        return min(replay_us(graph) for _ in range(2)) / len(layers)
    return statistics.mean(time.sleep(0.01) or replay_us(graph) for _ in range(2)) / len(layers)


def values(tiling: Tiling) -> list[int]:
    return [getattr(tiling, name) for name, *_ in tiling._fields_]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", default="llama-3-8b")
    parser.add_argument("--kinds", default="int4,nvfp4,fp8,w8a8,w4a8")
    parser.add_argument("--rows", default=[16, 32, 64, 128, 256, 1024, 4096], type=int, nargs="+")
    parser.add_argument("--leads", default=[8], type=int, nargs="+")
    parser.add_argument("--json", type=Path, help="file to which a line is added for each problem")
    options = parser.parse_args()
    torch.cuda.set_stream(torch.cuda.Stream())
    for kind, (n, k) in itertools.product(options.kinds.split(","), parse_shapes(options.shapes)):
        format, kernel = KINDS.get(kind, (kind, "wgmma"))
        layer = gemcut.Linear.from_float(torch.randn(n, k, device="cuda", dtype=torch.bfloat16) / 50, format)
        dense = layer.dequantize().bfloat16()
        pool = [NativeWeight(copy.deepcopy(layer.packed)) for _ in range(cold_copies(n, k, format))]
        for weight in pool:
            weight.queue()  # the first launch would not overlap
        for rows in options.rows:
            x = torch.randn(rows, k, device="cuda", dtype=torch.bfloat16)
            run = partial(time_us, pool if rows < 1024 else pool[:3], x, kernel, exact=x @ dense.T)
            chosen = complete(
                pool[0],
                rows,
                kernel,
                Tiling(),
                torch.cuda.get_device_properties().shared_memory_per_block_optin,
            )
            own = run(chosen), values(chosen)
            times = sorted(
                [own, *((run(t), values(t)) for t in candidates(pool[0], rows, kernel, options.leads))]
            )
            best, tiling = times[0]
            print(f"{kind:6}{n:6}x{k:<6}{rows:5}: chosen {own[0]:7.2f} us, best {best:7.2f} {tiling}")
            if options.json:
                with options.json.open("a") as file:
                    print(
                        json.dumps(
                            {"kind": kind, "n": n, "k": k, "rows": rows, "chosen": own, "times": times}
                        ),
                        file=file,
                    )
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
