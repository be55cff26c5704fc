"""The kernel between the parts of a block with a norm after each, against float64."""

import pytest
from mixer_ops import check_junction
from reference import BF16, FP16


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize(
    ("rows", "width", "addends", "branches"),
    [(1, 2816, 2, 3), (5, 8192, 1, 1), (70, 8, 1, 0), (3, 264, 0, 2)],
)
def test_every_junction(device, dtype, rows, width, addends, branches):
    check_junction(device, dtype, rows, width, addends, branches)
