"""kernels/experts/experts.h, as ctypes sees it."""

from collections.abc import Callable
from ctypes import POINTER, Structure, c_float, c_int32, c_void_p
from functools import cache

from gemcut.core.abi import Core, Queue, Weight, fields

MOST_EXPERTS = 8192
MOST_CHOICES_BY_TOKEN = 16
MOST_ROUTED_EXPERTS = 1024
NARROW_ROWS = 16
WIDE_ROWS = 64


class Stack(Structure):
    _fields_ = (("weight", Weight), ("bias", c_void_p), ("bias_type", c_int32))


class Activation(Structure):
    _fields_ = fields(c_float, "linear cubic quintic limit offset") + fields(c_int32, "squared_relu")


class Group(Structure):
    _fields_ = fields(c_int32, "expert first rows unused")


class Experts(Structure):
    _fields_ = (
        fields(Stack, "gate up down")
        + fields(Activation, "activation")
        + fields(c_void_p, "x ids routing y inner parts sorted groups")
        + fields(c_int32, "group_count group_rows experts tokens top_k type id_bytes routing_type")
    )


class Router(Structure):
    _fields_ = (
        fields(c_void_p, "x weight bias correction logits ids routing")
        + fields(c_float, "scale")
        + fields(c_int32, "experts tokens hidden top_k groups top_groups sigmoid renormalize")
        + fields(c_int32, "type bias_type correction_type")
    )


# What each function takes.
ARGUMENTS = {
    **{f"experts_{step}": (Queue, POINTER(Experts)) for step in ("by_token", "sort", "grouped", "combine")},
    "route": (Queue, POINTER(Router)),
}


@cache
def _function(core: Core, name: str) -> Callable[..., int]:
    function = getattr(core.library, f"gemcut_{name}")
    function.argtypes = ARGUMENTS[name]
    return function


def launch(core: Core, name: str, queue: Queue, call: Experts | Router) -> None:
    if status := _function(core, name)(queue, call):
        core.fail(status, f"the {name} kernel")
