"""What the caller wants in place of the checkpoint's own config and model class."""

import copy
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel

from gemcut.checkpoints.source import Access
from gemcut.errors import ArgumentError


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
        """A copy without quantisation settings: those of the checkpoint's files always count."""
        if self.config is None:
            return None
        config = copy.deepcopy(self.config)
        for part in (config, getattr(config, "text_config", None)):
            for key in ("quantization_config", "compression_config"):
                getattr(part, "__dict__", {}).pop(key, None)
        config.name_or_path = source_name
        return config


AS_STORED = Wanted()


def _read(place: str | os.PathLike[str], access: Access, trust_remote_code: bool) -> PreTrainedConfig:
    try:
        return AutoConfig.from_pretrained(place, trust_remote_code=trust_remote_code, **access.options)
    except Exception as error:  # transformers meets a bad file with any kind of exception
        cause = str(error).strip().partition("\n")[0]
        raise ArgumentError(
            f"transformers cannot read the config {place} ({cause}); "
            "name a config.json, its folder or a model id"
        ) from error
