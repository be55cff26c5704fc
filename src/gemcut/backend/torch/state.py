"""A weight in a `state_dict`: its plain fields, under the names that docs/reference/saved-files.md lists."""

from collections.abc import Mapping
from dataclasses import fields

import torch
from torch import Tensor

from gemcut.errors import ArgumentError
from gemcut.formats import FORMATS, QuantizedWeight
from gemcut.formats.fp8 import E4M3

VERSION = 1
_AS_BYTES = "_e4m3"


def to_state(weight: QuantizedWeight) -> dict[str, Tensor]:
    """`weight_format` is the version, the format, then the format's integer fields in order."""
    values = vars(weight)
    numbers = [VERSION, weight.state_id, *(v for v in values.values() if isinstance(v, int))]
    tensors = {f"weight_{name}": value for name, value in values.items() if isinstance(value, Tensor)}
    return tensors | {"weight_format": torch.tensor(numbers, device=weight.codes.device)}


def for_pickle(weight: QuantizedWeight) -> dict[str, Tensor]:
    """torch.load restores a float8 tensor, but pickle.loads does not, so those go as bytes."""
    return dict(
        (key + _AS_BYTES, value.view(torch.uint8)) if value.dtype == E4M3 else (key, value)
        for key, value in to_state(weight).items()
    )


def from_pickle(state: Mapping[str, Tensor]) -> QuantizedWeight:
    viewed = {key.removesuffix(_AS_BYTES): state[key].view(E4M3) for key in state if key.endswith(_AS_BYTES)}
    return from_state({**state, **viewed})


def from_state(state: Mapping[str, Tensor]) -> QuantizedWeight:
    """The inverse of `to_state`. A missing tensor raises a `KeyError` with its name."""
    header = state["weight_format"].flatten().tolist()
    kinds = [kind for kind in FORMATS.values() if header[:2] == [VERSION, kind.state_id]]
    if not kinds:
        raise ArgumentError(f"weight_format {header} is not one that this gemcut reads; upgrade gemcut")
    kind, numbers = kinds[0], header[2:]
    values: dict = {}
    for field in fields(kind):  # type: ignore[arg-type]
        key = f"weight_{field.name}"
        if field.type in (int, bool):
            if not numbers:
                raise ArgumentError(f"weight_format {header} is too short; save the state_dict again")
            values[field.name] = field.type(numbers.pop(0))
        else:
            values[field.name] = state.get(key) if field.default is None else state[key]
    return kind(**values)
