"""GPTQ: inputs are rounded one at a time, and each makes up for the errors of those before it.

This is its LDL form, which needs one Cholesky factorisation and no inverse. Inputs go in the order of their
activations, but keep the groups that they are stored in, so nothing is reordered at run time.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor

from gemcut.quantizers.grids import GRIDS, Rounded, Scheme, nearest_levels
from gemcut.quantizers.moments import Moments

BLOCK = 64  # inputs that are rounded between two matmuls
FEWEST_TOKENS = 16  # with fewer, a Hessian is only noise
# Shares of the Hessian's mean diagonal that are added to it; the next is added if the factorisation fails.
# The first is five times the usual, since the model will meet other text than it was calibrated on.
DAMPINGS = (0.05, 0.2, 1.0)
# With n tokens for K inputs, sampling noise grows with K / n. NOISE_DAMPING * K / n is added to the damping,
# and the correction for earlier layers' errors is divided by 1 + CORRECTION_SHRINKAGE * K / n.
NOISE_DAMPING, CORRECTION_SHRINKAGE = 1.0, 4.0


class Trouble(Enum):
    """Why GPTQ could not treat a matrix as usual. The values end a sentence of the user's warning."""

    UNSEEN = f"saw fewer than {FEWEST_TOKENS} tokens, and were rounded without calibration"
    DEAD = "have inputs that were always zero, whose weights were rounded to nearest"
    DAMPED = "had a singular Hessian, and needed more damping"
    BROKEN = "had activations that are not finite, and were rounded without calibration"


class Sweep(NamedTuple):
    """GPTQ's state, with the inputs in the order of rounding. All is contiguous, and float32 but `groups`."""

    errors: Tensor  # [B, K, N]: the weights, which each input's errors replace as it is rounded
    levels: Tensor  # [B, K, N]: the shifts that earlier errors ask for, which the levels replace
    feedback: Tensor  # [B, K, K]: how much of input j's error input k > j takes
    groups: Tensor  # int32 [B, K]
    steps: Tensor  # [B, groups, N]
    lowest: Tensor | None  # the same, as in `Grid`


RoundBlock = Callable[[Sweep, int, int], None]


def round_block_reference(sweep: Sweep, first: int, end: int) -> None:
    """Rounds inputs `first` to `end`, which have had the feedback of all earlier blocks."""
    errors, levels = sweep.errors[:, first:end], sweep.levels[:, first:end]
    feedback = sweep.feedback[:, first:end, first:end].mT.contiguous()
    groups = sweep.groups[:, first:end, None].long().expand_as(errors)
    steps = sweep.steps.gather(1, groups)
    lowest = None if sweep.lowest is None else sweep.lowest.gather(1, groups)
    levels += errors
    for k in range(end - first):
        own = slice(k, k + 1)
        wanted = torch.baddbmm(levels[:, own], feedback[:, own, :k], errors[:, :k])
        levels[:, own] = nearest_levels(wanted / steps[:, own], None if lowest is None else lowest[:, own])
        errors[:, own].addcmul_(levels[:, own], steps[:, own], value=-1)


