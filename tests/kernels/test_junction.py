"""The kernel between the parts of a block with a norm after each, against float64."""

import pytest
import torch
from mixer_ops import check_junction
from reference import BF16, FP16

from gemcut.backend.torch.ops import junction


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize(
    ("rows", "width", "addends", "branches"),
    [(1, 2816, 2, 3), (5, 8192, 1, 1), (70, 8, 1, 0), (17, 520, 2, 3), (3, 264, 0, 2)],
)
def test_every_junction(device, dtype, rows, width, addends, branches):
    check_junction(device, dtype, rows, width, addends, branches)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_a_junction_without_norms_is_a_plain_addition(device, dtype):
    total, addend = torch.randn(2, 5, 264).to(device, dtype)
    expected = total + addend
    junction.join(total, junction.Addition([(addend, None)]), [])
    assert torch.equal(total, expected)
