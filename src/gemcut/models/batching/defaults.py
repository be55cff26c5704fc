"""A model's own sampling settings, as the engine's options."""

from typing import Any

_WHEN_SAMPLING = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}


def sampling_defaults(model: Any) -> dict[str, Any]:
    """From its generation_config.json. There is no temperature among them unless it asks for sampling."""
    config = model.generation_config
    names = {"repetition_penalty": 1.0} | (_WHEN_SAMPLING if config.do_sample else {})
    return {
        name: neutral if getattr(config, name) is None else getattr(config, name)
        for name, neutral in names.items()
    }