def quantize(
    weight: Tensor,
    moments: Sequence[Moments],
    schemes: Sequence[tuple[int, Scheme]],
    round_block: RoundBlock = round_block_reference,
) -> tuple[list[Rounded], Counter[Trouble]]:
    """Rounds B matrices [B, N, K], each with its moments, and counts those that met trouble.

    The rows may be those of several layers with one input. `schemes` has each layer's count of rows and its
    scheme, all of one format and group size, and the result has each layer's matrices.
    """
    k, tokens = weight.shape[2], torch.stack([one.tokens for one in moments])
    hessian, pull = _stacked([one.hessian() for one in moments]), _stacked([one.pull() for one in moments])
    factor, ascending, usable, troubles = _factorise(hessian, pull, tokens)
    del hessian

    # The least-squares change of W that undoes the drift of its inputs, as far as the sample supports it.
    pull = _rows(pull.mT, ascending)
    pull = torch.linalg.solve_triangular(factor, pull, upper=False)
    pull = torch.linalg.solve_triangular(factor.mT, pull, upper=True)
    trust = torch.where(usable, tokens / (tokens + CORRECTION_SHRINKAGE * k), 0)
    places = ascending.argsort(1)
    target = _rows(pull.mul_(trust[:, None, None]), places).mT.contiguous().add_(weight)
    del pull

    # A rounding error in input k costs its pivot squared, once the later inputs have made up for it.
    pivots = factor.diagonal(dim1=1, dim2=2)
    importance, sizes = pivots.square().gather(1, places), [rows for rows, _ in schemes]
    grids = [
        GRIDS[scheme.format].fit(part, importance, scheme)
        for part, (_, scheme) in zip(target.split(sizes, 1), schemes, strict=True)
    ]
    order, lowest = ascending.flip(1), [grid.lowest for grid in grids if grid.lowest is not None]
    errors = _rows(target.mT, order)
    del target
    sweep = Sweep(
        errors,
        torch.zeros_like(errors),
        (factor / pivots[:, None]).flip(1, 2).contiguous(),
        (order // schemes[0][1].size).int(),
        torch.cat([grid.steps for grid in grids], 1).mT.contiguous(),
        torch.cat(lowest, 1).mT.contiguous() if lowest else None,
    )
    for first in range(0, k, BLOCK):
        round_block(sweep, first, end := min(first + BLOCK, k))
        if end < k:
            sweep.levels[:, end:].baddbmm_(sweep.feedback[:, first:end, end:].mT, errors[:, first:end])
    levels = _rows(sweep.levels.to(torch.int8), order.argsort(1)).mT.split(sizes, 1)
    return [Rounded(grid, part.contiguous()) for grid, part in zip(grids, levels, strict=True)], troubles


def _factorise(
    hessian: Tensor, pull: Tensor, tokens: Tensor
) -> tuple[Tensor, Tensor, Tensor, Counter[Trouble]]:
    """The Cholesky factors with the least active inputs first, that order, and which Hessians were usable.

    It scales each Hessian and its pull alike, in place. One that is unusable becomes diagonal, which
    makes GPTQ round to nearest.
    """
    k, diagonal = hessian.shape[1], hessian.diagonal(dim1=1, dim2=2)
    mean = diagonal.mean(1)
    is_finite = mean.isfinite() & pull.sum((1, 2)).isfinite()
    is_seen = (tokens >= FEWEST_TOKENS) & (mean != 0)
    usable = is_finite & is_seen
    has_dead = usable & (diagonal == 0).any(1)
    for tensor in (hessian, pull):
        tensor.div_(mean[:, None, None]).masked_fill_(~usable[:, None, None], 0)
    diagonal.add_(NOISE_DAMPING * k / tokens.clamp(min=1)[:, None])

    ascending = diagonal.argsort(dim=1, stable=True)
    hessian = _rows(_rows(hessian, ascending).mT, ascending)
    diagonal = hessian.diagonal(dim1=1, dim2=2)
    failed, was_damped = torch.ones_like(usable), torch.zeros_like(usable)
    for damping in (*DAMPINGS, None):
        if damping is None:
            hessian[failed] = torch.eye(k, dtype=hessian.dtype, device=hessian.device)
            usable, is_finite = usable & ~failed, is_finite & ~failed
        else:
            diagonal.add_(damping * failed[:, None])
        factor, info = torch.linalg.cholesky_ex(hessian)
        failed = (info != 0) | ~factor.diagonal(dim1=1, dim2=2).isfinite().all(1)
        if not failed.any():
            break
        was_damped |= failed
    found = {
        Trouble.UNSEEN: is_finite & ~is_seen,
        Trouble.DEAD: has_dead,
        Trouble.DAMPED: was_damped & usable,
        Trouble.BROKEN: ~is_finite,
    }
    counts = torch.stack(list(found.values())).sum(1).tolist()
    return factor, ascending, usable, +Counter(dict(zip(found, counts, strict=True)))


def _rows(matrices: Tensor, order: Tensor) -> Tensor:
    """Each matrix's rows in its own order, contiguous."""
    count, rows, _ = matrices.shape
    offsets = torch.arange(0, count * rows, rows, device=order.device)[:, None]
    return (
        matrices.contiguous().flatten(0, 1).index_select(0, (order + offsets).flatten()).view(matrices.shape)
    )


def _stacked(matrices: list[Tensor]) -> Tensor:
    return torch.stack(matrices) if matrices[1:] else matrices[0][None]
