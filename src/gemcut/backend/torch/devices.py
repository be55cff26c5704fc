"""A torch device, as the rules see it."""

from contextlib import suppress
from dataclasses import replace
from functools import cache

import torch

from gemcut.core.locate import load_core
from gemcut.core.manifest import Manifest
from gemcut.errors import CoreError
from gemcut.routing.devices import CPU, Device, present_gpu


@cache
def describe(device: torch.device, use_core: bool = True) -> Device:
    """For a GPU this loads the core, and builds it if need be, unless `use_core` is false."""
    if device.type == "cpu":
        return CPU
    if device.type != "cuda" or torch.version.hip:
        return Device(device.type)
    gpu = torch.cuda.get_device_properties(device)
    code: int | str = "the core is not in use"
    archs: tuple[str, ...] = ()
    if use_core:
        try:
            core = load_core()
            code = core.architecture(device.index)
        except CoreError as error:
            code = str(error)
        else:
            with suppress(CoreError):  # a custom core need not have a manifest
                archs = Manifest.read(core.path.parent).targets.archs
    return replace(present_gpu(gpu.name, (gpu.major, gpu.minor), code, archs), memory=(gpu.total_memory,))
