"""`gemcut.load`: a checkpoint becomes an ordinary transformers model with packed layers."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel

from gemcut.checkpoints import Checkpoint, Stored, StoredWeight
from gemcut.checkpoints.source import CONFIG, Access
from gemcut.errors import ArgumentError
from gemcut.models import slow_paths
from gemcut.models.calibration.calibrate import Job
from gemcut.models.calibration.settings import checked
from gemcut.models.experts import warn_of_separate
from gemcut.models.explaining.explain import require_fast
from gemcut.models.generation.switch import set_fast_generate
from gemcut.models.loading.adapters import attach_adapter, fetch_adapter
from gemcut.models.loading.architecture import Architecture
from gemcut.models.loading.dtypes import parse_dtype, stored_dtype
from gemcut.models.loading.fill import Filler
from gemcut.models.loading.plan import Step, make_plan
from gemcut.models.loading.random_weights import PrivateRandomState, RandomFiller
from gemcut.models.loading.wanted import Wanted, start_new_weights
from gemcut.models.parallel import ranks
from gemcut.models.parallel.placement import (
    Budgets,
    DeviceLike,
    DeviceMap,
    Placement,
    choose_device,
    parse_device_map,
    share_out,
)
from gemcut.models.parallel.sharding import Sharding
from gemcut.models.quantizing.overrides import share_attributes
from gemcut.models.quantizing.policies import DECLARATIONS, assign, with_declarations
from gemcut.models.quantizing.request import Request
from gemcut.models.quantizing.selection import record, stored_plain, warn
from gemcut.models.quantizing.swap import Recipe, settle
from gemcut.models.recovery import freeing_on_failure
from gemcut.models.saving.card import note_calibration
from gemcut.routing.levers import GemmDispatch
from gemcut.routing.policy import Policy
from gemcut.routing.rules import check_activations


@freeing_on_failure(
    "Choose a smaller format, or spread the model with device_map or tp_plan.", KeyboardInterrupt
)
def load(
    source: str | os.PathLike[str],
    format: str | None = None,
    *,
    weights: str = "stored",
    device: DeviceLike | None = None,
    dtype: torch.dtype | str | None = None,
    group_size: int | None = None,
    symmetric: bool | None = None,
    head: bool | str = False,
    skip: Iterable[str] | str = (),
    calibration: Any = None,
    activations: str | None = None,
    expand: bool = False,
    strict: bool = False,
    dispatch: GemmDispatch | None = None,
    impl: str = "auto",
    fast_generate: bool = True,
    revision: str | None = None,
    trust_remote_code: bool = False,
    device_map: DeviceMap | None = None,
    max_memory: Budgets | None = None,
    tp_plan: str | None = None,
    config: PreTrainedConfig | str | os.PathLike[str] | None = None,
    attn_implementation: str | dict[str, str] | None = None,
    subfolder: str = "",
    cache_dir: str | os.PathLike[str] | None = None,
    token: str | bool | None = None,
    local_files_only: bool = False,
) -> PreTrainedModel:
    """Loads a quantised checkpoint as it is stored, or quantises a plain one layer by layer.

    Args:
        source: A folder, or the id of a model on Hugging Face. An adapter's brings its base model.
        format: Such as "int4" or "fp8", to quantise a plain checkpoint; "dense" only routes it.
        weights: "random" reads only the config, and makes seeded weights of the real shapes, for timing.
            `source` may then be a config.json.
        device: By default the GPU if there is one, and else the CPU.
        dtype: Of activations and of the weights that stay plain. By default the checkpoint's.
        group_size: Inputs that share a scale, or -1 for a whole row.
        symmetric: By default int4 has zero points, which keep more accuracy, except in experts.
        head: True quantises the output head too, and a format's name gives it that format, even in a
            checkpoint whose other layers are quantised already.
        skip: Layers to leave plain, such as "down_proj" or "layers.0". `*` matches anything.
        calibration: Quantise to int4, NVFP4 or MXFP4 more accurately, by running the model on some text:
            "self" for text that it writes, a file, texts, chats, token ids, or a `gemcut.Calibration`.
        activations: "fp8" lets 4-bit weights meet FP8 activations from 128 rows up, on Hopper (W4A8).
        expand: Allow a stored weight that cannot stay packed to be rounded to `dtype`.
        strict: Raise `SlowPathError` if a layer would be slow, expanded or left plain unasked.
        dispatch: The levers that choose kernels. By default the `GEMCUT_*` variables, read now.
        impl: "c" raises where no compiled kernel can run, and "eager" uses none.
        fast_generate: Let `generate` run on gemcut's engine, or through CUDA graphs, where it can.
        revision: A branch, tag or commit on Hugging Face.
        trust_remote_code: Run the Python code that comes with the checkpoint.
        device_map: "auto", or devices by module name, to place the layers across devices.
        max_memory: The most that an automatic `device_map` may put on each, such as `{0: "20GiB"}`.
        tp_plan: "auto", under torchrun, to give each process a part of every layer.
        config, attn_implementation, subfolder, cache_dir, token, local_files_only: As for `from_pretrained`.
    """
    devices, dtype = _devices(device, device_map, max_memory, tp_plan), parse_dtype(dtype)
    request = Request.make(format, group_size, symmetric, head, skip)
    policy, settings = Policy.make(dispatch, impl, strict, activations), checked(calibration, format)

    if weights not in ("stored", "random"):
        raise ArgumentError(f'`weights` must be "stored" or "random", not {weights!r:.80}')
    is_random = weights == "random"
    if is_random and expand:
        raise ArgumentError('`expand` is for stored weights, and weights="random" reads none; leave it out')
    if settings and is_random:
        raise ArgumentError('weights="random" has nothing to calibrate; leave one of the two out')
    if settings and tp_plan:
        raise ArgumentError("with tp_plan every process would calibrate; quantise and save the model first")

    access = Access(cache_dir, token, local_files_only)
    wanted = Wanted.make(config, attn_implementation, access, trust_remote_code)
    source = folder_of_config(source) or source if is_random else source
    checkpoint = Checkpoint.open(source, revision, subfolder, access)
    if is_random and checkpoint.reader and not format:
        raise ArgumentError(
            f'{checkpoint.source.name} is quantised, but weights="random" takes only the shapes from its '
            "config; give the `format` to time"
        )
    policy = with_declarations(policy, checkpoint.source.find(DECLARATIONS))
    architecture = Architecture(checkpoint, trust_remote_code, wanted)
    adapter = None if is_random else fetch_adapter(checkpoint)
    contents: dict[str, Stored] = {} if is_random else checkpoint.contents()
    stored_formats = {item.format for item in contents.values() if isinstance(item, StoredWeight)}
    request = request.given_stored(stored_formats, checkpoint.source.name)
    if settings and stored_formats:
        raise ArgumentError(f"{checkpoint.source.name} is already quantised; calibrate the original")
    dtype = dtype or stored_dtype(architecture, contents)

    if is_random:
        plan: list[Step] = []
        with PrivateRandomState():
            outline, model = architecture.outline(dtype), architecture.without_weights(dtype)
    else:
        # The first plan proves that the sizes in the config are those of the files, before they are trusted.
        outline = architecture.outline(dtype, len(contents))
        optional = wanted.may_lack(outline, checkpoint.config.get("architectures") or ())
        make_plan(outline, checkpoint, contents, quiet=True, optional=optional)
        model = architecture.without_weights(dtype)
        plan = make_plan(model, checkpoint, contents, optional=optional)
        given = (name for step in plan for names in step.targets.values() for name in names)
        start_new_weights(model, sorted(optional.difference(given)))

    selection = request.select(model)
    recipes, stored = selection.recipes, _stored_formats(plan)
    if twice := next((name for name in recipes if f"{name}.weight" in stored), None):
        raise ArgumentError(f"{checkpoint.source.name} stores {twice} quantised already; leave out `head`")
    check_activations(policy, stored_formats | {recipe.format for recipe in recipes.values()})
    automatic = isinstance(devices, str)
    if isinstance(devices, str):
        devices = share_out(outline, stored | _chosen_formats(model, recipes), devices, max_memory)
    placement = Placement.checked(model, devices)
    sharding = Sharding(model, recipes) if tp_plan and ranks.count() > 1 else None
    slow_paths.report(placement.spill() if automatic else None, strict, stacklevel=3)
    slow_paths.report(sharding.slowness() if sharding else None, strict, stacklevel=3)
    if settings and recipes:
        job = Job.make(
            settings, model, placement.of(next(iter(recipes))), checkpoint.source, trust_remote_code
        )
        plain = _plain_model(architecture, checkpoint, contents, dtype, optional)
        recipes, note = job.run(plain, recipes, policy)
        del plain
        note_calibration(model, note)
    if is_random:
        RandomFiller(model, placement, sharding, recipes).run()
        expanded = {}
    else:
        filler = Filler(model, placement, sharding, recipes, may_round=expand)
        filler.run(plan)
        expanded = filler.expanded

    left = selection.left if request.format else stored_plain(model, bool(stored_formats)) | expanded
    record(model, left)
    assign(model, policy, selection.dense)
    settle(model)
    model._gemcut_source = checkpoint.source  # where `save` finds the tokenizer
    if strict or impl == "c":
        require_fast(model, strict)
    if request.recipe or stored_formats:
        warn(left, stacklevel=4)
    warn_of_separate(model.named_modules(), stacklevel=4)
    placement.connect(model)
    if sharding:
        sharding.connect()
    if adapter:
        attach_adapter(model, adapter)
    share_attributes(model)
    if fast_generate and isinstance(model, GenerationMixin):
        set_fast_generate(model)
    return model


def _plain_model(
    architecture: Architecture,
    checkpoint: Checkpoint,
    contents: dict[str, Stored],
    dtype: torch.dtype,
    optional: set[str],
) -> PreTrainedModel:
    """To calibrate with. It is on the CPU, so that the GPU need only hold a block of it."""
    model = architecture.without_weights(dtype)
    plan = make_plan(model, checkpoint, contents, quiet=True, optional=optional)
    Filler(model, Placement({"": torch.device("cpu")}), None, {}, may_round=False).run(plan)
    return model


def folder_of_config(source: str | os.PathLike[str]) -> str | None:
    """The model's folder, if `source` names its config.json."""
    if not isinstance(source, str | os.PathLike):
        return None
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (pathlib's raises for an unknown user)
    return str(path.parent) if path.name == CONFIG and os.path.isfile(path) else None  # noqa: PTH113


def _devices(
    device: DeviceLike | None, device_map: DeviceMap | None, max_memory: Budgets | None, tp_plan: str | None
) -> dict[str, torch.device] | str:
    if device_map is not None and (device is not None or tp_plan is not None):
        raise ArgumentError("device_map says where every layer goes; leave out `device` and `tp_plan`")
    if tp_plan not in (None, "auto"):
        raise ArgumentError(f'tp_plan must be "auto", which is the architecture\'s own, not {tp_plan!r:.80}')
    if device_map is None:
        device_map = ranks.join(device) if tp_plan else choose_device(device)
    return parse_device_map(device_map, max_memory)


def _chosen_formats(model: PreTrainedModel, recipes: Mapping[str, Recipe]) -> dict[str, str]:
    """The format of each weight that will be quantised."""
    parameters = model.named_parameters(remove_duplicate=False)  # a tied head becomes a second weight
    owners = {name: name.rpartition(".")[0] for name, _ in parameters if not name.endswith("bias")}
    return {name: recipes[owner].format for name, owner in owners.items() if owner in recipes}


def _stored_formats(plan: list[Step]) -> dict[str, str]:
    """The format of each weight that is stored quantised."""
    return {
        name: stored.format
        for step in plan
        for name in step.targets
        if isinstance(stored := step.sources[0][1], StoredWeight)
    }
