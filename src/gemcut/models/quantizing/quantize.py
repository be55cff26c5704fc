"""`gemcut.quantize`: any module, in place."""

import warnings
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, TypeVar

from torch import nn

from gemcut.backend.torch.experts import Experts
from gemcut.backend.torch.linear import Linear
from gemcut.errors import ArgumentError
from gemcut.formats import FORMATS
from gemcut.models.calibration.settings import checked
from gemcut.models.experts import warn_of_separate
from gemcut.models.explaining.explain import require_fast
from gemcut.models.progress import track
from gemcut.models.quantizing.policies import DECLARATIONS, route_packed, route_plain, with_declarations
from gemcut.models.quantizing.request import Request, Selection
from gemcut.models.quantizing.selection import Reason, is_linear, pretrained_models, record, recorded, warn
from gemcut.models.quantizing.siblings import peak_of
from gemcut.models.quantizing.swap import Recipe, settle
from gemcut.models.recovery import freeing_on_failure
from gemcut.models.source import source_of
from gemcut.routing.levers import GemmDispatch
from gemcut.routing.policy import Policy
from gemcut.routing.rules import check_activations

Module = TypeVar("Module", bound=nn.Module)


@freeing_on_failure("gemcut.load quantises layer by layer, and needs less.", KeyboardInterrupt)
def quantize(
    module: Module,
    format: str,
    *,
    group_size: int | None = None,
    symmetric: bool | None = None,
    head: bool | str = False,
    skip: Iterable[str] | str = (),
    calibration: Any = None,
    activations: str | None = None,
    strict: bool = False,
    dispatch: GemmDispatch | None = None,
    impl: str = "auto",
) -> Module:
    """Replaces the linear layers of `module` with quantised ones, on their own devices, and returns it.

    If anything goes wrong, the module is as it was. The options are those of `gemcut.load`.
    """
    if not isinstance(module, nn.Module):
        raise ArgumentError(
            f"quantize takes a torch.nn.Module, not {type(module).__name__}; for a folder or a model id use "
            "gemcut.load, and for a weight gemcut.Linear.from_float"
        )
    if format is None:
        raise ArgumentError(f"quantize needs a format; choose one of {', '.join(FORMATS)}")
    request = Request.make(format, group_size, symmetric, head, skip)
    policy, settings = Policy.make(dispatch, impl, strict, activations), checked(calibration, format)
    if (source := source_of(module)) and (file := source.folder / DECLARATIONS).exists():
        policy = with_declarations(policy, file)  # `load` has fetched it
    selection = request.select(module)
    if not selection.packed and not selection.dense:
        raise ArgumentError(f"there is nothing to quantise: {_why_nothing(module, selection.left)}")
    check_activations(policy, (recipe.format for recipe in selection.recipes.values()))

    body = [name for name, recipe in selection.recipes.items() if recipe is not request.head_recipe]
    if body and (earlier := _earlier_quantisation(module)):
        warnings.warn(
            f"the model is quantised already ({earlier}). Its packed layers stay as they are, and only its "
            f"{len(body)} plain ones, such as {body[0]}, become {format}; to change "
            "the whole model's format, start from the unquantised one",
            stacklevel=3,
        )
    if settings is None:
        install(module, selection, convert(module, selection.recipes), policy)
        return module

    from gemcut.models.calibration.calibrate import Job  # it imports transformers
    from gemcut.models.saving.card import note_calibration

    job = Job.make(settings, module, next(module.parameters()).device, source)
    recipes, note = job.run(module, selection.recipes, policy)
    install(module, selection, convert(module, recipes), policy)
    note_calibration(module, note)
    return module


def install(
    module: nn.Module, selection: Selection, replacements: dict[str, nn.Module], policy: Policy
) -> None:
    """Puts the quantised layers in their places, all or none."""
    reasons, left, strict = selection.reasons, selection.left, policy.strict
    for layer in replacements.values():
        route_packed(layer, policy)
    if not strict:
        warn(left, stacklevel=5)
        warn_of_separate(replacements.items(), stacklevel=5)
    originals: dict[str, nn.Module] = {}
    notes = {name: recorded(module.get_submodule(name)) for name in reasons}
    try:
        record(module, reasons)
        for name, layer in replacements.items():
            originals[name] = _exchange(module, name, layer)
        if strict:
            require_fast(module)
    except BaseException:
        for name, layer in reversed(originals.items()):
            _exchange(module, name, layer)
        record(module, notes)
        raise
    route_plain(module, policy, selection.dense)
    settle(module)
    for model in pretrained_models(module):
        from gemcut.models.generation.switch import drop_stale  # it imports transformers

        drop_stale(model)


def convert(root: nn.Module, recipes: Mapping[str, Recipe]) -> dict[str, nn.Module]:
    """Layers that shared their parameters become one layer."""
    by_parameters: dict[tuple[int, ...], nn.Module] = {}
    replacements, linear = {}, {name for name in recipes if is_linear(root.get_submodule(name))}
    peak = cache(lambda name: peak_of(root.get_submodule(name).get_parameter("weight")))
    for name in track(recipes, "Quantising"):
        plain, recipe = root.get_submodule(name), recipes[name]
        key = tuple(map(id, plain.parameters()))
        if key not in by_parameters:
            by_parameters[key] = (
                recipe.for_layer(name, linear, peak).apply(plain, plain.get_parameter("weight"), name)
                if is_linear(plain)
                else recipe.apply_to_experts(root, name)
            )
        replacements[name] = by_parameters[key]
    return replacements


def _exchange(root: nn.Module, name: str, layer: nn.Module) -> nn.Module:
    """Puts `layer` in the place of that name, and returns what was there."""
    if name:
        before = root.get_submodule(name)
        root.set_submodule(name, layer)
        return before
    # The root has no parent to hold another object, so it becomes the other layer.
    root.__class__, layer.__class__ = type(layer), type(root)
    root.__dict__, layer.__dict__ = vars(layer), vars(root)
    return layer


def _earlier_quantisation(module: nn.Module) -> str:
    """The formats of gemcut's layers, and the methods with which transformers loaded any."""
    found = {layer.format for layer in module.modules() if isinstance(layer, Linear | Experts)}
    for model in pretrained_models(module):
        if settings := getattr(model.config, "quantization_config", None):
            method = dict(settings).get("quant_method", "an unknown method")
            found.add(getattr(method, "value", method))
    return ", ".join(sorted(found))


def _why_nothing(module: nn.Module, left: dict[str, Reason]) -> str:
    if earlier := _earlier_quantisation(module):
        return f"the layers are quantised already ({earlier}); start again from the unquantised model"
    if not left:
        return f"{type(module).__name__} holds no nn.Linear"
    name, reason = next(iter(left.items()))
    return f"every linear layer is left alone, {name or 'this one'} because {reason.text}"
