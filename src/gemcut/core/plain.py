"""kernels/matmul/plain.h, as ctypes sees it."""

from ctypes import POINTER, Structure, c_int32, c_void_p

from gemcut.core.abi import Fusion, Queue, fields

MOST_PLAIN_LAYERS = 4


class Plain(Structure):
    _fields_ = [
        ("weights", c_void_p * MOST_PLAIN_LAYERS),
        ("ends", c_int32 * MOST_PLAIN_LAYERS),
        ("fusion", Fusion),
        *fields(c_void_p, "bias x y"),
        *fields(c_int32, "m k type"),
    ]


ARGUMENTS = {"decode_plain": (Queue, POINTER(Plain))}
