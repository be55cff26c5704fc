"""Microseconds for one block's experts: tokens and their routing in, the weighted sum out.

Each time is the median replay of a CUDA graph that goes through several uniformly random routings, so that
L2 is cold. It includes the sorting. "read" is the time to read the chosen experts once, at the speed of a
large copy. With --sweep it times each kernel, which is what routing/experts.py chooses among.
"""

import argparse
from functools import partial
from statistics import median

import torch
from timing import capture, replay_us

from gemcut import formats
from gemcut.backend.torch.dispatch import describe
from gemcut.backend.torch.experts import Experts
from gemcut.backend.torch.ops.experts import Activation, native
from gemcut.backend.torch.ops.experts.stacking import pack_stacks
from gemcut.routing.methods import BY_TOKEN, EXPERT_METHODS

# Experts, chosen, hidden size, an expert's width.
SHAPES = {
    "qwen3-30b": (128, 8, 2048, 768),
    "qwen3.5-35b": (256, 8, 2048, 512),
    "gpt-oss-20b": (32, 4, 2880, 2880),
    "mixtral-8x7b": (8, 2, 4096, 14336),
}


def random_experts(format: str, count: int, hidden: int, width: int) -> Experts:
    generator, shapes = torch.Generator("cuda"), [(width, hidden), (width, hidden), (hidden, width)]
    one = [formats.random(shape, format, None, True, torch.bfloat16, generator) for shape in shapes]
    return Experts(
        [stack.map(lambda buffer: buffer.repeat(count, 1)) for stack in pack_stacks(lambda _: one, 1)],
        Activation(),
    )


def microseconds(calls: list) -> float:
    calls[0](None)
    graph = capture(calls, None)
    return median(replay_us(graph) for _ in range(5)) / len(calls)


def copy_bytes_per_us() -> float:
    source, target = torch.ones(2, 1 << 27, device="cuda")
    # In a graph `copy_` goes to the copy engine, which is a third slower than a kernel.
    return 2 * source.nbytes / microseconds([lambda _: torch.neg(source, out=target)])


def measure(experts: Experts, top_k: int, tokens: int, sweep: bool) -> tuple[dict[str, float], float]:
    """Each way's time, and the bytes of the experts that were chosen."""
    count, x = len(experts), torch.randn(tokens, experts.hidden_size, device="cuda").bfloat16()
    first = torch.rand(tokens, count, device="cuda").topk(top_k).indices
    routings = [(first + 7 * i) % count for i in range(16 if tokens < 64 else 2)]
    weights = torch.rand(tokens, top_k, device="cuda").softmax(1).bfloat16()

    def time(block) -> float:
        return microseconds([lambda _, ids=ids: block(x, ids, weights) for ids in routings])

    times = {"gemcut": time(experts)}
    if sweep:
        kernels = native.NativeExperts(experts.weights)
        for method in EXPERT_METHODS:
            is_far_off = method is BY_TOKEN and tokens > 32
            takes_format = experts.weights.up.packed.layout.format in method.formats
            if takes_format and not method.unavailable(describe(x.device)):
                kernel = partial(getattr(kernels, method.call), experts.biases)
                times[method.name] = torch.nan if is_far_off else time(kernel)
    return times, len(first.unique()) / count * sum(stack.packed.nbytes for stack in experts.stacks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--shapes", default=list(SHAPES), nargs="+", help="names, or experts,chosen,hidden,width"
    )
    parser.add_argument("--tokens", default=[1, 8, 32, 128, 512, 4096], type=int, nargs="+")
    parser.add_argument("--formats", default="int4,mxfp4,fp8")
    parser.add_argument("--sweep", action="store_true")
    options = parser.parse_args()
    torch.cuda.set_stream(torch.cuda.Stream())
    speed = copy_bytes_per_us()
    print(f"{torch.cuda.get_device_name():38}" + "".join(f"{tokens:9}" for tokens in options.tokens))
    for name in options.shapes:
        count, top_k, hidden, width = SHAPES.get(name) or map(int, name.split(","))
        for format in options.formats.split(","):
            experts = random_experts(format, count, hidden, width)
            results = [measure(experts, top_k, tokens, options.sweep) for tokens in options.tokens]
            columns = [times | {"read": size / speed} for times, size in results]
            for way in columns[0]:
                print(
                    f"{name:16}{format:7}{way:15}" + "".join(f"{column[way]:9.1f}" for column in columns),
                    flush=True,
                )


if __name__ == "__main__":
    main()
