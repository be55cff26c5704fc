"""Launches the kernels whose ABI has a header of its own, beside gemcut.h."""

from torch import Tensor

from gemcut.backend.torch.binding import bound_core
from gemcut.backend.torch.ops.native import OVERLAP, current_stream
from gemcut.core import abi, elementwise, latent, recurrent

_ARGUMENTS: dict[str, tuple] = elementwise.ARGUMENTS | latent.ARGUMENTS | recurrent.ARGUMENTS


def launch(kernel: str, beside: Tensor, *arguments: object) -> None:
    """On the current stream of that tensor's GPU."""
    core, index = bound_core(), beside.get_device()
    function = core.declared(kernel, _ARGUMENTS[kernel])
    if status := function(abi.Queue(current_stream(index), index, OVERLAP), *arguments):
        core.fail(status, f"the {kernel} kernel")
