"""Helps the modules that wrap packed layers and take them for plain ones: DDP, and PEFT's adapters.

Neither tells a layer that it has been wrapped, so torch's hook on the registration of submodules finds them.
"""

import warnings
import weakref
import zlib
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from gemcut import formats
from gemcut.backend.torch import linear
from gemcut.quantizers.update import requantize

_FIRST_CALL = "_gemcut_first_call"


@cache
def watch() -> None:
    """Called when the process's first packed layer is made. No module without one is changed."""
    register_module_module_registration_hook(_notice)


def _notice(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if isinstance(parent, DistributedDataParallel):
        if name == "module" and child is not None and _packed_buffers(child):
            # Not at once, so that DDP's constructor still gives every rank the first one's weights.
            vars(parent)[_FIRST_CALL] = parent.register_forward_pre_hook(
                torch.compiler.disable(_stop_syncing)
            )
    elif name == "base_layer" and isinstance(child, linear.Linear) and hasattr(parent, "merge"):
        vars(parent)["unload_and_optionally_merge_module"] = _Unload(parent)


def _stop_syncing(ddp: Any, arguments: tuple) -> None:
    """DDP broadcasts every buffer before each forward pass, but packed weights never change."""
    ddp.parameters_to_ignore.update(_packed_buffers(ddp.module))
    ddp._assign_modules_buffers()  # or a model with no other buffers would broadcast an empty list, and fail
    if handle := vars(ddp).pop(_FIRST_CALL, None):
        handle.remove()


def _packed_buffers(root: nn.Module) -> list[str]:
    return [
        f"{path}.{buffer}".lstrip(".")
        for path, module in root.named_modules()
        for buffer in getattr(type(module), "PACKED_BUFFERS", ())
    ]


class _Unload:  # users' pickles name it
    """What PEFT's `unload` and `merge_and_unload` call, if an adapter's module has it, to get the bare layer.

    `merge_adapter` does not come here and is refused, since `unmerge_adapter` could not undo the rounding.
    """

    def __init__(self, adapter: nn.Module) -> None:
        self._adapter = weakref.ref(adapter)  # a cycle would keep a deleted model on the GPU

    def __reduce__(self) -> tuple:
        return _Unload, (self._adapter(),)

    def __call__(self, merge: bool, **options: Any) -> nn.Module:
        adapter: Any = self._adapter()
        if merge and isinstance(adapter.base_layer, linear.Linear):
            _merge(adapter, adapter.base_layer, options)
        elif merge:
            adapter.merge(**options)
        return adapter.get_base_layer()


def _merge(adapter: Any, layer: "linear.Linear", options: dict[str, Any]) -> None:
    """PEFT merges into a float32 copy of the layer, which is then quantised with the layer's settings."""
    plain = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
    plain.weight = nn.Parameter(layer.dequantize(), requires_grad=False)
    plain.register_parameter("bias", layer.bias)
    adapter.base_layer = plain
    try:
        adapter.merge(**options)
    finally:
        adapter.base_layer = layer
    if not adapter.merged:  # none of the chosen adapters is on this layer
        return
    warnings.warn(
        "merging quantises each adapted layer again, which adds rounding error; check the merged model, or "
        "keep the adapter unmerged, which loses nothing",
        stacklevel=4,
    )
    generator = torch.Generator(layer.codes.device).manual_seed(zlib.crc32(layer.name.encode()))
    layer.set_packed(formats.pack(requantize(layer.packed, plain.weight.detach(), generator)))
