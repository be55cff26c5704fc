"""The architectures that the engine runs. Each is a short forward over shared parts."""

from importlib import import_module
from pkgutil import iter_modules
from typing import Any

from gemcut.engine.architectures.registry import ARCHITECTURES, Family
from gemcut.engine.network import Network
from gemcut.engine.parts import Unsupported

__all__ = ["families", "read"]

for _module in iter_modules(__path__):  # importing a file of this folder registers its architectures
    import_module(f"{__name__}.{_module.name}")


def families() -> list[Family]:
    """Every registered family once, in alphabetical order."""
    return sorted(set(ARCHITECTURES.values()), key=lambda entry: entry.name.lower())


def read(model: Any) -> Network:
    """Reads a transformers model as the architecture of its `model_type`, or as Llama if that is unknown.

    The result is only a candidate: models/generation/probe.py checks that it gives the model's own logits.
    """
    model_type = model.config.get_text_config(decoder=True).model_type
    try:
        return ARCHITECTURES.get(model_type, ARCHITECTURES["llama"]).read(model)
    except (AttributeError, KeyError) as error:
        if family := ARCHITECTURES.get(model_type):  # remote code, or a transformers that has renamed a part
            raise Unsupported(f"its modules are not those of {family.name} ({error})") from None
        raise Unsupported(
            f"the engine lacks its architecture, {model_type}, which is not built like Llama"
        ) from None
