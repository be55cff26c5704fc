"""The architectures that the engine runs. Each is a short forward over shared parts."""

from typing import Any

from gemcut.engine.architectures import (  # noqa: F401 (importing one registers it)
    deepseek_v3,
    gemma3,
    gemma4,
    glm4_moe,
    gpt_oss,
    granite,
    granitemoe,
    llama,
    llama4,
    ministral3,
    mixtral,
    nemotron_h,
    olmo,
    phi3,
    qwen3_5,
    qwen_moe,
)
from gemcut.engine.architectures.registry import ARCHITECTURES, Family
from gemcut.engine.network import Network
from gemcut.engine.parts import Unsupported

__all__ = ["families", "read"]


def families() -> list[Family]:
    """Every registered family once, in alphabetical order."""
    return sorted(set(ARCHITECTURES.values()), key=lambda entry: entry.name.lower())


def read(model: Any) -> Network:
    """The candidate for a transformers model: that of its `model_type`, or Llama's for an unknown one.

    Names only say where to look. Whether the model computes the same is for a probe to find out.
    """
    model_type = model.config.get_text_config(decoder=True).model_type
    try:
        return ARCHITECTURES.get(model_type, ARCHITECTURES["llama"]).read(model)
    except (AttributeError, KeyError) as error:
        raise Unsupported(f"it is not built like an architecture that the engine has ({error})") from None
