"""kernels/elementwise/elementwise.h, as ctypes sees it."""

from ctypes import POINTER, Structure, c_float, c_int, c_int32, c_int64, c_void_p

from gemcut.core.abi import Norm, Queue, fields

MOST_ADDENDS = 2
MOST_BRANCHES = 3
MOST_JUNCTION_WIDTH = 8192


class Addend(Structure):
    _fields_ = (("values", c_void_p), ("norm", Norm))


class Branch(Structure):
    _fields_ = (("out", c_void_p), ("norm", Norm), ("scale", c_float))


class Junction(Structure):
    _fields_ = [
        ("addends", Addend * MOST_ADDENDS),
        ("branches", Branch * MOST_BRANCHES),
        ("through", Norm),
        *fields(c_void_p, "residual factor"),
        *fields(c_int32, "stride width rows type"),
    ]


# What each function takes.
ARGUMENTS = {"join": (Queue, POINTER(Junction)), "squared_relu": (Queue, c_void_p, c_int, c_int64)}
