"""Which kernel runs a block's experts, and its router."""

from dataclasses import dataclass
from functools import lru_cache

from gemcut.core.experts import (
    MOST_CHOICES_BY_TOKEN,
    MOST_EXPERTS,
    MOST_ROUTED_EXPERTS,
    NARROW_ROWS,
    WIDE_ROWS,
)
from gemcut.routing import methods
from gemcut.routing.devices import CPU, Device
from gemcut.routing.methods import Problem
from gemcut.routing.policy import Policy
from gemcut.routing.rules import Route, is_levered

IN_TURN = "in turn"  # in the place of a kernel: each chosen expert runs as dense layers do

# Sorting takes two more launches, and pays once an expert would be read this many times.
REREADING = 1.25


@dataclass(frozen=True)
class Mixture:
    projections: tuple[Problem, ...]  # of one expert, the down projection last
    experts: int


@lru_cache(4096)
def route_experts(mixture: Mixture, tokens: int, top_k: int, device: Device, policy: Policy) -> Route:
    if cause := why_in_turn(mixture, device, policy):
        reason = f"one expert after another, once the router's choice is known, because {cause}"
        return Route(IN_TURN, reason, False, ((methods.GROUPED.name, cause),))
    pairs, count = tokens * top_k, mixture.experts
    chosen = count * (1 - (1 - min(top_k, count) / count) ** tokens)  # expected, under uniform routing
    objection = methods.BY_TOKEN.objection(mixture.projections[0], device, policy)
    if top_k > MOST_CHOICES_BY_TOKEN:
        objection = f"a token chooses more than {MOST_CHOICES_BY_TOKEN} experts"
    elif pairs > REREADING * chosen:
        objection = "several tokens choose the same expert"
    if objection is None:
        reason = "few tokens, so each reads the experts that it chose, with no sorting"
        return Route(methods.BY_TOKEN.name, reason, False, (), methods.BY_TOKEN)
    reason = "the tokens are sorted by expert, so that each expert is read once for many"
    return Route(methods.GROUPED.name, reason, False, ((methods.BY_TOKEN.name, objection),), methods.GROUPED)


def why_in_turn(mixture: Mixture, device: Device, policy: Policy) -> str | None:
    """What keeps these experts from the kernels, which alone can be captured in a CUDA graph."""
    if device == CPU:
        return "no GPU kernel runs here"
    if any(is_levered(projection.format, policy) for projection in mixture.projections):
        return "a lever names a kernel for dense layers"
    if mixture.projections[-1].n % 8:
        return "the hidden size is no multiple of 8"
    if mixture.experts > MOST_EXPERTS:
        return f"there are more than {MOST_EXPERTS:,} experts"
    return next(
        filter(None, (methods.GROUPED.objection(one, device, policy) for one in mixture.projections)), None
    )


def group_rows(pairs: int, experts: int) -> int:
    """The most pairs in a block of the grouped kernel. A wide one computes all its rows, full or not."""
    return NARROW_ROWS if pairs <= 2 * NARROW_ROWS * experts else WIDE_ROWS


def router_has_kernel(experts: int, hidden: int, groups: int, device: Device, policy: Policy) -> bool:
    """For 16-bit weights of the activations' type. Any other router is a few of PyTorch's operations."""
    fits = experts <= MOST_ROUTED_EXPERTS and hidden % 8 == 0 and (groups == 1 or 2 * groups <= experts)
    return fits and policy.impl != "eager" and methods.ROUTER.unavailable(device, policy.absent) is None
