"""The safetensors files of a checkpoint. Opening reads only their headers."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PureWindowsPath
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from gemcut.checkpoints.settings import read_json
from gemcut.checkpoints.source import Source
from gemcut.errors import CheckpointError

_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}
MAX_NAME_LENGTH = 1024
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")


@dataclass(frozen=True, eq=False)
class StoredTensor:
    name: str
    file: Path
    shape: tuple[int, ...]
    dtype: torch.dtype
    handle: Any = field(repr=False)

    def read(
        self,
        device: torch.device | str = "cpu",
        dtype: torch.dtype | None = None,
        *,
        part: tuple[slice, ...] = (),
    ) -> Tensor:
        """The file is mapped, so only `part` is read. It is copied, so the model outlives the file."""
        values = self.mapped()[part]
        return values.to(device, dtype or self.dtype, copy=True, memory_format=torch.contiguous_format)

    def mapped(self) -> Tensor:
        tensor: Tensor = self.handle.get_tensor(self.name)
        return tensor

    def note(self) -> str | None:
        """What the file's metadata says under this tensor's name."""
        note: str | None = (self.handle.metadata() or {}).get(self.name)
        return note

    def view(self, change: Callable[[Tensor], Tensor]) -> "StoredTensor":
        """A slice or a transpose of this tensor, as if that were what the file holds."""
        shape = tuple(change(torch.empty(self.shape, device="meta")).shape)
        return self.derived(shape, lambda: change(self.mapped()))

    def derived(self, shape: tuple[int, ...], make: Callable[[], Tensor]) -> "StoredTensor":
        return replace(self, shape=shape, handle=_Derived(make))


@dataclass(frozen=True)
class _Derived:
    """Stands in for an open safetensors file."""

    make: Callable[[], Tensor]

    def get_tensor(self, name: str) -> Tensor:
        return self.make()

    def metadata(self) -> None:
        return None


@dataclass(frozen=True, eq=False)
class Unreadable:
    """A tensor or a layer that gemcut cannot read. That is an error only if the model needs it."""

    name: str
    file: Path
    problem: str
    shape: tuple[int, ...] = ()


Tensors = dict[str, StoredTensor | Unreadable]
Choose = Callable[[Collection[str]], set[str]]  # some of the given names of tensors


def open_shards(source: Source, files: Sequence[str], optional: Choose) -> Tensors:
    """The tensors of the first of `files` that exists, each a weights file or an index.

    A shard may be absent if all its tensors are optional.
    """
    for name in filter(stays_inside, files):
        if file := source.find(name):
            return _open_index(source, file, optional) if name.endswith(".json") else _open_file(file)
    if source.offline:
        raise source.not_cached("weights")
    if any(map(source.has, _PICKLES)):
        raise CheckpointError(
            f"{source.name} holds its weights as a pickle, which can run code, so gemcut does not open it; "
            "if you trust it, load it with transformers and `save_pretrained` it as safetensors"
        )
    raise CheckpointError(
        f"{source.name} has no model.safetensors and no model.safetensors.index.json; "
        "fetch the weights, or convert them to safetensors if they are in another file format"
    )


def _open_index(source: Source, index: Path, optional: Choose) -> Tensors:
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not places or not all(isinstance(p, str) for p in places.values()):
        raise CheckpointError(f"{index} has no weight_map of tensors to file names; fetch it again")
    names = sorted(set(places.values()))
    if outside := [name for name in names if not stays_inside(name)]:
        raise CheckpointError(f"{index} points outside its folder, to {outside[0]!r}; do not use this copy")

    tensors: Tensors = {}
    spare = optional(places)
    needed = {key: name for key, name in places.items() if key not in spare}
    for name in names:
        if (file := source.find(name)) is None:
            if name not in needed.values():
                continue
            if source.offline:
                raise source.not_cached(name)
            raise CheckpointError(f"{index} lists the shard {name}, which is missing; fetch it again")
        for key, tensor in _open_file(file).items():
            if key in tensors:
                raise CheckpointError(
                    f"{key} is in both {tensors[key].file} and {file}; fetch the checkpoint again"
                )
            tensors[key] = tensor
    for key, name in needed.items():
        if key not in tensors:
            raise CheckpointError(f"{index} places {key} in {name}, which lacks it; fetch both again")
    return tensors


def _open_file(file: Path) -> Tensors:
    try:
        handle = safe_open(file, "pt")
    except SafetensorError as error:
        with file.open("rb") as stream:
            if stream.read(23) == b"version https://git-lfs":
                raise CheckpointError(f"{file} is a Git LFS pointer; run `git lfs pull`") from error
        raise CheckpointError(f"{file} is truncated or damaged ({error}); fetch it again") from error
    except OSError as error:
        raise CheckpointError(f"cannot read {file} ({error}); check its permissions") from error

    tensors: Tensors = {}
    for name in handle.keys():  # noqa: SIM118 (not a dict)
        if len(name) > MAX_NAME_LENGTH:
            raise CheckpointError(
                f"{file} has a tensor named {name:.80}..., which is too long; fetch it again"
            )
        header = handle.get_slice(name)
        if header.get_dtype() not in _DTYPES:
            problem = f"{file}: {name} has the type {header.get_dtype()}, which gemcut does not support"
            tensors[name] = Unreadable(name, file, f"{problem}; use another checkpoint of this model")
            continue
        tensors[name] = StoredTensor(
            name, file, tuple(header.get_shape()), _DTYPES[header.get_dtype()], handle
        )
    return tensors


def stays_inside(name: str) -> bool:
    """Judged by the name, since every file in the hub's cache is a link to a place outside its folder."""
    path = PureWindowsPath(name)  # which knows both kinds of slash, and drives
    return not path.anchor and ".." not in path.parts and name.isprintable()
