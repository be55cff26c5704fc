"""Which kernel runs a prompt's attention, and which kernels some architectures need beside it."""

from functools import cache

from gemcut.routing import methods
from gemcut.routing.devices import Device
from gemcut.routing.methods import Method
from gemcut.routing.policy import Policy

WGMMA_HEAD_SIZE = 256  # a larger head's sums do not fit a warpgroup's registers

_STEPS = "step", "convolve", "couple", "scan", "norm"
RECURRENT = methods._method(
    "recurrent",
    "recurrent_step",
    (),
    " ".join(f"recurrent_{step}.recurrent_{step}_kernel" for step in _STEPS),
)

LATENT = methods._method(
    "latent",
    "latent_attend",
    (),
    "latent_attend.latent_attend_kernel latent_attend.latent_merge_kernel latent_append.latent_append_kernel "
    "latent_project.latent_absorb_kernel latent_project.latent_expand_kernel",
)
JUNCTION = methods._method("junction", "join", (), "junction.junction_kernel")
SQUARED_RELU = methods._method("squared-relu", "squared_relu", (), "between.squared_relu_kernel")


@cache
def prefill_method(head_size: int, fp8_cache: bool, device: Device, policy: Policy) -> Method:
    """wgmma reads its operands straight from shared memory, so it cannot widen an FP8 cache on the way."""
    fits = head_size <= WGMMA_HEAD_SIZE and not fp8_cache
    if fits and methods.PREFILL_WGMMA.unavailable(device, policy.absent) is None:
        return methods.PREFILL_WGMMA
    return methods.PREFILL
