"""A model's own sampling settings, as the engine's options."""

from typing import Any

from gemcut.engine.options import Options
from gemcut.errors import ArgumentError, CheckpointError

_WHEN_SAMPLING = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
NO_TOP_K = -1  # how vLLM and other servers spell it; transformers and the engine use 0


def sampling_defaults(model: Any) -> dict[str, Any]:
    """Reads them from its generation config. They hold a temperature only if that config has `do_sample`."""
    config = model.generation_config
    names = {"repetition_penalty": 1.0} | (_WHEN_SAMPLING if config.do_sample else {})
    defaults = {
        name: neutral if getattr(config, name) is None else getattr(config, name)
        for name, neutral in names.items()
    }
    if defaults.get("top_k") == NO_TOP_K:
        defaults["top_k"] = 0
    try:  # now, or a server would start and then blame every request
        Options.checked(defaults, vocabulary=1)
    except ArgumentError as error:
        raise CheckpointError(f"in the model's generation_config.json, {error}; correct it") from None
    return defaults
