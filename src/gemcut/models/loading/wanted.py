"""What the caller wants in place of the checkpoint's own config and model class."""

import copy
import os
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel

from gemcut.checkpoints.source import Access
from gemcut.errors import ArgumentError
from gemcut.models import compat

_NEW_WEIGHTS = "_gemcut_new_weights"


@dataclass(frozen=True)
class Wanted:
    config: PreTrainedConfig | None = None
    model_class: type[PreTrainedModel] | None = None  # only `from_pretrained` names one
    arguments: Mapping[str, Any] = field(default_factory=dict)  # for the model's constructor

    @classmethod
    def make(cls, config: Any, attention: Any, access: Access, trust_remote_code: bool) -> "Wanted":
        """From `load`'s arguments. The patched `from_pretrained` passes a `Wanted` as the config."""
        if isinstance(config, str | os.PathLike):
            config = _read(config, access, trust_remote_code)
        if not isinstance(config, Wanted | PreTrainedConfig | None):
            raise ArgumentError(
                f"`config` must be a transformers config or the path of one, not {type(config).__name__}"
            )
        wanted = config if isinstance(config, Wanted) else cls(config)
        if attention is None:
            return wanted
        if not isinstance(attention, str | dict):
            raise ArgumentError(f'`attn_implementation` must be a name such as "sdpa", not {attention!r:.80}')
        return replace(wanted, arguments={**wanted.arguments, "attn_implementation": attention})

    def config_for(self, source_name: str) -> PreTrainedConfig | None:
        """A copy of the caller's config without quantisation settings, which come from the checkpoint."""
        if self.config is None:
            return None
        config = copy.deepcopy(self.config)
        for part in (config, getattr(config, "text_config", None)):
            for key in ("quantization_config", "compression_config"):
                getattr(part, "__dict__", {}).pop(key, None)
        config.name_or_path = source_name
        return config

    def may_lack(self, model: PreTrainedModel, stored_classes: Collection[str]) -> set[str]:
        """The parameters that the checkpoint need not hold: the head's, if the class is for another task."""
        if self.model_class is None or self.model_class.__name__ in stored_classes:
            return set()
        body = set(model.base_model.parameters())
        return {name for name, parameter in model.named_parameters() if parameter not in body}


AS_STORED = Wanted()


def start_new_weights(model: PreTrainedModel, names: list[str]) -> None:
    """Initialises a head that the checkpoint lacks, as `from_pretrained` does."""
    if not names:
        return
    for owner, _, part in (name.rpartition(".") for name in names):
        module = model.get_submodule(owner)
        setattr(module, part, nn.Parameter(torch.zeros_like(module.get_parameter(part), device="cpu")))
        compat.initialise(model, module)
    vars(model)[_NEW_WEIGHTS] = names
    warnings.warn(
        f"the checkpoint lacks {', '.join(names)} of {type(model).__name__}, so that starts out random; "
        "train the model before you use it",
        stacklevel=2,
    )


def new_weights(model: PreTrainedModel) -> list[str]:
    return vars(model).get(_NEW_WEIGHTS, [])


def _read(place: str | os.PathLike[str], access: Access, trust_remote_code: bool) -> PreTrainedConfig:
    try:
        return AutoConfig.from_pretrained(place, trust_remote_code=trust_remote_code, **access.options)
    except Exception as error:  # transformers meets a bad file with any kind of exception
        cause = str(error).strip().partition("\n")[0]
        raise ArgumentError(
            f"transformers cannot read the config {place} ({cause}); "
            "name a config.json, its folder or a model id"
        ) from error
