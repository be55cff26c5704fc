"""Random codes and scales, from which each format makes a weight without quantising one."""

import torch
from torch import Generator, Tensor

WEIGHT_STD = 0.02  # transformers' usual initializer_range


def random_bytes(rows: int, columns: int, generator: Generator) -> Tensor:
    """Uniform uint8 values on the generator's device. They are drawn eight at a time, for speed."""
    count = rows * columns
    words = torch.empty(-(-count // 8), dtype=torch.int64, device=generator.device)
    words.random_(torch.iinfo(torch.int64).min, None, generator=generator)
    return words.view(torch.uint8)[:count].view(rows, columns)


def random_scales(rows: int, columns: int, mean: float, generator: Generator) -> Tensor:
    """Float32 values within a quarter of `mean`. They differ so that reading the wrong one shows."""
    scales = torch.empty(rows, columns, dtype=torch.float32, device=generator.device)
    return scales.uniform_(0.75 * mean, 1.25 * mean, generator=generator)
