"""Shadows: copies of a model's modules that share its weights.

Calibration and evaluation hook and rewire a shadow, so that the user's model stays as it is.
"""

import copy
from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from gemcut.backend.torch.dense import Routed
from gemcut.errors import ArgumentError
from gemcut.models.generation.decoder import ATTRIBUTE, stock_class_of

# Attributes that accelerate and torch.compile bind to the original module. A shadow leaves them out.
_BOUND = ("forward", "_old_forward", "_hf_hook", "hf_device_map", "_compiled_call_impl")


def shadow(module: nn.Module, device: torch.device, staying: Collection[nn.Module] = ()) -> Any:
    """A frozen copy on `device`, in eval mode.

    Tensors that are on `device` already are shared. Those of the `staying` modules stay where they are.
    """
    configs: dict[int, Any] = {}
    tensors: dict[tuple[int, torch.device | None], Tensor] = {}  # so that tied weights stay tied

    def tensor_on(tensor: Tensor | None, place: torch.device | None) -> Tensor | None:
        if tensor is None:
            return None
        if tensor.is_meta:
            raise ArgumentError("a weight is on the meta device and has no values; load it first")
        if (key := (id(tensor), place)) not in tensors:
            # Autograd takes no tensor that was made in inference mode.
            values = tensor.to(place, copy=place is not None and tensor.is_inference())
            tensors[key] = nn.Parameter(values, False) if isinstance(tensor, nn.Parameter) else values
        return tensors[key]

    def attribute(value: Any) -> Any:
        if isinstance(value, PreTrainedConfig):
            return copy.deepcopy(value, configs)
        return copy.copy(value) if isinstance(value, dict | set) else value  # among them, the tables of hooks

    def twin_of(one: nn.Module, place: torch.device | None) -> nn.Module:
        place = None if one in staying else place
        twin: nn.Module = object.__new__(stock_class_of(one) if ATTRIBUTE in vars(one) else type(one))
        own = {
            name: attribute(value) for name, value in vars(one).items() if name not in (*_BOUND, ATTRIBUTE)
        }
        own["_modules"] = {
            name: child if child is None else twin_of(child, place) for name, child in one._modules.items()
        }
        for table in ("_parameters", "_buffers"):
            own[table] = {name: tensor_on(tensor, place) for name, tensor in own[table].items()}
        vars(twin).update(own, training=False, **({"_levered": False} if isinstance(one, Routed) else {}))
        return twin

    try:
        return twin_of(module, device)
    finally:
        tensors.clear()  # `twin_of` refers to itself, and would keep the copies until the next collection


def blocks_of(model: Any) -> tuple[str, nn.ModuleList]:
    """The list of a language model's decoder blocks, and its name."""
    lists = [one for one in model.get_decoder().modules() if isinstance(one, nn.ModuleList) and len(one)]
    if not lists:
        raise ArgumentError(f"{type(model).__name__} has no list of decoder blocks")
    blocks = max(lists, key=size_of)
    return next(name for name, one in model.named_modules() if one is blocks), blocks


def size_of(module: nn.Module) -> int:
    """In bytes."""
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))


def streamed(model: Any, device: torch.device) -> Any:
    """A shadow for a model that does not fit on `device`: each block is copied there just for its call."""
    name, blocks = blocks_of(model)
    twin = shadow(model, device, staying=set(blocks))
    for block, stand_in in zip(blocks, twin.get_submodule(name), strict=True):
        vars(stand_in)["forward"] = partial(_visit, block, device)
    return twin


def _visit(block: nn.Module, device: torch.device, *args: Any, **kwargs: Any) -> Any:
    return shadow(block, device).forward(*args, **kwargs)  # the stand-in has run the block's hooks


def free_bytes(device: torch.device) -> int:
    """A GPU's free memory, including what torch's allocator has cached and does not use."""
    return (
        torch.cuda.mem_get_info(device)[0]
        + torch.cuda.memory_reserved(device)
        - torch.cuda.memory_allocated(device)
    )
