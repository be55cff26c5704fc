"""`gemcut bench --routes`: every kernel that can run a model's layers, timed on this GPU."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median

import torch
from torch import Tensor, nn

import gemcut
from gemcut.backend.routes import problem_for
from gemcut.backend.torch.dispatch import describe, function
from gemcut.backend.torch.linear import Linear
from gemcut.core.abi import driver_version
from gemcut.errors import ArgumentError
from gemcut.formats.base import dtype_name
from gemcut.formats.tiles import Layout
from gemcut.routing import methods

ROWS = (1, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096)
_METHODS = (*methods.CORE_MATMULS, methods.DEQUANTIZE)
_MOST_DECODE_ROWS = 128  # it reads the weights again for every 16
_COLD_BYTES = 1 << 28  # of like layers that take turns, so that none is found in L2


def report(model: nn.Module, dtype: torch.dtype) -> str:
    """A Markdown table of microseconds, with a line for each shape of layer and each route."""
    alike: defaultdict[tuple[Layout, torch.device], list[Linear]] = defaultdict(list)
    for layer in model.modules():
        if isinstance(layer, Linear) and layer.codes.is_cuda:
            alike[layer.packed.layout, layer.codes.device].append(layer)
    if not alike or dtype == torch.float32:
        raise ArgumentError(
            "--routes times quantised layers on a GPU, in 16 bits; give --format and --dtype, or leave it out"
        )
    lines = [["Layer", "Route", *(f"{rows:,}" for rows in ROWS)], ["---", "---", *["--:"] * len(ROWS)]]
    for (layout, place), layers in alike.items():
        some = layers[: max(1, _COLD_BYTES // layers[0].packed.nbytes)]
        with torch.cuda.device(place), torch.inference_mode():
            for name, cells in _time_layers(some, dtype).items():
                lines.append([f"{layout.format} {layout.n} x {layout.k}", name, *cells])
    table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    legend = "Microseconds a call, by rows. The rules choose the bold route."
    return f"{_machine(place, dtype)}\n\n{legend}\n\n{table}"


def _time_layers(layers: list[Linear], dtype: torch.dtype) -> dict[str, list[str]]:
    first, found = layers[0], dict[str, list[str]]()
    layout, place = first.packed.layout, first.codes.device
    device, inputs = describe(place), torch.randn(max(ROWS), layout.k, device=place, dtype=dtype)
    for method in _METHODS:
        is_unasked = method is methods.W4A8 and not first.policy.activations
        if is_unasked or method.objection(problem_for(layout, 1, dtype_name(dtype)), device, first.policy):
            continue
        calls = [partial(function(method.call), layer.matmul.native) for layer in layers]
        cells = found[method.name] = []
        for rows in ROWS:
            is_chosen = first.matmul.route(rows, dtype, device).method is method
            is_timed = is_chosen or method is not methods.DECODE or rows <= _MOST_DECODE_ROWS
            cell = f"{_microseconds(calls, inputs[:rows]):.1f}" if is_timed else ""
            cells.append(f"**{cell}**" if is_chosen else cell)
    return found


def _microseconds(calls: Sequence[Callable[[Tensor, None], Tensor]], x: Tensor) -> float:
    calls[0](x, None)  # cuBLAS sets itself up, as it cannot in a capture
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for call in calls:
            call(x, None)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(6)]
    for mark in marks:
        graph.replay()
        mark.record()
    marks[-1].synchronize()
    return median(map(torch.cuda.Event.elapsed_time, marks, marks[1:])) * 1e3 / len(calls)


def _machine(place: torch.device, dtype: torch.dtype) -> str:
    gpu, driver = torch.cuda.get_device_properties(place), ".".join(map(str, driver_version() or "?"))
    return (
        f"{gpu.name} (sm_{gpu.major}{gpu.minor}, {gpu.multi_processor_count} SMs), driver for CUDA {driver}, "
        f"torch {torch.__version__}, gemcut {gemcut.__version__}, {dtype_name(dtype)}"
    )
