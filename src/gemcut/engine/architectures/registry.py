"""The table of architectures that the engine runs. `gemcut list models` prints it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from gemcut.engine.network import Network

Reader = Callable[..., Network]  # takes a transformers model
# A shared expert counts as an MLP, and "recurrent" means the projections of Mamba-2 or Gated DeltaNet.
LayerKind = Literal["attention", "recurrent", "mlp", "experts"]

DENSE: tuple[LayerKind, ...] = ("attention", "mlp")


@dataclass(frozen=True)
class Family:
    name: str  # as people know it
    model_types: tuple[str, ...]  # of its text model, in transformers
    read: Reader
    packed: tuple[LayerKind, ...]  # the layers that quantising packs
    caveat: str | None  # a variant of it that the engine does not run


ARCHITECTURES: dict[str, Family] = {}  # by `model_type`


def architecture(
    *model_types: str, family: str, packed: tuple[LayerKind, ...] = DENSE, caveat: str | None = None
) -> Callable[[Reader], Reader]:
    """Registers a reader. Stack it to give one reader several families."""

    def register(read: Reader) -> Reader:
        entry = Family(family, model_types, read, packed, caveat)
        ARCHITECTURES.update(dict.fromkeys(model_types, entry))
        return read

    return register


def text_model(model: Any) -> Any:
    """The embedding, blocks and last norm. A multimodal model keeps them beside its towers."""
    return getattr(model.model, "language_model", model.model)
