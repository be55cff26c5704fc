"""Notices that a model has changed between two calls, since a CUDA graph would replay the old one.

A `Snapshot` is the quick check that nothing at all has changed. If something has, the slower `fingerprint`
tells whether it is anything that a graph depends on.
"""

from itertools import chain
from operator import attrgetter
from typing import Any

from torch import Tensor, nn

_SCALARS = (bool, int, float, str, type(None))
_MODES = ("training", "gradient_checkpointing")  # not fingerprinted, since obstacles.py checks them
_ADAPTER_SETTINGS = ("_active_adapter", "merged_adapters", "scaling")
_TENSORS = ("_parameters", "_buffers")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_BASE = frozenset(vars(nn.Module()))  # every module's attributes
_GLOBAL_HOOKS = nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks


class Snapshot:
    """A shallow copy of every dict and list in a model's modules. It does not hold the model itself.

    Python compares containers by their values' identity first, so an unchanged one costs next to nothing.
    """

    def __init__(self, model: Any, own_attribute: str) -> None:
        self._own_attribute = own_attribute
        _, *self._modules = modules = list(model.modules())
        configs = {
            id(config): config
            for module in modules
            if hasattr(config := vars(module).get("config"), "__dict__")
        }
        attributes = [*map(vars, self._modules), *map(vars, configs.values())]
        held = [
            value
            for values in (vars(model), *attributes)
            for name, value in values.items()
            if isinstance(value, dict | list) and (name not in _BASE or name == "_modules")
        ]
        self._containers = [*attributes, *held]
        self._copies = [container.copy() for container in self._containers]
        self._keyed = [
            *_GLOBAL_HOOKS,
            *(vars(module)[name] for module in modules for name in _HOOKS + _TENSORS),
        ]
        self._holders = [
            vars(module)[name].values() for module in modules for name in _TENSORS if vars(module)[name]
        ]
        self._classes = list(set(map(type, modules)))
        self._rest = self._read_rest(model)

    def holds(self, model: Any) -> bool:
        try:
            return self._containers == self._copies and self._read_rest(model) == self._rest
        except (RuntimeError, ValueError):  # a tensor or array was replaced, so `==` was element-wise
            return False

    def _read_rest(self, model: Any) -> list[list]:
        # Callables are kept by id: a bound method would keep a deleted model, and its memory, alive.
        own = [
            id(value) if callable(value) else value
            for name, value in vars(model).items()
            if name != self._own_attribute
        ]
        return [
            own,
            list(chain.from_iterable(filter(None, self._keyed))),
            [*map(type, self._modules), *map(attrgetter("forward"), self._classes)],
            [tensor.data_ptr() for tensor in chain.from_iterable(self._holders) if tensor is not None],
        ]


def fingerprint(model: Any) -> list:
    """Which modules there are, their settings, and where their tensors are."""
    found: list = [repr(vars(model.config))]
    for module in model.modules():
        values = vars(module)
        packed = values.get("matmul"), values.get("_weights")  # of a layer, or of experts
        found.append((module is model or module, type(module).forward, packed, tuple(module._modules)))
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
