"""`gemcut.save`: a model with packed layers becomes a checkpoint, as a rule in compressed-tensors."""

import json
import os
import warnings
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from gemcut.backend.torch.linear import Linear
from gemcut.checkpoints import Checkpoint
from gemcut.checkpoints.source import CONFIG
from gemcut.checkpoints.staging import staged
from gemcut.checkpoints.writer import Writer, is_expert, write_json
from gemcut.errors import ArgumentError, CheckpointError
from gemcut.formats.base import dtype_name
from gemcut.models import compat
from gemcut.models.experts import PackedExperts, packed_layers
from gemcut.models.loading.architecture import Architecture
from gemcut.models.loading.generation_settings import GENERATION_CONFIG
from gemcut.models.loading.naming import as_stored
from gemcut.models.loading.plan import make_plan
from gemcut.models.parallel.sharding import rank_count, refuse_saving
from gemcut.models.progress import track
from gemcut.models.quantizing.selection import is_linear, is_peft
from gemcut.models.recovery import freeing_on_failure
from gemcut.models.saving import gpt_oss, readers
from gemcut.models.saving.card import CARD, write_card
from gemcut.models.saving.companions import copy_companions, is_its_own
from gemcut.models.saving.drafts import add_drafts
from gemcut.models.saving.experts import common_group_size, regrouped, split_llama4_stacks
from gemcut.models.saving.origin import folders_of, origin_of


@freeing_on_failure("Nothing was written; free some memory, or move the model to the CPU, and save again.")
def save(
    model: PreTrainedModel, folder: str | os.PathLike[str], *, tokenizer: Any = None, overwrite: bool = False
) -> None:
    """Writes a folder that `gemcut.load` reads back exactly. It appears whole or not at all.

    Args:
        tokenizer: Replaces that of the model's source, whose other files are copied in any case.
        overwrite: Replace the checkpoint that is there, with everything else in its folder.
    """
    if isinstance(model, nn.Module) and any(map(is_peft, model.modules())):
        raise CheckpointError(
            "the model has adapters, which a checkpoint cannot hold; its save_pretrained writes them alone, "
            "and gemcut.save takes the model without them"
        )
    if not isinstance(model, PreTrainedModel):
        raise ArgumentError(
            f"save takes a transformers model, not {type(model).__name__}; for any other module, "
            "store its state_dict()"
        )
    if tokenizer is not None and (
        isinstance(tokenizer, nn.Module) or not hasattr(tokenizer, "save_pretrained")
    ):
        raise ArgumentError(f"`tokenizer` must be a transformers tokenizer, not {type(tokenizer).__name__}")
    if rank_count(model) > 1:
        refuse_saving()
    modules = dict(model.named_modules(remove_duplicate=False))
    packed = dict(packed_layers(model))
    if not packed:
        raise ArgumentError(
            "the model has no quantised layers; call gemcut.quantize first, or save_pretrained"
        )

    with staged(folder, overwrite, folders_of(model)) as draft:
        tensors, stored_names = as_stored(model, _plain_tensors(model), list(packed))
        source = origin_of(model, tensors)
        copy_companions(source, tokenizer, draft)  # first, since a download may fail
        card = source.find(CARD) if source else None

        writer = (gpt_oss.GptOssWriter if gpt_oss.has_published_layout(model) else Writer)(draft, model.dtype)
        own = {*tensors, *(f"{stored_names[name]}.weight" for name in packed)}
        _write_weights(writer, model, packed, stored_names, split_llama4_stacks(model, tensors))
        if source:
            add_drafts(writer, source, model.config.to_dict(), own)
        plain = [name for name, module in modules.items() if is_linear(module)]
        heads = [name for name, layer in packed.items() if layer is model.get_output_embeddings()]
        quantization = writer.finish([*plain, *(stored_names.get(name, name) for name in plain)], heads)
        _write_configs(model, quantization, draft)

        caveats, more = readers.review(model, _checked_outline(model, draft), writer, packed)
        if more:
            _write_configs(model, quantization | more, draft)
        original = card if source and card and is_its_own(card, source) else None
        method = quantization["quant_method"]
        write_card(draft, source, original, model, method, writer.layers, caveats)
        for reader, reasons in caveats.items():
            if reasons:
                warnings.warn(
                    f"gemcut can load {folder}, but {reader} cannot: {'; '.join(reasons)}", stacklevel=3
                )


