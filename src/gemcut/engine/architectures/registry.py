"""Each architecture's reader, by the `model_type` of its text model."""

from collections.abc import Callable
from typing import Any

from gemcut.engine.network import Network

Reader = Callable[..., Network]  # takes a transformers model

READERS: dict[str, Reader] = {}


def text_model(model: Any) -> Any:
    """The embedding, blocks and last norm. A multimodal model keeps them beside its towers."""
    return getattr(model.model, "language_model", model.model)


def architecture(*model_types: str) -> Callable[[Reader], Reader]:
    def register(reader: Reader) -> Reader:
        READERS.update(dict.fromkeys(model_types, reader))
        return reader

    return register
