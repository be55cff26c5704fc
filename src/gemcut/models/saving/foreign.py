"""Refuses other libraries' `save_pretrained`, such as diffusers', which would write an unreadable folder."""

from typing import Any, NoReturn

from torch import nn

from gemcut.backend.torch.experts import Experts
from gemcut.backend.torch.linear import Linear
from gemcut.errors import CheckpointError
from gemcut.models.compat import is_pretrained_model

# These write the whole state_dict themselves, even that of a transformers model within.
_WRITE_STATE = ("diffusers", "huggingface_hub")


def guard_foreign_saves(root: nn.Module) -> None:
    for module in root.modules():
        method = getattr(type(module), "save_pretrained", None)
        if method is None or is_pretrained_model(module):
            continue
        library = (getattr(method, "__module__", None) or "").partition(".")[0]
        if library != "peft" and _holds_packed_layers(module, within_models=library in _WRITE_STATE):
            vars(module)["save_pretrained"] = _refuse


def _holds_packed_layers(module: nn.Module, within_models: bool) -> bool:
    """A wrapper such as sentence-transformers' leaves a transformers model to save itself."""
    children = (child for child in module.children() if within_models or not is_pretrained_model(child))
    return isinstance(module, Linear | Experts) or any(
        _holds_packed_layers(child, within_models) for child in children
    )


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:  # users' pickles name it
    raise CheckpointError(
        "save_pretrained would write this module's quantised layers in a form that its from_pretrained "
        "cannot read; store its state_dict(), and load that into the original after gemcut.quantize"
    )
