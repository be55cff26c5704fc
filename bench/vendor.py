"""Times the cuBLASLt and CUTLASS routes against torch's own GEMM, on cold weights in a CUDA graph.

    python bench/vendor.py --shapes llama-3-8b --rows 4096,1

The quantised routes' times include quantising x and copying the packed weight into rows. "torch fp8" is the
bare product of two matrices that are FP8 already, with one scale each: a floor, not a rival.
"""

import argparse
import statistics
from collections.abc import Callable
from functools import cache, partial

import torch
from timing import Layer, capture, cold_copies, host_us, parse_shapes, replay_us
from torch import Tensor
from torch.nn.functional import linear

from gemcut import formats, quantizers
from gemcut.backend.torch.ops import vendor
from gemcut.backend.torch.ops.native import NativeWeight
from gemcut.core import cublaslt


@cache
def as_fp8(x: Tensor) -> Tensor:
    return x.to(torch.float8_e4m3fn)


def bare_fp8(weight: Tensor) -> Layer:
    codes, one = (weight * 50).to(torch.float8_e4m3fn), torch.ones((), device="cuda")
    return lambda x: torch._scaled_mm(as_fp8(x), codes.T, one, one, out_dtype=x.dtype)


def routes(n: int, k: int) -> dict[str, list[Layer]]:
    """Each route that this GPU can run, with enough weights that none stays in L2."""
    capability = torch.cuda.get_device_capability()
    weights = [
        torch.randn(n, k, device="cuda", dtype=torch.bfloat16) / 50 for _ in range(cold_copies(n, k, "bf16"))
    ]

    def quantized(kernel: Callable, weight: formats.QuantizedWeight) -> list[Layer]:
        packed, copies = formats.pack(weight), cold_copies(n, k, weight.format)
        return [partial(kernel, NativeWeight(packed.map(Tensor.clone)), bias=None) for _ in range(copies)]

    dense = {"torch": linear, "cublaslt": vendor.cublaslt, "cutlass_sm80": vendor.cutlass_sm80}
    if capability == (9, 0):
        dense["cutlass_sm90"] = vendor.cutlass_sm90
    found: dict[str, list[Layer]] = {
        name: [partial(kernel, weight=weight, bias=None) for weight in weights]
        for name, kernel in dense.items()
    }
    if capability >= (8, 9):
        found["torch fp8"] = [bare_fp8(weight) for weight in 2 * weights]
        found["fp8 channel"] = quantized(vendor.cublaslt_fp8, quantizers.quantize(weights[0], "fp8", -1))
    if capability == (9, 0):
        found["fp8 block"] = quantized(vendor.cublaslt_fp8, quantizers.quantize(weights[0], "fp8"))
    if w4a4 := {10: vendor.cutlass_nvfp4_sm100, 12: vendor.cutlass_nvfp4_sm120}.get(capability[0]):
        found["nvfp4"] = quantized(w4a4, quantizers.quantize(weights[0], "nvfp4"))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shapes", type=parse_shapes, default="llama-3-8b")
    parser.add_argument("--rows", default="4096,256,1")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    torch.cuda.set_stream(torch.cuda.Stream())

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, cuBLASLt {cublaslt.version()}, bf16")
    print("Median microseconds for a call, and that time over torch's")
    for n, k in arguments.shapes:
        layers = routes(n, k)
        for rows in map(int, arguments.rows.split(",")):
            x = torch.randn(rows, k, device="cuda", dtype=torch.bfloat16)
            for copies in layers.values():
                copies[0](x)  # libraries start up outside the capture
            graphs = {name: capture(copies, x) for name, copies in layers.items()}
            # The routes take turns, since the clock falls as the GPU warms up.
            rounds = [[replay_us(graph) for graph in graphs.values()] for _ in range(arguments.rounds)]
            times = {
                name: statistics.median(samples) / len(layers[name])
                for name, samples in zip(graphs, zip(*rounds, strict=True), strict=True)
            }
            cells = (f"{name} {time:.1f} ({time / times['torch']:.2f})" for name, time in times.items())
            print(f"{n}x{k} m={rows}: " + ", ".join(cells), flush=True)
    x = torch.randn(4, k, device="cuda", dtype=torch.bfloat16)
    print("Host: " + ", ".join(f"{name} {host_us(copies[0], x, 50):.1f}" for name, copies in layers.items()))


if __name__ == "__main__":
    with torch.inference_mode():
        main()
