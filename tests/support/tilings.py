"""Every shape of tiling that the Hopper kernels and the tiled kernel have."""

import itertools

import torch

from gemcut.core.abi import Tiling
from gemcut.errors import CoreError
from gemcut.formats.tiles import ceil_div

# tokens, outputs, groups: every instantiation, and every count of groups.
WGMMA = [
    (16, 64, 1),
    (16, 192, 3),
    (32, 128, 2),
    (48, 128, 2),
    (64, 256, 4),
    (80, 64, 1),
    (96, 128, 2),
    (128, 256, 4),
    (144, 128, 2),
    (176, 192, 3),
    (192, 192, 3),
    (256, 128, 2),
]
W8A8 = [
    (64, 64, 1),
    (256, 64, 4),
    (128, 80, 2),
    (256, 80, 2),
    (128, 160, 2),
    (128, 96, 2),
    (192, 112, 3),
    (128, 128, 2),
    (128, 192, 2),
    (256, 96, 2),
    (256, 112, 2),
    (256, 128, 2),
]
W4A8 = [(128, 64, 1), (128, 128, 2), (128, 192, 3), (192, 128, 2), (256, 64, 1), (256, 128, 2)]


def tilings(patches, rows, n, x_is_fp8=False):
    """Few clusters and shallow rings, so that patches repeat and the ring wraps; then pairs and splits."""
    spreads = [
        (1, 1, 1, 2, 2),
        (1, 1, 2, 2, 1),
        (1, 1, 2, 3, 0),
        (1, 1, 1, 3, 0),
        (1, 2, 1, 3, 0),
        (1, 5, 1, 2, 0),
    ]
    for tokens, outputs, groups in patches:
        in_teams = [(2, 1, 1, 4, 0), (3, 2, 1, 6, 0)] if groups == 1 else []
        if x_is_fp8 and tokens > 64:  # such parts leave registers for two teams at most
            in_teams = in_teams[:1]
        for teams, split, pair, stages, clusters in spreads + in_teams:
            if pair == 2 and not x_is_fp8 and (tokens, outputs, groups) in WGMMA and tokens <= 128:
                continue
            if n % 8 == 0 or (pair == 1 and not clusters):
                count = clusters or ceil_div(rows, tokens) * ceil_div(n, outputs * pair)
                yield Tiling(tokens, outputs, groups, teams, split, pair, stages, count, band=2, lead=1)


def tiled_tilings(native, dtype):
    """Those that this weight takes: each of the kernel's loops, with even and uneven shares of strips."""
    shapes = [(2, 4), (2, 6), (2, 8), (2, 11), (2, 14), (2, 16), (4, 3), (4, 4), (4, 7), (8, 1), (8, 3)]
    spreads = itertools.cycle([(1, 2), (3, 0), (1, 0), (3, 2), (2, 0)])
    x = torch.zeros(1, native.k, device="cuda", dtype=dtype)
    for (tokens, (teams, strips)), (split, stages) in zip(
        itertools.product([32, 64], shapes), spreads, strict=False
    ):
        native.tiling = Tiling(tokens=tokens, outputs=16 * strips, teams=teams, split=split, stages=stages)
        try:
            native.tiled(x, torch.zeros(native.n, device="cuda"))
        except CoreError:
            continue
        yield native.tiling
