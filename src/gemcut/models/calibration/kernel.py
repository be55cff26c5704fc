"""GPTQ's inner loop on a GPU, where torch would take several launches for each input."""

from functools import cache
from typing import NamedTuple

import torch

from gemcut.backend.torch.binding import bound_core
from gemcut.backend.torch.dispatch import device_for
from gemcut.backend.torch.ops.native import address, current_stream
from gemcut.core import calibration as abi
from gemcut.core.abi import Queue
from gemcut.errors import CoreError
from gemcut.quantizers.gptq import BLOCK, RoundBlock, Sweep, round_block_reference
from gemcut.routing.policy import Policy


def round_block(sweep: Sweep, first: int, end: int) -> None:
    (count, k, n), index = sweep.errors.shape, sweep.errors.get_device()
    call = abi.Sweep(*map(address, sweep), count, n, k, sweep.steps.shape[1])
    abi.round_block(bound_core(), Queue(current_stream(index), index, False), call, first, end)


class Rounder(NamedTuple):
    round_block: RoundBlock
    slowness: str | None = None  # for the user, if a GPU has to do without the kernel


def choose(place: torch.device, policy: Policy) -> Rounder:
    """The kernel where it can run, and else its torch reference."""
    if place.type != "cuda" or policy.impl == "eager":
        return Rounder(round_block_reference)
    device = device_for(place, policy)
    if device.no_core:
        slowness = f"GPTQ runs without its kernel, several times slower: {device.no_core}"
        return Rounder(round_block_reference, slowness)
    if not device.tested:
        check(place)
    return Rounder(round_block)


@cache
def check(place: torch.device) -> None:
    """Compares the kernel with its reference, for an untested GPU. Near ties may round the other way."""
    generator = torch.Generator().manual_seed(0)

    def draw(low: int, high: int, *shape: int) -> torch.Tensor:
        return torch.randint(low, high, shape, generator=generator, device="cpu").float()

    for lowest in (draw(-15, 1, 2, 3, 70), None):
        shape = 2, BLOCK, 70
        feedback, groups = draw(-8, 9, 2, BLOCK, BLOCK) / 128, draw(0, 3, 2, BLOCK).int()
        state = draw(-99, 100, *shape) / 7, draw(-9, 10, *shape) / 11, feedback, groups, draw(1, 4, 2, 3, 70)
        theirs = Sweep(*state, lowest)
        ours = Sweep._make(None if tensor is None else tensor.to(place) for tensor in theirs)
        round_block(ours, 0, BLOCK)
        round_block_reference(theirs, 0, BLOCK)
        if not (ours.levels.cpu() == theirs.levels).float().mean() > 0.99:
            raise CoreError(
                f"the GPTQ kernel is wrong on {torch.cuda.get_device_name(place)}; please report it. "
                'impl="eager" does without it'
            )
