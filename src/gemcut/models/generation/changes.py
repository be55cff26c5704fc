"""Noticing that a model has changed between two calls.

A `Snapshot` tells in well under a millisecond that nothing at all has. If something has, the slower
`fingerprint` tells whether it is anything that a graph has frozen.
"""

from itertools import chain
from operator import attrgetter, is_
from typing import Any

from torch import Tensor, nn

_SCALARS = (bool, int, float, str, type(None))
_MODES = ("training", "gradient_checkpointing")  # which the obstacles judge
_ADAPTER_SETTINGS = ("_active_adapter", "merged_adapters", "scaling")
# Every module has these, and only the first five can change what it computes.
_WATCHED = ("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")
_IGNORED = frozenset(vars(nn.Module())) - set(_WATCHED)
_GLOBAL_HOOKS = nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks


class Snapshot:
    """The identity of every value in the model's modules. It holds the model's parts, but not the model."""

    def __init__(self, model: Any, own_attribute: str) -> None:
        self._own_attribute = own_attribute
        _, *self._modules = modules = list(model.modules())
        configs = {
            id(config): config for module in modules if (config := vars(module).get("config")) is not None
        }
        attributes = [
            *map(vars, self._modules),
            *(vars(config) for config in configs.values() if hasattr(config, "__dict__")),
        ]
        held = [
            value
            for values in (vars(model), *attributes)
            for name, value in values.items()
            if name not in _IGNORED
        ]
        self._views = [values.values() for values in (*attributes, *_GLOBAL_HOOKS)]
        self._views += [
            value.values() if isinstance(value, dict) else value
            for value in held
            if isinstance(value, dict | list)
        ]
        self._tensors = _tensors(modules)
        self._classes = list({type(module) for module in modules})
        self._values, self._addresses = self._read(model)

    def holds(self, model: Any) -> bool:
        values, addresses = self._read(model)
        return (
            len(values) == len(self._values)
            and all(map(is_, values, self._values))
            and addresses == self._addresses
        )

    def _read(self, model: Any) -> tuple[list, list]:
        # A method set on the model refers to it, so that is kept by id. A cycle would keep a deleted model's
        # memory.
        own = [value for name, value in vars(model).items() if name != self._own_attribute]
        methods, settings = (
            [id(one) for one in own if callable(one)],
            [one for one in own if not callable(one)],
        )
        kinds = chain(map(type, self._modules), map(attrgetter("forward"), self._classes))
        return [*chain.from_iterable(self._views), *kinds, *settings], [
            *methods,
            *map(Tensor.data_ptr, self._tensors),
        ]


def fingerprint(model: Any) -> list:
    """Which modules there are, their settings, and where their tensors are."""
    found: list = [repr(vars(model.config))]
    for module in model.modules():
        values = vars(module)
        found.append(
            (module is model or module, type(module).forward, values.get("matmul"), tuple(module._modules))
        )
        found.append([(tensor.data_ptr(), tensor.dtype, tensor.shape) for tensor in _tensors([module])])
        found.append(
            [value for name, value in values.items() if type(value) in _SCALARS and name not in _MODES]
        )
        found.append([repr(values[name]) for name in _ADAPTER_SETTINGS if name in values])
    return found


def storages(model: nn.Module) -> list[Tensor]:
    """Aliases of the model's tensors. While they live, no other tensor can come to have one's address."""
    return [tensor.detach() for tensor in _tensors(list(model.modules()))]


def _tensors(modules: list[nn.Module]) -> list[Tensor]:
    held = (
        tensor for module in modules for tensor in (*module._parameters.values(), *module._buffers.values())
    )
    return [tensor for tensor in held if tensor is not None]
