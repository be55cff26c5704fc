"""Each architecture's reader, by transformers' `model_type`."""

from collections.abc import Callable

from gemcut.engine.network import Network

Reader = Callable[..., Network]  # takes a transformers model

READERS: dict[str, Reader] = {}


def architecture(*model_types: str) -> Callable[[Reader], Reader]:
    def register(reader: Reader) -> Reader:
        READERS.update(dict.fromkeys(model_types, reader))
        return reader

    return register
