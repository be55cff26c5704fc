"""kernels/experts/experts.h, as ctypes sees it."""

from ctypes import POINTER, Structure, c_float, c_int32, c_void_p

from gemcut.core.abi import Queue, Weight, fields

MOST_EXPERTS = 8192
MOST_CHOICES_BY_TOKEN = 31
MOST_LOGITS_BY_TOKEN = 256
MOST_ROUTED_EXPERTS = 1024
MOST_ROUTED_CHOICES = 32
NARROW_ROWS = 16
WIDE_ROWS = 64
WGMMA_ROWS = 144
W8A8_ROWS = 128
EXACT_ROWS = 32
COUNTERS = 3


class Stack(Structure):
    _fields_ = (("weight", Weight), ("bias", c_void_p), ("bias_type", c_int32))


class Mlp(Structure):
    _fields_ = fields(Stack, "gate up down")


class Activation(Structure):
    _fields_ = fields(c_float, "linear cubic quintic limit offset") + fields(c_int32, "squared_relu")


class Selection(Structure):
    _fields_ = (
        fields(c_void_p, "logits correction scales")
        + fields(c_float, "scale")
        + fields(c_int32, "groups top_groups sigmoid renormalize")
    )


class Ending(Structure):
    _fields_ = fields(c_void_p, "shared shared_routing residual gain y_squares")


class Group(Structure):
    _fields_ = fields(c_int32, "expert first rows expert_rows")


class Experts(Structure):
    _fields_ = [
        *fields(Mlp, "routed shared"),
        ("selection", Selection),
        ("activation", Activation),
        ("ending", Ending),
        *fields(c_void_p, "x ids routing y inner parts sorted places groups counters"),
        *fields(c_int32, "group_count group_rows experts tokens top_k type id_bytes routing_type"),
    ]


class Quantized(Structure):
    _fields_ = fields(c_void_p, "codes scales") + fields(c_int32, "is_inner")


class Router(Structure):
    _fields_ = (
        fields(c_void_p, "x weight bias logits shared_gate shared_routing x_squares x_factor normed")
        + fields(c_float, "epsilon")
        + fields(c_int32, "experts tokens hidden type bias_type")
    )


class Choice(Structure):
    _fields_ = [
        ("selection", Selection),
        *fields(c_void_p, "ids routing"),
        *fields(c_int32, "experts tokens top_k"),
    ]


# What each function takes.
ARGUMENTS = {
    "router_logits": (Queue, POINTER(Router)),
    "router_choose": (Queue, POINTER(Choice)),
    **{
        f"experts_{step}": (Queue, POINTER(Experts))
        for step in ("by_token", "sort", "grouped", "wgmma", "combine")
    },
    "experts_w4a8": (Queue, POINTER(Experts), POINTER(Quantized)),
    "experts_w8a8": (Queue, POINTER(Experts), POINTER(Quantized)),
}
