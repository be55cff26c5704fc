"""The architectures that the engine runs. Each is a short forward over shared parts."""

from typing import Any

from gemcut.engine.architectures import gemma3, glm4_moe, gpt_oss, granitemoe, llama, mixtral, phi3, qwen_moe
from gemcut.engine.architectures.registry import READERS
from gemcut.engine.network import Network
from gemcut.engine.parts import Unsupported

__all__ = ["gemma3", "glm4_moe", "gpt_oss", "granitemoe", "llama", "mixtral", "phi3", "qwen_moe", "read"]


def read(model: Any) -> Network:
    """The candidate for a transformers model: that of its `model_type`, or Llama's for an unknown one.

    Names only say where to look. Whether the model computes the same is for a probe to find out.
    """
    reader = READERS.get(model.config.get_text_config(decoder=True).model_type, llama.read)
    try:
        return reader(model)
    except AttributeError as error:
        raise Unsupported(f"it is not built like an architecture that the engine has ({error})") from None
