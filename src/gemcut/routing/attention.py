"""Which kernel runs a prompt's attention."""

from functools import cache

from gemcut.routing import methods
from gemcut.routing.devices import Device
from gemcut.routing.methods import Method
from gemcut.routing.policy import Policy

WGMMA_HEAD_SIZE = 256  # a larger head's sums do not fit a warpgroup's registers


@cache
def prefill_method(head_size: int, fp8_cache: bool, device: Device, policy: Policy) -> Method:
    """wgmma reads its operands straight from shared memory, so it cannot widen an FP8 cache on the way."""
    fits = head_size <= WGMMA_HEAD_SIZE and not fp8_cache
    if fits and methods.PREFILL_WGMMA.unavailable(device, policy.absent) is None:
        return methods.PREFILL_WGMMA
    return methods.PREFILL
