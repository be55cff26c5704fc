"""Describes the layer and the device to the router, and warns when it picks a slow route."""

import warnings
from dataclasses import replace

from gemcut.core import vendor
from gemcut.core.abi import Core
from gemcut.core.locate import load_core
from gemcut.core.manifest import Manifest
from gemcut.errors import CoreError, SlowPathError, SlowPathWarning
from gemcut.formats import kind_of
from gemcut.formats.tiles import Layout
from gemcut.routing.devices import CUTLASS, Device, present_gpu
from gemcut.routing.methods import METHODS, Problem
from gemcut.routing.policy import Policy
from gemcut.routing.rules import REFUSED, Route

_warned: set[str] = set()


def warn_once(message: str) -> None:
    if message not in _warned:
        warnings.warn(message, SlowPathWarning, stacklevel=3)
        _warned.add(message)


def announce(route: Route, device: Device, policy: Policy) -> None:
    """Raises or warns, if the route is not the one that was asked for."""
    if route.kernel == REFUSED:
        raise CoreError(route.reason)
    for message in route.unhonoured:
        warn_once(f"{message}; such layers take `{route.kernel}`")
    if route.caution:
        warn_once(f"{route.caution}; load the model with dtype=torch.float16")
    slow = f"a slow path on {device.name}: `{route.kernel}` {route.reason}"
    if route.slow and policy.strict:
        raise SlowPathError(f"strict mode refuses {slow}. Pass strict=False to accept that")
    if route.slow and policy.impl != "eager":
        warn_once(f"gemcut takes {slow}")


def problem_for(layout: Layout, rows: int, dtype: str) -> Problem:
    block_scales = layout.block[1] < layout.k
    kind = kind_of(layout.format)
    traits = layout.fits_float16, block_scales, kind.scales_fold_exactly, kind.needs_float16_range
    return Problem(layout.format, layout.n, layout.k, rows, dtype, *traits)


def describe_gpu(name: str, capability: tuple[int, int], index: int, use_core: bool = True) -> Device:
    """This loads the core, and builds it if need be, unless `use_core` is false."""
    if not use_core:
        return present_gpu(name, capability, "the core is not in use")
    try:
        core = load_core()
        manifest = Manifest.beside(core.path)
        found = present_gpu(
            name, capability, core.architecture(index), manifest.targets.archs if manifest else ()
        )
        return replace(found, lacks=tuple(_cutlass_lacks(core, manifest).items()))
    except CoreError as error:
        return present_gpu(name, capability, str(error))


def _cutlass_lacks(core: Core, manifest: Manifest | None) -> dict[str, str]:
    modules = (method.needs.kernels[0].module for method in METHODS if CUTLASS in method.needs.caps)
    if any(vendor.compiled(core, module) for module in modules):
        return {}
    cause = manifest.left_out.get(CUTLASS) if manifest else None
    return {
        CUTLASS: f"the core has no CUTLASS kernels: {cause or 'rebuild it with nvidia-cutlass installed'}"
    }
