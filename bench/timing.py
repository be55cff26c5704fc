"""How the benchmarks time a layer: cold weights, in a CUDA graph."""

import time
from collections.abc import Callable

import torch

Layer = Callable[[torch.Tensor], torch.Tensor]

# N x K of a block's qkv, o, gate_up and down.
MODELS = {
    "llama-3-8b": "6144x4096,4096x4096,28672x4096,4096x14336",
    "llama-3-70b": "10240x8192,8192x8192,57344x8192,8192x28672",
    "llama-3.2-1b": "3072x2048,2048x2048,16384x2048,2048x8192",
    "qwen2.5-7b": "4608x3584,3584x3584,37888x3584,3584x18944",
    "qwen3-32b": "10240x5120,5120x8192,51200x5120,5120x25600",
}
BITS = {"bf16": 16, "int4": 4.125, "nvfp4": 4.5, "fp8": 8, "mxfp4": 4.25, "nf4": 4.5, "int8": 8.125}
COLD_BYTES = 250e6  # several times any L2


def parse_shapes(text: str) -> list[tuple[int, int]]:
    """A comma-separated list of NxK and of the names in MODELS."""
    shapes = ",".join(MODELS.get(entry, entry) for entry in text.split(",")).split(",")
    return [(int(n), int(k)) for n, k in (shape.split("x") for shape in shapes)]


def cold_copies(n: int, k: int, format: str) -> int:
    return max(4, int(COLD_BYTES / (n * k * BITS[format] / 8)) + 1)


def fastest_us(times: dict, keys: list[str], column: str) -> dict[str, float]:
    """From the scoreboard's times, each shape's for whichever of these contenders is fastest on it."""
    best: dict[str, float] = {}
    for key in keys:
        for shape, us in times[key].get(column, {}).items():
            best[shape] = min(us, best.get(shape, us))
    return best


def peers_of(times: dict, format: str) -> list[str]:
    return [key for key in times if key.startswith(f"{format}/") and "gemcut" not in key]


def capture(layers: list[Layer], x: torch.Tensor) -> torch.cuda.CUDAGraph:
    """Needs a current stream other than the default one."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()  # torch.cuda.graph would spend most of the time emptying caches
    try:
        for layer in layers:
            layer(x)
    finally:
        graph.capture_end()
    return graph


def replay_us(graph: torch.cuda.CUDAGraph) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()  # keeps the GPU busy, so that the timed replay is already queued
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3


def host_us(layer: Layer, x: torch.Tensor, calls: int = 200) -> float:
    """Host time of one eager call; the launch queue is deep enough not to block."""
    best = float("inf")
    for _ in range(5):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            layer(x)
        best = min(best, time.perf_counter() - start)
    return best / calls * 1e6
