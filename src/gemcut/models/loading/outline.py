"""The model that `load` would give, on the meta device. Only its configs are read, so `explain` is quick."""

import copy
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import chain

import torch
from torch import nn
from transformers import GenerationMixin, PreTrainedModel

from gemcut import quantizers
from gemcut.backend.torch.experts import Experts
from gemcut.backend.torch.linear import Linear
from gemcut.backend.torch.ops.experts.stacking import Unstackable, check_alike
from gemcut.checkpoints import Checkpoint
from gemcut.checkpoints.forecast import Forecast, forecast
from gemcut.errors import CheckpointError
from gemcut.formats.base import FLOATS
from gemcut.formats.tiles import STRIP, Packed, ceil_div
from gemcut.models.experts import PackedExperts, PlainStack, SeparateExperts
from gemcut.models.generation.switch import set_fast_generate
from gemcut.models.loading.architecture import Architecture
from gemcut.models.loading.dtypes import parse_dtype, stored_dtype
from gemcut.models.loading.naming import as_stored
from gemcut.models.progress import track
from gemcut.models.quantizing.policies import DECLARATIONS, assign, with_declarations
from gemcut.models.quantizing.request import Request
from gemcut.models.quantizing.selection import is_linear, matrix_of, record, replaceable, stored_plain
from gemcut.models.quantizing.swap import Recipe, expert_names
from gemcut.routing.policy import Policy
from gemcut.routing.rules import check_activations

Plan = Callable[[str], Forecast | Recipe | None]  # how the layer of this name is packed, if it is
_NUMBERED_EXPERT = re.compile(r"experts\W*\d")


def outline(
    source: str | os.PathLike[str],
    format: str | None = None,
    *,
    dtype: str | None = None,
    group_size: int | None = None,
    symmetric: bool | None = None,
    head: bool | str = False,
    skip: Iterable[str] = (),
    activations: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> PreTrainedModel:
    """The arguments are those of `load`."""
    request = Request.make(format, group_size, symmetric, head, skip)
    checkpoint = Checkpoint.open(source, revision)
    policy = with_declarations(Policy.make(activations=activations), checkpoint.source.find(DECLARATIONS))
    architecture, reader = Architecture(checkpoint, trust_remote_code), checkpoint.reader
    model = architecture.outline(own_dtype := parse_dtype(dtype) or _dtype(architecture))

    selection = request.select(model)
    chosen = list(replaceable(model) if reader else selection.packed)
    stored = _stored_names(model, chosen) if reader else {}
    scale_dtype = architecture.config.dtype if architecture.config.dtype in FLOATS else own_dtype

    def plan(name: str) -> Forecast | Recipe | None:
        if not reader:
            return selection.recipes.get(name, request.recipe and request.recipe.for_experts())
        return forecast(reader, (stored.get(name, name), name), scale_dtype)

    # A block's experts are alike, unless the config names some by number.
    are_alike = not (reader and _NUMBERED_EXPERT.search(repr(reader.settings.values)))
    names = expert_names(model)
    for name in track(chosen, "Outlining"):
        if is_linear(model.get_submodule(name)):
            _pack(model, name, plan)
        else:
            _pack_experts(model, name, plan, names, are_alike)
    found = {module.format for module in model.modules() if isinstance(module, Linear | Experts)}
    check_activations(policy, found)
    if reader:
        request = request.given_stored(found, checkpoint.source.name)
        for name, recipe in request.select(model).recipes.items():  # at most the head
            _pack(model, name, {name: recipe}.get)
    record(model, selection.left if request.format else stored_plain(model, reader is not None))
    assign(model, policy, selection.dense)
    if isinstance(model, GenerationMixin):
        set_fast_generate(model)
    return model


def _dtype(architecture: Architecture) -> torch.dtype:
    checkpoint = architecture.checkpoint
    if architecture.config.dtype in FLOATS:
        return architecture.config.dtype
    if checkpoint.source.repository is None:
        with suppress(CheckpointError):
            return stored_dtype(architecture, checkpoint.contents())
    # transformers began to record the type when it became possible to save anything but float32.
    return torch.float16 if checkpoint.reader else torch.float32


def _stored_names(model: PreTrainedModel, names: list[str]) -> dict[str, str]:
    try:
        return as_stored(model, {}, [name for name in names if is_linear(model.get_submodule(name))])[1]
    except CheckpointError:
        return {}


def _pack(model: nn.Module, name: str, plan: Plan) -> None:
    if how := plan(name):
        layer = model.get_submodule(name)
        weight = matrix_of(layer)
        blank = _blank(how, *weight.shape, weight.dtype)
        # Each layer's buffers are counted, so they are tensors of its own, but over the same memory.
        packed = copy.deepcopy(blank, {id(buffer): buffer.detach() for buffer in blank.buffers()})
        packed.name, packed.bias = name, layer._parameters.get("bias")
        model.set_submodule(name, packed)


def _pack_experts(model: nn.Module, name: str, plan: Plan, names: tuple[str, ...], are_alike: bool) -> None:
    plain = PlainStack(stack := model.get_submodule(name))
    names, matrices = plain.own_names(names), plain.matrices()
    paths = [[f"{name}.{expert}.{part}" for part in names] for expert in range(len(matrices[0]))]
    kinds = {tuple(map(plan, expert)) for expert in (paths[:1] if are_alike else paths)}
    if not any(map(any, kinds)):
        return

    def pack() -> list[Packed]:
        if not all(map(all, kinds)):
            raise Unstackable("some are plain")
        experts = [
            [
                _blank(how, *matrix.shape[1:], matrix.dtype).packed
                for how, matrix in zip(kind, matrices, strict=True)
            ]
            for kind in kinds
        ]
        check_alike(experts)
        return [
            one.map(lambda buffer: buffer.new_empty(len(paths) * len(buffer), buffer.shape[1]))
            for one in experts[0]
        ]

    try:
        model.set_submodule(name, PackedExperts.replacing(stack, pack, names, name))
    except Unstackable:
        model.set_submodule(name, SeparateExperts(stack, names).eval())
        for path in chain.from_iterable(paths):
            _pack(model, path, plan)


@cache
def _blank(how: Forecast | Recipe, n: int, k: int, dtype: torch.dtype) -> Linear:
    """A packed layer on the meta device. One strip of rows is really packed, to learn the buffers' shapes."""
    if isinstance(how, Recipe):
        sample = quantizers.quantize(
            torch.ones(STRIP, k, dtype=dtype), how.format, how.group_size, how.symmetric
        )
    else:
        sample = how.sample(n, k)
    layer = Linear(sample, dtype=dtype).eval()
    packed = layer.packed
    by_strip: dict = {
        name: tensor.new_empty(ceil_div(n, STRIP), tensor.shape[1], device="meta")
        for name, tensor in packed.tensors().items()
        if tensor.dim() == 2
    }
    layer.out_features = n
    layer.set_packed(replace(packed, layout=replace(packed.layout, n=n), **by_strip))
    return layer
