"""The attention kernels alone: decoding in TB/s of cache read, and prefill in TFLOP/s beside torch's SDPA.

With --sweep it times each split of the decode kernel, which is what `split_kv` in ops/attention.py is fitted
to.
"""

import argparse
import itertools
from collections.abc import Callable
from functools import partial
from unittest import mock

import numpy as np
import torch
from timing import capture, replay_us
from torch.nn.functional import scaled_dot_product_attention

from gemcut.backend.torch.dispatch import describe
from gemcut.backend.torch.ops import attention
from gemcut.backend.torch.ops.pages import E4M3
from gemcut.engine.batch import BatchBuffer, shape_of
from gemcut.engine.cache import KeysAndValues, PagedCache
from gemcut.routing.attention import prefill_method
from gemcut.routing.policy import Policy

GPU = torch.device("cuda", 0)
HEADS = {128: (32, 8), 64: (64, 8), 256: (16, 8), 512: (16, 2)}  # query and key heads, by head size
LAYERS = 8  # taken in turn, so that the cache is not read from L2


def microseconds(call: Callable[[int], object]) -> float:
    """For one of LAYERS calls in a CUDA graph; the least of five replays."""
    call(0)
    graph = capture([lambda _, layer=layer: call(layer) for layer in range(LAYERS)], None)
    return min(replay_us(graph) for _ in range(5)) / LAYERS


def problem(
    size: int, cached: list[int], new: int, dtype: torch.dtype, prefill: str = "prefill"
) -> Callable[[int], object]:
    heads, key_heads = HEADS[size]
    cache = PagedCache([KeysAndValues(key_heads, size, None)] * LAYERS, dtype, GPU)
    cache.reserve([length + new for length in cached], 1, 0, 0)
    for layer in range(LAYERS):
        cache.pages(layer).copy_(torch.randn_like(cache.pages(layer), dtype=torch.bfloat16))
    step = [(cache.open(length), new) for length in cached]
    for sequence, _ in step:
        cache.make_room(sequence, new)
    shape, buffer = shape_of(step), BatchBuffer(GPU)
    buffer.load(shape, cache, step, np.concatenate([length + np.arange(new) for length in cached]))
    batch, qkv = (
        buffer.view(shape, cache),
        torch.randn(shape.rows, (heads + 2 * key_heads) * size, device=GPU).bfloat16(),
    )
    rotation = attention.Rotation(1e4 ** -torch.linspace(0, 1, size // 2, device=GPU))
    variant = attention.Variant(heads, key_heads, size, size**-0.5, rotation=rotation)
    return lambda layer: attention.attend(variant, qkv, batch.paged(layer), prefill)


def decode(sweep: bool) -> None:
    ragged = np.random.default_rng(0).integers(100, 4000, 48).tolist()
    batches = [[2048], [32768], [2048] * 4, [1024] * 12, [200] * 64, [4096] * 32, ragged, [1000] * 256]
    cases = [(128, torch.bfloat16, cached) for cached in batches]
    cases += [
        (size, dtype, [4096] * 32)
        for size, dtype in [(128, E4M3), *((size, torch.bfloat16) for size in (64, 256, 512))]
    ]
    for size, dtype, cached in cases:
        call, read = problem(size, cached, 1, dtype), sum(cached) * 2 * HEADS[size][1] * size * dtype.itemsize
        time = microseconds(call)
        rows, bits = len(cached), dtype.itemsize * 8
        line = f"decode  head {size:3} {bits:2}-bit {rows:3} x {sum(cached) // rows:5}:"
        line += f" {time:7.1f} us {read / time / 1e6:5.2f} TB/s"
        for split in itertools.product([1, 2, 3, 4, 8, 16, 32], [4, 32]) if sweep else ():
            with mock.patch.object(attention, "split_kv", return_value=split):
                line += f"  {split[0]}/{split[1]}: {microseconds(call):.1f}"
        print(line, flush=True)


def prefill() -> None:
    for size, length in [(128, 128), (128, 2048), (128, 4096), (64, 4096), (256, 4096), (512, 4096)]:
        heads, key_heads = HEADS[size]
        kernels = dict.fromkeys(["prefill", prefill_method(size, False, describe(GPU), Policy()).call])
        times = {name: microseconds(problem(size, [0], length, torch.bfloat16, name)) for name in kernels}
        q, k, v = (
            torch.randn(1, count, length, size, device=GPU).bfloat16()
            for count in (heads, key_heads, key_heads)
        )
        attend = partial(scaled_dot_product_attention, q, k, v, is_causal=True, enable_gqa=True)
        times["SDPA"] = microseconds(lambda _, attend=attend: attend())
        work = 2 * heads * size * length**2 / 1e6
        shown = (f"{name} {time:7.1f} us {work / time:4.0f} TFLOP/s" for name, time in times.items())
        print(f"prompt  head {size:3} {length:5}:", "; ".join(shown))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweep", action="store_true")
    print(torch.cuda.get_device_name())
    torch.cuda.set_stream(torch.cuda.Stream())
    decode(parser.parse_args().sweep)
    prefill()
