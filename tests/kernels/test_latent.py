"""Latent attention, as the reference and as the kernels, against dense attention in float64."""

import pytest
import torch
from mixer_ops import check_latent, check_up_projection, latent_variant
from reference import BF16, FP16, KINDS

STEPS = [(140, 1, 15, 33), (1, 1, 1, 1), (20, 1, 1, 0), (1, 31, 1, 2), (1, 1, 1, 1)]
VARIANTS = {
    "glm": (20, 512, 64, 768),
    "many-heads": (40, 136, 24),
    "long-query-latent": (5, 512, 64, 1608),
    "halves": (3, 32, 8, 40, False),
}


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("name", VARIANTS)
def test_every_variant(device, dtype, name):
    check_latent(device, dtype, latent_variant(*VARIANTS[name]), STEPS)


@pytest.mark.parametrize("kind", KINDS)
def test_the_up_projection_in_every_format(device, kind):
    check_up_projection(device, BF16, kind, 1, 2, 192, 256, 512)
    check_up_projection(device, FP16, kind, 43, 3, 32, 48, 192)
    check_up_projection(device, BF16, kind, 130, 2, 16, 16, 128)


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [(2303,), (700, 1100, *range(1, 40)), (3,) * 600], ids=len)
def test_split_kv_gives_the_same_bits_each_time(lengths):
    def run():
        torch.manual_seed(0)
        return check_latent("cuda", BF16, latent_variant(4, 512, 64), [lengths, (1,) * len(lengths)])

    assert all(map(torch.equal, run(), run()))
