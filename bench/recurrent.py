"""One recurrent layer's kernels, at the sizes of Qwen3.6-27B, Qwen3.6-35B-A3B and Nemotron 3.5 Lightning.

gemcut's times include the convolution and the gated norm. With fla-core installed it also times that
package's chunked delta rule, which has neither.
"""

import argparse
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from unittest import mock

import numpy as np
import torch
from attention import GPU, LAYERS, microseconds

from gemcut.backend.torch.ops import recurrent
from gemcut.backend.torch.ops.recurrent import RecurrentState
from gemcut.engine.batch import BatchBuffer, shape_of, with_runs
from gemcut.engine.cache import PagedCache

STATES = {
    "qwen3.6-27b": RecurrentState("delta_net", 48, 16, 128, 128),
    "qwen3.6-35b-a3b": RecurrentState("delta_net", 32, 16, 128, 128),
    "nemotron-3.5": RecurrentState("mamba", 64, 8, 128, 64),
}
CASES = [(1, 1), (32, 1), (1, 128), (1, 2048)]  # sequences, and new tokens of each
random = partial(torch.randn, device=GPU)


def problem(state: RecurrentState, sequences: int, tokens: int) -> Callable[[int], object]:
    cache = PagedCache([state] * LAYERS, torch.bfloat16, GPU)
    step = [(cache.open(), tokens) for _ in range(sequences)]
    for (sequence, _), slot in zip(step, cache.slots.take(sequences), strict=True):
        sequence.slots.current = slot
        cache.states.plan(sequence, tokens)
    for slots in cache.slots.layers.values():
        slots.normal_()
    shape, buffer = with_runs(shape_of(step), step), BatchBuffer(GPU)
    buffer.load(shape, cache, step, np.zeros(sequences * tokens))
    batch, width, is_mamba = buffer.view(shape, cache), state.heads * state.value_size, state.kind == "mamba"
    keys, rates = state.key_heads * state.key_size, random(state.heads) - 3
    columns = [keys, keys, width, width, state.heads, state.heads]
    inputs = [
        recurrent.Inputs(*(part.unflatten(1, (state.key_heads, -1)) for part in x.split(columns, 1)))
        for x in random(LAYERS, shape.rows, sum(columns), dtype=torch.bfloat16)
    ]
    norm_width = width // state.key_heads if is_mamba else state.value_size
    layer = recurrent.Layer(
        state, random(state.channels, 4), None, rates, rates, rates, random(width), norm_width, 1e-6
    )
    return lambda index: recurrent.recur(layer, inputs[index], batch.runs(index))


def each_kernel(call: Callable[[int], object]) -> dict[str, float]:
    """Every launch of a call, timed alone."""
    launch, names, times = recurrent.launch, [], {}
    with mock.patch.object(
        recurrent, "launch", lambda name, *rest: names.append(name) or launch(name, *rest)
    ):
        call(0)
    for only in names:
        with mock.patch.object(
            recurrent, "launch", lambda name, *rest, only=only: name != only or launch(name, *rest)
        ):
            times[only.removeprefix("recurrent_")] = microseconds(call)
    return times


def fla_problem(state: RecurrentState, tokens: int) -> Callable[[int], object]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    q, k = random(2, LAYERS, 1, tokens, state.key_heads, state.key_size, dtype=torch.bfloat16)
    v = random(LAYERS, 1, tokens, state.heads, state.value_size, dtype=torch.bfloat16)
    decay, beta = (
        -random(1, tokens, state.heads).abs() / 20,
        random(1, tokens, state.heads).sigmoid().bfloat16(),
    )
    first = random(1, state.heads, state.key_size, state.value_size)
    options = {"initial_state": first, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    return lambda index: chunk_gated_delta_rule(q[index], k[index], v[index], decay, beta, **options)


def main(with_fla: bool) -> None:
    for name, state in STATES.items():
        for sequences, tokens in CASES:
            call = problem(state, sequences, tokens)
            parts = ", ".join(f"{kernel} {time:.1f}" for kernel, time in each_kernel(call).items())
            print(
                f"{name:16} {sequences:2} x {tokens:4}: {microseconds(call):6.1f} us; alone: {parts}",
                flush=True,
            )
    if with_fla:
        print(
            f"qwen3.6-27b by FLA, 1 x 2048: {microseconds(fla_problem(STATES['qwen3.6-27b'], 2048)):.1f} us"
        )


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(torch.cuda.get_device_name())
    torch.cuda.set_stream(torch.cuda.Stream())
    main(find_spec("fla") is not None)
