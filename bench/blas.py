"""Times gemcut.blas beside CuPy, from NumPy arrays to a NumPy array, with TF32 off.

python bench/blas.py [--sizes 1x4096x4096,...] [--torch]
"""

import argparse
import importlib
import statistics
import time
from collections.abc import Callable

import cupy
import numpy as np

from gemcut import blas

SIZES = "64x64x64,1x4096x4096,16x4096x4096,256x4096x4096,4096x4096x4096"


def contenders(a: np.ndarray, w: np.ndarray, weights: int) -> dict[str, Callable[[], np.ndarray]]:
    """Four ways to get a @ w.T. The last two have w on the GPU already."""
    (m, k), n = a.shape, len(w)
    c, resident = np.empty((m, n), np.float32), cupy.asarray(w)
    return {
        "sgemm": lambda: blas.sgemm(0, 1, m, n, k, 1, a, w, 0, c),
        "CuPy": lambda: (cupy.asarray(a) @ cupy.asarray(w).T).get(),
        "sgemm_w": lambda: blas.sgemm_w(0, 1, m, n, k, 1, a, weights, 0, c),
        "CuPy, weights resident": lambda: (cupy.asarray(a) @ resident.T).get(),
    }


def median_us(call: Callable[[], object], seconds: float = 0.15) -> float:
    times: list[float] = []
    while len(times) < 5 or sum(times) < seconds:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", default=SIZES, help="a comma-separated list of MxNxK")
    parser.add_argument("--torch", action="store_true", help="import torch first, to use its allocator")
    arguments = parser.parse_args()
    if arguments.torch:
        importlib.import_module("torch")

    card = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    print(f"{card}, CuPy {cupy.__version__}; median wall-clock microseconds a call")
    random = np.random.default_rng(0)
    for sizes in arguments.sizes.split(","):
        m, n, k = map(int, sizes.split("x"))
        a, w = random.standard_normal((m, k), np.float32), random.standard_normal((n, k), np.float32)
        weights = blas.upload(w.size, w)
        calls, expected = contenders(a, w, weights), a[-4:] @ w.T
        for call in calls.values():
            np.testing.assert_allclose(call()[-4:], expected, atol=1e-4 * k**0.5)
        print(f"{sizes:>16}", *(f"{name} {median_us(call):.0f}" for name, call in calls.items()), sep=" | ")
        blas.free(weights)


if __name__ == "__main__":
    main()
