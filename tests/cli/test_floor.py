"""The bytes that `gemcut bench` takes a step to move."""

import pytest
from generation import build

from gemcut.cli.floor import bytes_per_step
from gemcut.models.experts import PackedExperts


@pytest.mark.parametrize(
    ("name", "state", "per_token"),
    [
        ("llama", 0, 2 * 2 * 2 * 64),
        ("neox", 0, 2 * 2 * 4 * 64),
        ("gemma4", 8 * 2 * 2 * 64, 2 * 128),  # a full window, and one head of its own size
        ("glm4-moe-lite", 0, 2 * (128 + 16)),
        (
            "qwen3.5-with-tower",
            2 * 2 * (4 * 32 * 48 + 4 * 320),
            2 * 2 * 64,
        ),  # read and written, in two layers
    ],
)
def test_each_layer_counts_what_it_caches(name, state, per_token):
    model = build(name, "cpu", None)
    assert bytes_per_step(model, 1, 101) - bytes_per_step(model, 1, 100) == 4 * per_token
    assert bytes_per_step(model, 2, 100) - bytes_per_step(model, 1, 100) == 4 * (state + 100 * per_token)


def test_towers_embeddings_and_idle_experts_do_not_count():
    model = build("qwen3.5-with-tower", "cpu", None)  # whose head is its embedding
    text = model.model.language_model
    assert bytes_per_step(model, 0, 1) == sum(
        tensor.nbytes for tensor in (*text.parameters(), *text.buffers())
    )

    model = build("gemma4-moe", "cpu")
    stacks = [stack for one in model.modules() if isinstance(one, PackedExperts) for stack in one.stacks]
    assert (
        bytes_per_step(model, 1, 0) - bytes_per_step(model, 0, 0)
        == sum(stack.packed.nbytes for stack in stacks) * 2 / 4
    )