def _write_weights(
    writer: Writer,
    model: nn.Module,
    packed: dict[str, Linear],
    stored_names: dict[str, str],
    tensors: dict[str, Tensor],
) -> None:
    if isinstance(writer, gpt_oss.GptOssWriter):
        blocks = [(name, one) for name, one in model.named_modules() if isinstance(one, PackedExperts)]
        for name, experts in track(blocks, "Saving"):
            writer.add_experts(name, experts)
        packed = {}
    group_size = common_group_size(layer for name, layer in packed.items() if is_expert(name))
    for name in track([*packed, *tensors], "Saving"):
        if name not in packed:
            writer.add_plain(name, tensors.pop(name))
            continue
        weight = packed[name].quantized()
        if group_size and is_expert(name):
            weight = regrouped(weight, group_size)
        writer.add_weight(stored_names[name], weight, aliases=[name])


def _plain_tensors(model: PreTrainedModel) -> dict[str, Tensor]:
    """The state dict without the packed weights, which it would unpack all at once, or tied copies."""
    tensors: dict[str, Tensor] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        buffers = {n: b for n, b in module._buffers.items() if n not in module._non_persistent_buffers_set}
        own = (
            module.stored_biases() if isinstance(module, PackedExperts) else {**module._parameters, **buffers}
        )
        tensors.update({f"{prefix}.{n}".lstrip("."): t for n, t in own.items() if t is not None})
    if absent := next((name for name, tensor in tensors.items() if tensor.is_meta), None):
        raise ArgumentError(f"{absent} is on the meta device and has no values; load or gather it first")
    tied = model.all_tied_weights_keys
    return {name: tensor for name, tensor in tensors.items() if tensors.get(tied.get(name)) is not tensor}


def _write_configs(model: PreTrainedModel, quantization: dict[str, Any], folder: Path) -> None:
    compat.save_remote_code(model, folder)
    config = json.loads(model.config.to_json_string())
    config.pop("transformers_weights", None)
    config["architectures"] = [type(model).__name__]
    config["quantization_config"] = quantization
    for part in (config, *(config.get(name) for name in model.config.sub_configs)):
        if part is config or (isinstance(part, dict) and "dtype" in part):
            part["dtype"] = dtype_name(model.dtype)
        if isinstance(part, dict) and isinstance(model.get_output_embeddings(), Linear):
            part["tie_word_embeddings"] = bool(model.all_tied_weights_keys)
    write_json(folder / CONFIG, config)
    if model.can_generate():
        # Not its save_pretrained, which refuses settings that loading accepts.
        generation = model.generation_config.to_json_string(use_diff=True)
        (folder / GENERATION_CONFIG).write_text(generation, encoding="utf-8")


def _checked_outline(model: PreTrainedModel, folder: Path) -> PreTrainedModel | None:
    """Catches a model that no longer matches its config, such as one with layers removed."""
    if not type(model).__module__.startswith("transformers.models."):
        return None
    try:
        checkpoint = Checkpoint.open(folder)
        architecture = Architecture(checkpoint)
        make_plan(architecture.outline(model.dtype), checkpoint, checkpoint.contents(), quiet=True)
    except CheckpointError as error:
        fault = str(error).replace(f"{folder}{os.sep}", "").partition(";")[0]
        raise CheckpointError(
            f"nothing was saved, since it could not be loaded again ({fault}); "
            "make the model and its config agree"
        ) from error
    return architecture.outline(model.dtype)  # a new one, since the plan has unstacked the other's experts
