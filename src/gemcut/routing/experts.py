"""Which kernel runs a block's experts, and its router."""

from dataclasses import dataclass
from functools import lru_cache

from gemcut.core.experts import (
    EXACT_ROWS,
    MOST_CHOICES_BY_TOKEN,
    MOST_EXPERTS,
    MOST_ROUTED_CHOICES,
    MOST_ROUTED_EXPERTS,
    NARROW_ROWS,
    W8A8_ROWS,
    WGMMA_ROWS,
    WIDE_ROWS,
)
from gemcut.routing import methods
from gemcut.routing.devices import CPU, Device
from gemcut.routing.methods import Problem
from gemcut.routing.policy import Policy
from gemcut.routing.rules import FP8_ACTIVATIONS, Route, is_levered

IN_TURN = "in turn"  # in the place of a kernel: each chosen expert runs as dense layers do

# Sorting takes two more launches. On other GPUs than Hopper it pays once an expert is read this often.
REREADING = 1.25
# On Hopper it pays once it saves the time of reading this many bytes. Besides reading each expert once, the
# grouped kernel reads faster. Both are fitted to bench/experts.py --sweep on an H200.
SORTING_BYTES = 22e6
BY_TOKEN_SLOWNESS = 1.12
# Above this mean for an expert, FP8 weights meet FP8 activations. Many experts then have over 32 tokens,
# from where a dense layer does the same.
W8A16_TOKENS = 24
# What W4A8 needs to be the faster, by bench/experts.py --sweep on an H200: this mean for an expert, and this
# many inputs in each projection.
W4A8_TOKENS, W4A8_INPUTS = 512, 4096

_SORTED = "the tokens are sorted by expert, so that each expert is read once for many"
_REASONS = {
    methods.BY_TOKEN: "few tokens, so each reads the experts that it chose, with no sorting",
    methods.GROUPED_W8A8: f"{_SORTED}, and activations become FP8, with a scale per 128",
    methods.GROUPED_W4A8: f"{_SORTED}, and activations become FP8, as {FP8_ACTIVATIONS} asks",
    methods.GROUPED_WGMMA: f"{_SORTED}, by one persistent kernel",
    methods.GROUPED: _SORTED,
}


@dataclass(frozen=True)
class Mixture:
    projections: tuple[Problem, ...]  # of one expert, the down projection last
    experts: int


@lru_cache(4096)
def route_experts(mixture: Mixture, tokens: int, top_k: int, device: Device, policy: Policy) -> Route:
    if cause := why_in_turn(mixture, device, policy):
        reason = f"one expert after another, once the router's choice is known, because {cause}"
        return Route(IN_TURN, reason, False, ((methods.GROUPED.name, cause),))
    passed_over, hopper = {}, methods.GROUPED_WGMMA.unavailable(device, policy.absent) is None
    for method in methods.EXPERT_METHODS:
        if method.formats and any(one.format not in method.formats for one in mixture.projections):
            continue
        if method is methods.GROUPED_W4A8 and not policy.activations:
            continue
        objections = (method.objection(one, device, policy) for one in mixture.projections)
        objection = next(filter(None, objections), None) or _unsuited(method, mixture, tokens, top_k, hopper)
        if objection is None:
            break
        passed_over[method.name] = objection
    reason = _REASONS[method]
    options: tuple[tuple[str, bool], ...] = ()
    if method is methods.GROUPED_WGMMA and not all(map(_survives_rounding, mixture.projections)):
        reason += "; some weights lie outside float16's range, so its groups are small and bfloat16 is faster"
        options = (("exact", True),)
    is_wanted = _unsuited(methods.GROUPED_W4A8, mixture, tokens, top_k, hopper) is None
    cause = passed_over.get(methods.GROUPED_W4A8.name) if is_wanted else None
    unhonoured = (f"{FP8_ACTIVATIONS} is not honoured on {device.name}: {cause}",) if cause else ()
    return Route(method.name, reason, False, tuple(passed_over.items()), method, options, unhonoured)


def _unsuited(method: methods.Method, mixture: Mixture, tokens: int, top_k: int, hopper: bool) -> str | None:
    pairs, count = tokens * top_k, mixture.experts
    if method is methods.GROUPED_W8A8 and pairs <= W8A16_TOKENS * count:
        return f"an expert has no more than {W8A16_TOKENS} tokens on average"
    if method is methods.GROUPED_W4A8 and min(one.k for one in mixture.projections) < W4A8_INPUTS:
        return f"it is the slower where a projection has fewer than {W4A8_INPUTS:,} inputs"
    if method is methods.GROUPED_W4A8 and pairs < W4A8_TOKENS * count:
        return f"an expert has fewer than {W4A8_TOKENS} tokens on average"
    if method is not methods.BY_TOKEN:
        return None
    if top_k > MOST_CHOICES_BY_TOKEN:
        return f"a token chooses more than {MOST_CHOICES_BY_TOKEN} experts"
    chosen = count * (1 - (1 - min(top_k, count) / count) ** tokens)  # expected, under uniform routing
    size = sum(one.n * one.k / (2 if one.format in methods.FOUR_BIT else 1) for one in mixture.projections)
    sorting_pays = (
        (BY_TOKEN_SLOWNESS * pairs - chosen) * size > SORTING_BYTES if hopper else pairs > REREADING * chosen
    )
    # Tiny experts would never save that much, however many tokens there are.
    return (
        "several tokens choose the same expert"
        if tokens > 1 and (sorting_pays or pairs > 2 * chosen)
        else None
    )


def _survives_rounding(problem: Problem) -> bool:
    return problem.dtype != "float16" or problem.fits_float16 or problem.scales_fold_exactly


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


def portable_group_rows(pairs: int, experts: int) -> int:
    """The most pairs in a block of the portable kernel. A wide one computes all its rows, full or not."""
    return NARROW_ROWS if pairs <= 2 * NARROW_ROWS * experts else WIDE_ROWS


def hopper_group_rows(tokens: int, fp8: bool = False, exact: bool = False) -> int:
    """The same on Hopper, where a group computes only its own rows. So a favourite expert has room."""
    most = W8A8_ROWS if fp8 else EXACT_ROWS if exact else WGMMA_ROWS
    return min(most, next((rows for rows in (16, 32, 48, 64, 96, 128) if tokens <= rows), most))


def router_has_kernel(
    experts: int, hidden: int, top_k: int, groups: int, device: Device, policy: Policy
) -> bool:
    """For 16-bit weights of the activations' type. Any other router is a few of PyTorch's operations."""
    fits = experts <= MOST_ROUTED_EXPERTS and hidden % 8 == 0 and max(top_k, groups) <= MOST_ROUTED_CHOICES
    fits &= groups == 1 or 2 * groups <= experts
    return fits and policy.impl != "eager" and methods.ROUTER.unavailable(device, policy.absent) is None
