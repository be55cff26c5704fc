"""Times gemcut beside its peers on the four linear layers of one transformer block.

Every contender takes bf16 activations and returns bf16, so FP8 rows include quantising the
activations. A timing is the median replay of a CUDA graph that cycles through enough copies of
the weight to keep L2 cold. Contenders take turns, so clock drift hits all alike.

The peers are in the `peers` extra, and compile for some minutes on first use.
One that is missing or fails is reported and left out.
"""

import argparse
import contextlib
import copy
import json
import statistics
import sys
import time
from pathlib import Path

import torch
import triton
import triton.language as tl
from timing import MODELS, Layer, capture, cold_copies, fastest_us, host_us, parse_shapes, peers_of, replay_us

from gemcut import Linear
from gemcut.routing import GemmDispatch

# Relative error against the unquantised product; above it, a contender computes something else.
SANE_ERROR = {
    "bf16": 0.01,
    "int4": 0.16,
    "nvfp4": 0.16,
    "fp8": 0.06,
    "mxfp4": 0.16,
    "nf4": 0.16,
    "int8": 0.02,
}


@triton.jit
def _quantize_groups(x, q, s, groups, stride, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    group = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = group < groups
    at = (row * groups + group)[:, None] * 128 + tl.arange(0, 128)[None, :]
    values = tl.load(x + at, mask=live[:, None], other=0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-4) / 448.0
    tl.store(q + at, (values * (1.0 / scale)[:, None]).to(tl.float8e4nv), mask=live[:, None])
    tl.store(s + group * stride + row, scale, mask=live)


def fp8_activations(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    rows, groups = x.shape[0], x.shape[1] // 128
    q = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    s = torch.empty(groups, triton.cdiv(rows, 4) * 4, device=x.device)
    _quantize_groups[(rows, triton.cdiv(groups, 16))](x, q, s, groups, s.stride(0), 16)
    return q, s.t()[:rows]


def fp8_blocks(w: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    blocks = w.float().view(w.shape[0] // 128, 128, -1, 128)
    scale = blocks.abs().amax((1, 3), keepdim=True) / 448
    return (blocks / scale).to(torch.float8_e4m3fn).view_as(w), scale[:, 0, :, 0].contiguous()


def cublas(w: torch.Tensor, fmt: str) -> Layer:
    q, s = fp8_blocks(w)

    def run(x: torch.Tensor) -> torch.Tensor:
        xq, xs = fp8_activations(x)
        return torch._scaled_mm(xq, q.t(), xs, s.t(), out_dtype=x.dtype)

    return run


def tinygemm_buffers(w: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    groups = w.float().view(w.shape[0], -1, 128)
    scale = groups.abs().amax(-1, keepdim=True) / 7.5
    q = (groups / scale + 8).round().clamp(0, 15).to(torch.uint8).view_as(w)
    packed = torch._convert_weight_to_int4pack(q[:, ::2] << 4 | q[:, 1::2], 8)
    table = torch.cat([scale, torch.zeros_like(scale)], -1).transpose(0, 1).contiguous().bfloat16()
    return packed, table


def tinygemm(w: torch.Tensor, fmt: str) -> Layer:
    packed, table = tinygemm_buffers(w)
    return lambda x: torch._weight_int4pack_mm(x, packed, 128, table)


def humming(w: torch.Tensor, fmt: str, inputs: dict | None = None) -> Layer:
    from humming.layer import HummingLayer

    weights = {
        "int4": {"dtype": "int4", "group_size": 128},
        "nvfp4": {
            "dtype": "float4e2m1",
            "group_size": 16,
            "scale_dtype": "float8e4m3",
            "scale_2_type": "tensor",
        },
        "fp8": {"dtype": "float8e4m3", "group_size": 128, "group_size_n": 128},
    }[fmt]
    inputs = {"dtype": "float8e4m3", "group_size": 128} if fmt == "fp8" else inputs
    layer = HummingLayer(*w.shape, weights, inputs, torch_dtype=w.dtype).cuda()
    layer.load_from_unquantized(w)
    layer.transform()
    return layer


def humming_a8(w: torch.Tensor, fmt: str) -> Layer:
    return humming(w, fmt, {"dtype": "float8e4m3"})  # one scale a token, like ours


def compile_humming_for(rows: list[int]) -> None:
    """Humming compiles a kernel for every range of rows. This keeps its own choices for those timed."""
    from humming.kernel import humming as kernels

    every_range = kernels.get_heuristics_config
    kernels.get_heuristics_config = lambda *args, **options: [
        entry for entry in every_range(*args, **options) if any(entry[0] < m <= entry[1] for m in rows)
    ]


def humming_a16(w: torch.Tensor, fmt: str) -> Layer:
    from humming.layer import HummingLayer

    weights = {"dtype": "float8e4m3", "group_size": 128, "group_size_n": 128}
    layer = HummingLayer(*w.shape, weights, torch_dtype=w.dtype).cuda()
    layer.load_from_unquantized(w)
    layer.transform()
    return layer


def deepgemm(w: torch.Tensor, fmt: str) -> Layer:
    import deep_gemm

    weight = fp8_blocks(w)

    def run(x: torch.Tensor) -> torch.Tensor:
        y = x.new_empty(x.shape[0], weight[0].shape[0])
        deep_gemm.fp8_gemm_nt(fp8_activations(x), weight, y, compiled_dims="nk")
        return y

    return run


def gemcut(w: torch.Tensor, fmt: str) -> Layer:
    return Linear.from_float(w, fmt)


def gemcut_a8(w: torch.Tensor, fmt: str) -> Layer:
    return Linear.from_float(w, fmt, activations="fp8")


def gemcut_zeros(w: torch.Tensor, fmt: str) -> Layer:
    return Linear.from_float(w, fmt, symmetric=False)


def gemcut_invariant(w: torch.Tensor, fmt: str) -> Layer:
    return Linear.from_float(w, fmt, dispatch=GemmDispatch(batch_invariant=True))


def gemcut_tiled(w: torch.Tensor, fmt: str) -> Layer:
    return Linear.from_float(w, fmt, dispatch=GemmDispatch(w4a16_variant=2))


def nn_linear(w: torch.Tensor, fmt: str) -> Layer:
    layer = torch.nn.Linear(*reversed(w.shape), bias=False, device="meta")
    layer.weight = torch.nn.Parameter(w.clone())
    return layer


CONTENDERS = {
    "bf16": [nn_linear],
    "int4": [gemcut, gemcut_a8, gemcut_zeros, gemcut_invariant, gemcut_tiled, humming, humming_a8, tinygemm],
    "nvfp4": [gemcut, gemcut_a8, gemcut_invariant, humming],
    "fp8": [gemcut, gemcut_invariant, humming, humming_a16, deepgemm, cublas],
    "mxfp4": [gemcut, gemcut_a8],
    "nf4": [gemcut],
    "int8": [gemcut],
}


def twin(layer: torch.nn.Module) -> torch.nn.Module:
    """The same layer with weights of its own, which is much quicker than quantising again."""
    if isinstance(layer, Linear):
        return copy.deepcopy(layer)
    other = copy.copy(layer)
    other._parameters, other._buffers = copy.deepcopy((layer._parameters, layer._buffers))
    return other


def measure(n: int, k: int, args: argparse.Namespace, times: dict) -> None:
    w = torch.randn(n, k, device="cuda", dtype=torch.bfloat16) * 0.02
    pools = {}
    for fmt in args.formats.split(","):
        copies = cold_copies(n, k, fmt)
        for make in CONTENDERS[fmt]:
            if args.only and make.__name__ not in args.only.split(","):
                continue
            try:
                first = make(w, fmt)
                is_module = isinstance(first, torch.nn.Module)
                others = (twin(first) if is_module else make(w, fmt) for _ in range(copies - 1))
                pools[fmt, make.__name__] = [first, *others]
            except Exception as error:
                print(f"left out: {fmt}/{make.__name__}: {error!r:.200}", file=sys.stderr)
    for rows in args.rows:
        x = torch.randn(rows, k, device="cuda", dtype=torch.bfloat16)
        exact = x.float() @ w.float().t()
        graphs = {}
        for (fmt, name), layers in pools.items():
            if (name == "tinygemm" and rows > 16) or ((fmt, name) == ("fp8", "cublas") and rows % 4):
                continue  # far off the pace; not supported
            try:
                error = float((layers[-1](x) - exact).norm() / exact.norm())
                if not error < SANE_ERROR[fmt]:
                    raise ArithmeticError(f"relative error {error:.3f}")
                timed = layers if rows < 1024 else layers[:4]
                for layer in timed:
                    layer(x)
                graphs[f"{fmt}/{name}"] = capture(timed, x), len(timed)
                if rows == 1:
                    times.setdefault(f"{fmt}/{name}", {}).setdefault("host", {})[f"{n}x{k}"] = host_us(
                        layers[0], x
                    )
            except Exception as error:
                print(f"left out: {fmt}/{name} {rows}x{n}x{k}: {error!r:.200}", file=sys.stderr)
        samples: dict[str, list[float]] = {key: [] for key in graphs}
        for _ in range(args.rounds):
            for key, (graph, calls) in graphs.items():
                time.sleep(0.02 if rows >= 1024 else 0)  # stay clear of the power cap
                samples[key].append(replay_us(graph) / calls)
        for key, values in samples.items():
            times.setdefault(key, {}).setdefault(str(rows), {})[f"{n}x{k}"] = statistics.median(values)
        del graphs
        if rows >= 1024:
            torch.cuda.empty_cache()


def report(times: dict, columns: list[str], shapes: int) -> None:
    def total(keys: list[str], column: str) -> float:
        best = fastest_us(times, keys, column)
        if len(best) < shapes:
            return float("nan")
        return sum(best.values()) / (shapes if column == "host" else 1)

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}: us per block; host: us per call")
    print(f"{'rows':24}" + "".join(f"{column:>9}" for column in columns))
    for key in times:
        print(f"{key:24}" + "".join(f"{total([key], column):9.1f}" for column in columns))
    for fmt in CONTENDERS:
        peers = peers_of(times, fmt)
        if peers and f"{fmt}/gemcut" in times:
            ratios = [total(peers, c) / total([f"{fmt}/gemcut"], c) for c in columns]
            print(f"{fmt + ' best peer/gemcut':24}" + "".join(f"{ratio:9.2f}" for ratio in ratios))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", default="llama-3-8b", help=f"NxK,... or one of {', '.join(MODELS)}")
    parser.add_argument("--rows", default=[1, 8, 16, 32, 64, 128, 256, 1024, 4096], type=int, nargs="+")
    parser.add_argument("--formats", default=",".join(CONTENDERS))
    parser.add_argument("--only", help="comma-separated contenders")
    parser.add_argument("--rounds", default=7, type=int)
    parser.add_argument("--json", type=Path, help="file for the per-shape times")
    args = parser.parse_args()
    shapes = parse_shapes(args.shapes)
    times: dict = {}
    torch.cuda.set_stream(torch.cuda.Stream())
    with contextlib.suppress(ImportError):  # `measure` reports that
        compile_humming_for(args.rows)
    with torch.no_grad():
        for n, k in shapes:
            measure(n, k, args, times)
            if args.json:
                args.json.write_text(json.dumps(times, indent=1))
    report(times, [*map(str, args.rows), "host"], len(shapes))


if __name__ == "__main__":
    main()
