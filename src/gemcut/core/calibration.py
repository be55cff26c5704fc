"""kernels/calibration/calibration.h, as ctypes sees it."""

from ctypes import POINTER, Structure, c_int, c_int32, c_void_p

from gemcut.core.abi import Core, Queue, fields

MOST_SWEPT_INPUTS = 64
MOST_SWEPT_MATRICES = 65535


class Sweep(Structure):
    _fields_ = fields(c_void_p, "errors levels feedback groups steps lowest") + fields(
        c_int32, "count n k group_count"
    )


# What each function takes.
ARGUMENTS = {"round_block": (Queue, POINTER(Sweep), c_int, c_int)}


def round_block(core: Core, queue: Queue, sweep: Sweep, first: int, end: int) -> None:
    function = core.declared("round_block", ARGUMENTS["round_block"])
    if status := function(queue, sweep, first, end):
        core.fail(status, "the GPTQ kernel")
