"""The fused sampler takes the tokens that transformers' processors and torch.multinomial take."""

import itertools

import pytest
import torch
from engine_ops import check_sampling
from reference import BF16, FP16, FP32

from gemcut.backend.torch.ops.sampling import Sampling
from gemcut.engine.sampler import Sampler

SETTINGS = [
    Sampling(*values)
    for values in itertools.product(
        [1.0, 1.3], [1.0, 0.7], [0, 1, 20, 1500], [1.0, 0.9, 0.3, 0.0], [0.0, 0.05]
    )
]


@pytest.mark.parametrize(
    ("dtype", "size", "spread"),
    [(FP32, 50, 3), (FP16, 1003, 3), (BF16, 5000, 0.5), pytest.param(BF16, 128256, 2, marks=pytest.mark.gpu)],
    ids=str,
)
def test_every_mix_of_settings(device, dtype, size, spread):
    check_sampling(device, dtype, size, SETTINGS, spread)


def test_equal_scores_are_cut_as_a_stable_sort_cuts_them(device):
    check_sampling(
        device, BF16, 5000, [Sampling(top_k=10, top_p=p) for p in (0.01001, 0.10001, 0.50001)] * 8, 0
    )


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("size", [1, 7, 8, 8195, 50257, 65536])
def test_greedy_decoding_takes_the_first_of_the_greatest(device, dtype, size):
    logits = torch.randint(3, (6, size), device=device).to(dtype)  # odd sizes leave most rows unaligned
    logits[1, -1], logits[2, size // 2 :], logits[3] = 5, 4, -torch.inf
    sampler = Sampler([Sampling()] * 6, False, None, logits.device)
    assert sampler(logits).tolist() == logits.cpu().argmax(1).tolist()


def test_a_seed_gives_the_tokens_of_multinomial_and_leaves_the_same_state(device):
    logits, outcomes = torch.randn(9, 7001, device=device), []
    sampler = Sampler([Sampling()] * 9, True, None, logits.device)
    for draw in (sampler, lambda scores: torch.multinomial(scores.softmax(1), 1)[:, 0]):
        torch.manual_seed(5)
        outcomes.append((draw(logits).tolist(), draw(logits).tolist(), torch.rand(1, device=device).item()))
    assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize(
    ("where", "value"), [(5, torch.nan), (5, torch.inf), (slice(None), -torch.inf)], ids=str
)
def test_a_row_that_is_no_distribution_is_reported(device, where, value):
    logits = torch.randn(3, 2000, device=device)
    logits[1, where] = value
    greedy, drawing = (
        Sampler([Sampling(top_k=5, top_p=0.5)] * 3, draws, None, logits.device) for draws in (False, True)
    )
    assert torch.equal(greedy(logits), logits.argmax(1)) and not greedy.failed.item()
    assert drawing(logits)[1] == 0 and drawing.failed.item()
