"""Replaces, on one model, the methods of transformers that know nothing of packed layers."""

import warnings
import weakref
from functools import partial
from typing import Any

from torch import nn

from gemcut.backend.torch.experts import Experts
from gemcut.backend.torch.linear import BEFORE_TRAINING, Linear
from gemcut.errors import ArgumentError
from gemcut.models import compat
from gemcut.models.experts.adapters import adapter_note
from gemcut.models.quantizing.selection import is_peft


class _Method:
    """A method stored on its model, with a weak reference: a cycle would keep a deleted model on the GPU.

    In `load(...).method()` Python frees the model before it makes the call. So the method also shares the
    model's attributes, such as its submodules, and can put a model together from them.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model, self._class = weakref.ref(model), type(model)
        self._attributes: dict[str, Any] = {}

    def __reduce__(self) -> tuple:
        return type(self), (self.model(),), {"_attributes": self._attributes}

    def model(self) -> Any:
        if (model := self._model()) is not None:
            return model
        if not self._attributes:  # as in a pickle of release 0.2.0
            raise ArgumentError("the model was freed before its method ran; keep it in a variable")
        vars(model := object.__new__(self._class)).update(self._attributes)
        return model


class _SavePretrained(_Method):  # users' pickles name it
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Imported late, since saving imports loading, which imports this module.
        from gemcut.models.saving.pretrained import save_pretrained

        model = self.model()
        if compat.has_own_adapter(model) or not _packed_layers(model):
            return type(model).save_pretrained(model, *args, **kwargs)
        return save_pretrained(model, *args, **kwargs)


class _NumParameters(_Method):  # users' pickles name it
    def __call__(self, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        model = self.model()
        plain = type(model).num_parameters(model, only_trainable, exclude_embeddings)
        if only_trainable:
            return plain
        return plain + _packed_weights(model)


def override_methods(model: Any) -> None:
    """Replaces `save_pretrained` and `num_parameters` on a transformers model, if it has packed layers."""
    if _packed_layers(model):
        model.save_pretrained, model.num_parameters = _SavePretrained(model), _NumParameters(model)
        share_attributes(model)


def share_attributes(model: nn.Module) -> None:
    """Brings the methods' view of the model's attributes up to date. It leaves out `generate`'s KV cache."""
    methods = [value for value in vars(model).values() if isinstance(value, _Method)]
    attributes = {
        name: value
        for name, value in vars(model).items()
        if not isinstance(value, _Method)
        and not type(value).__module__.startswith("gemcut.models.generation")
    }
    for method in methods:
        method._attributes = attributes


def warn_before_training(model: nn.Module) -> None:
    """Arranges for one warning when the model first enters training mode with no adapter."""
    layers = _packed_layers(model)
    for layer in layers:
        BEFORE_TRAINING.pop(layer, None)
    if layers:
        BEFORE_TRAINING[layers[0]] = partial(_warn_of_frozen_weights, weakref.ref(model))


def _warn_of_frozen_weights(reference: "weakref.ref[nn.Module]") -> None:
    model = reference()
    if model is not None and compat.has_own_adapter(model) and (note := adapter_note(model)):
        warnings.warn(note, stacklevel=2)  # `add_adapter` makes no `PeftModel`, which would have said it
    if model is None or any(map(is_peft, model.modules())):
        return
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    if trained:
        frozen = _packed_weights(model)
        warnings.warn(
            f"only the model's {trained:,} plain weights will train, such as its embeddings and norms; its "
            f"{frozen:,} quantised weights are frozen. To tune them, add an adapter such as LoRA",
            stacklevel=2,
        )


def _packed_layers(model: nn.Module) -> list[Linear | Experts]:
    return [module for module in model.modules() if isinstance(module, Linear | Experts)]


def _packed_weights(model: nn.Module) -> int:
    return sum(
        layer.out_features * layer.in_features
        if isinstance(layer, Linear)
        else len(layer) * len(layer.names) * layer.hidden_size * layer.width
        for layer in _packed_layers(model)
    )
