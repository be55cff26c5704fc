"""From a route to the function that takes it, with what the user is owed on the way."""

import warnings
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from gemcut.backend.torch import vendor
from gemcut.backend.torch.devices import describe
from gemcut.backend.torch.native import NativeWeight
from gemcut.errors import CoreError, SlowPathError, SlowPathWarning
from gemcut.routing.devices import Device
from gemcut.routing.policy import Policy
from gemcut.routing.rules import REFUSED, Route

_warned: set[str] = set()


def warn_once(message: str) -> None:
    if message not in _warned:
        warnings.warn(message, SlowPathWarning, stacklevel=3)
        _warned.add(message)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def device_for(place: torch.device, policy: Policy) -> Device:
    """`impl="eager"` must neither load the core nor build it."""
    return describe(place, False) if policy.impl == "eager" else describe(place)


def announce(route: Route, device: Device, policy: Policy) -> None:
    """Raises or warns, if the route is not the one that was asked for."""
    if route.kernel == REFUSED:
        raise CoreError(route.reason)
    for message in route.unhonoured:
        warn_once(f"{message}; such layers take `{route.kernel}`")
    slow = f"a slow path on {device.name}: `{route.kernel}` {route.reason}"
    if route.slow and policy.strict:
        raise SlowPathError(f"strict mode refuses {slow}. Pass strict=False to accept that")
    if route.slow and policy.impl != "eager":
        warn_once(f"gemcut takes {slow}")


@cache
def function(call: str, options: tuple[tuple[str, bool], ...] = ()) -> Callable[..., Tensor]:
    """A method of `NativeWeight`, or a function of vendor.py."""
    found = getattr(NativeWeight, call, None) or getattr(vendor, call)
    return partial(found, **dict(options)) if options else found
