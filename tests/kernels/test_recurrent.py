"""Gated DeltaNet and Mamba-2, as the references and as the kernels, against the recurrence in float64."""

from dataclasses import replace

import pytest
import torch
from mixer_ops import check_recurrence, recurrent_layer
from reference import BF16, FP16

# Prompts across chunks, with states kept on the way; decoding; drafts that are taken back; and all at once.
STEPS = [
    ((150, 2, 64, 70), 1, 3, 64),
    (1, 1, 1, 1),
    ((5, "draft", 2), 1, (2, "draft", 2), 0),
    (1, (66, 1), (9, "draft", 1), 2),
    (1, 1, 1, 1),
]
LAYERS = {
    "delta-net": ("delta_net", 3, 1, 128, 128),
    "small-delta-net": ("delta_net", 6, 2, 24, 40),
    "ungrouped-delta-net": ("delta_net", 2, 2, 64, 72),
    "mamba": ("mamba", 4, 2, 128, 64, 128),
    "mamba-with-one-norm": ("mamba", 12, 1, 16, 48, 576),
}


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_every_layer(device, dtype, name):
    if device == "cpu" and dtype == FP16:
        pytest.skip("the reference computes in float32 for either type")
    check_recurrence(device, dtype, recurrent_layer(*LAYERS[name]), STEPS)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["delta-net", "mamba"])
def test_a_long_prompt_gives_the_same_bits_each_time(name):
    def run():
        torch.manual_seed(0)
        return check_recurrence("cuda", BF16, recurrent_layer(*LAYERS[name]), [(1100, 70), (1, 1)])

    assert all(map(torch.equal, run(), run()))


def test_keys_that_are_all_alike_are_solved_stably(device):
    """A repeated token and a beta near 1 make the chunk's triangular system as hard as it gets."""

    def repeat(x):
        x[:, :256] = x[:1, :256]
        return x.index_fill(1, torch.arange(-5, -2) + x.shape[1], 4)

    check_recurrence(device, BF16, recurrent_layer(*LAYERS["delta-net"]), [(130,), (1,)], repeat)


def test_a_state_may_outgrow_float16(device):
    layer = recurrent_layer("mamba", 4, 1, 8, 8)
    biases = torch.tensor([200.0] * 32 + [30.0] * 8 + [0.002] * 8)  # x, B and C
    layer = replace(
        layer, taps=layer.taps * biases[:, None] / 8, tap_biases=biases, log_rates=torch.full((4,), -12.0)
    )
    check_recurrence(device, FP16, layer, [(140,), (1,), (20,)])
