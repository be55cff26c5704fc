"""Host time of one eager layer call, through ctypes and through the compiled shim: python bench/shim.py"""

import os
import sys

import torch
from timing import host_us

import gemcut
from gemcut.backend.torch import binding

ROUNDS = 5


def layer_through(shim: str, weight: torch.Tensor, x: torch.Tensor) -> gemcut.Linear:
    os.environ["GEMCUT_JIT_FULL"] = str(int(shim == "pybind"))
    binding.load_shim.cache_clear()
    binding.bound_core.cache_clear()
    if binding.diagnostics()["shim"] != shim:
        sys.exit("this gemcut has an ahead-of-time shim, so it never uses ctypes")
    layer = gemcut.Linear.from_float(weight, "int4")
    for _ in range(3):  # a layer keeps the way that it first took
        layer(x)
    return layer


@torch.no_grad()
def main() -> None:
    weight = torch.randn(1024, 1024, device="cuda", dtype=torch.bfloat16)
    x = torch.randn(1, 1024, device="cuda", dtype=torch.bfloat16)
    plain = torch.nn.Linear(1024, 1024, bias=False, device="cuda", dtype=torch.bfloat16)
    layers = {shim: layer_through(shim, weight, x) for shim in ("ctypes", "pybind")} | {"nn.Linear": plain}
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; int4 1024 x 1024, one row")
    print(f"same bits: {torch.equal(layers['ctypes'](x), layers['pybind'](x))}")
    rounds = [{name: host_us(layer, x) for name, layer in layers.items()} for _ in range(ROUNDS)]
    for name in layers:
        times = [each[name] for each in rounds]
        print(f"{name:10}{min(times):6.2f} us a call (the slowest of {ROUNDS} rounds: {max(times):.2f})")


if __name__ == "__main__":
    main()
