"""kernels/recurrent/recurrent.h, as ctypes sees it."""

from ctypes import POINTER, Structure, c_float, c_int32, c_void_p

from gemcut.core.abi import Queue, fields

TAPS = 4
MOST_HEAD_SIZE = 128
MOST_NORM_WIDTH = 8192
CHUNK_TOKENS = 64
VECTORS_BYTES = 17408
VALUES_BYTES = 8192
COUPLINGS_BYTES = 10752
KIND_CODES = {"delta_net": 0, "mamba": 1}


class Columns(Structure):
    _fields_ = fields(c_void_p, "first") + fields(c_int32, "row_stride head_stride")


class Run(Structure):
    _fields_ = fields(c_int32, "first tokens cached source first_chunk chunks")


class Chunk(Structure):
    _fields_ = fields(c_int32, "first tokens run")


class Recurrence(Structure):
    _fields_ = (
        fields(Columns, "queries keys values gates steps betas")
        + fields(c_void_p, "out slots runs chunks targets")
        + fields(c_void_p, "taps tap_biases log_rates step_biases skips gains")
        + fields(c_void_p, "vectors convolved_values couplings")
        + fields(c_float, "epsilon least_step most_step")
        + fields(c_int32, "kind type rows run_count chunk_count heads key_heads key_size value_size")
        + fields(c_int32, "query_channel key_channel value_channel norm_width finishes")
    )


# What each function takes.
ARGUMENTS = {
    f"recurrent_{step}": (Queue, POINTER(Recurrence))
    for step in ("step", "convolve", "couple", "scan", "norm")
}
