"""`gemcut.load`: a checkpoint becomes an ordinary transformers model with packed layers."""

import os
from collections import Counter
from collections.abc import Iterable

import torch
from transformers import GenerationMixin, PreTrainedModel

from gemcut.checkpoints import Checkpoint, Stored, StoredTensor, StoredWeight
from gemcut.errors import ArgumentError
from gemcut.formats.base import FLOATS
from gemcut.models.architecture import Architecture
from gemcut.models.decoding.switch import set_fast_generate
from gemcut.models.explain import require_fast
from gemcut.models.fill import Filler
from gemcut.models.layers import Reason, record, survey, warn
from gemcut.models.plan import make_plan
from gemcut.models.routes import DECLARATIONS, assign, with_declarations
from gemcut.models.swap import Recipe, settle
from gemcut.routing.levers import GemmDispatch
from gemcut.routing.policy import Policy


def load(
    source: str | os.PathLike[str],
    format: str | None = None,
    *,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | str | None = None,
    group_size: int | None = None,
    symmetric: bool | None = None,
    head: bool = False,
    skip: Iterable[str] | str = (),
    expand: bool = False,
    strict: bool = False,
    dispatch: GemmDispatch | None = None,
    impl: str = "auto",
    fast_generate: bool = True,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> PreTrainedModel:
    """Loads a quantised checkpoint as it is stored, or quantises a plain one layer by layer.

    Args:
        source: A folder, or the id of a model on Hugging Face.
        format: "int4", "fp8" or "nvfp4", to quantise a plain checkpoint; "dense" only routes it.
        device: By default the GPU if there is one, and else the CPU.
        dtype: Of activations and of the weights that stay plain. By default the checkpoint's.
        group_size: Inputs that share a scale, or -1 for a whole row.
        symmetric: By default int4 has zero points, which keep more accuracy.
        head: Quantise the output head too.
        skip: Layers to leave plain, such as "down_proj" or "layers.0". `*` matches anything.
        expand: Allow a stored weight that cannot stay packed to be rounded to `dtype`.
        strict: Raise `SlowPathError` if a layer would be slow, expanded or left plain unasked.
        dispatch: The levers that choose kernels. By default the `GEMCUT_*` variables, read now.
        impl: "c" raises where no compiled kernel can run, and "eager" uses none.
        fast_generate: Let `generate` decode through a static cache and CUDA graphs where it can.
        revision: A branch, tag or commit on Hugging Face.
        trust_remote_code: Run the Python code that comes with the checkpoint.
    """
    device, dtype = choose_device(device), parse_dtype(dtype)
    customised = group_size is not None or symmetric is not None or head or bool(skip)
    if format is None and customised:
        raise ArgumentError("group_size, symmetric, head and skip say how to quantise; give a `format` too")
    recipe = None if format is None else Recipe.make(format, group_size, symmetric)

    policy = Policy.make(dispatch, impl, strict)

    checkpoint = Checkpoint.open(source, revision)
    policy = with_declarations(policy, checkpoint.source.find(DECLARATIONS))
    architecture = Architecture(checkpoint, trust_remote_code)
    contents = checkpoint.contents()
    stored_formats = sorted({item.format for item in contents.values() if isinstance(item, StoredWeight)})
    if format and stored_formats:
        if customised or stored_formats != [format]:
            raise ArgumentError(
                f"{checkpoint.source.name} is already quantised ({', '.join(stored_formats)}), and a second "
                "time would lose more accuracy; leave out the format and its options, or use the original"
            )
        format = recipe = None
    dtype = dtype or _stored_dtype(architecture, contents)

    # The first plan proves that the sizes in the config are those of the files, before they are trusted.
    make_plan(architecture.outline(dtype), checkpoint, contents)
    model = architecture.without_weights(dtype)
    plan = make_plan(model, checkpoint, contents)

    reasons = survey(model, head or (format is not None and recipe is None), skip)
    chosen = {name for name, reason in reasons.items() if reason is None and recipe}
    filler = Filler(model, device, recipe, chosen, may_round=expand)
    filler.run(plan)

    if format:
        left = {name: reason for name, reason in reasons.items() if reason}
    else:
        left = dict.fromkeys(survey(model, True, ()), _stored_plain(bool(stored_formats))) | filler.expanded
    record(model, left)
    assign(model, policy, reasons.keys() - left.keys())
    settle(model)
    model._gemcut_source = checkpoint.source  # where `save` finds the tokenizer
    if strict or impl == "c":
        require_fast(model, strict)
    if recipe or stored_formats:
        warn(left)
    if fast_generate and isinstance(model, GenerationMixin):
        set_fast_generate(model)
    return model


def _stored_plain(among_quantized: bool) -> Reason:
    if among_quantized:
        return Reason("the checkpoint stores it unquantised")
    return Reason("the checkpoint is not quantised, and no `format` was given", expected=False)


def choose_device(device: torch.device | str | int | None) -> torch.device:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError):
        chosen = None
    if chosen is None or chosen.type not in ("cpu", "cuda"):
        raise ArgumentError(f'the device must be "cpu", "cuda" or "cuda:N", not {device!r:.80}')
    if chosen.type == "cpu":
        return torch.device("cpu")
    if (chosen.index or 0) >= torch.cuda.device_count():
        raise ArgumentError(
            f'there is no device {chosen}: torch sees {torch.cuda.device_count()} CUDA GPUs; use "cpu", '
            "or check the driver and that torch is a CUDA build"
        )
    return torch.device("cuda", torch.cuda.current_device() if chosen.index is None else chosen.index)


def parse_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    if dtype is None or dtype == "auto":
        return None
    for known in FLOATS:
        if dtype in (known, str(known).removeprefix("torch.")):
            return known
    raise ArgumentError(f"the dtype must be bfloat16, float16 or float32, not {dtype!r:.80}")


def _stored_dtype(architecture: Architecture, contents: dict[str, Stored]) -> torch.dtype:
    """The config's dtype, or else the one that most plain tensors have."""
    if architecture.config.dtype in FLOATS:
        return architecture.config.dtype
    found = Counter(item.dtype for item in contents.values() if isinstance(item, StoredTensor))
    return max(reversed(FLOATS), key=lambda dtype: found[dtype])
