"""`gemcut.save`: a model with packed layers becomes a compressed-tensors checkpoint."""

import json
import os
import shutil
import warnings
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from gemcut.backend.torch.linear import Linear
from gemcut.checkpoints import Checkpoint, Source
from gemcut.checkpoints.settings import read_json
from gemcut.checkpoints.staging import staged
from gemcut.checkpoints.writer import Writer, write_json
from gemcut.errors import ArgumentError, CheckpointError, GemcutError
from gemcut.formats.base import dtype_name
from gemcut.models import compat
from gemcut.models.loading.architecture import Architecture
from gemcut.models.loading.naming import as_stored
from gemcut.models.loading.plan import make_plan
from gemcut.models.parallel.sharding import rank_count, refuse_saving
from gemcut.models.progress import track
from gemcut.models.quantizing.selection import is_linear, is_peft
from gemcut.models.recovery import freeing_on_failure
from gemcut.models.saving.stock import why_stock_fails, why_stock_fails_on_mixed_formats

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "spiece.model",
    "sentencepiece.bpe.model",
    "tekken.json",
    "tiktoken.model",
    "chat_template.jinja",
    "chat_template.json",
)
OTHER_FILES = (
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
    "LICENSE",
    "MODEL.toml",
)


@freeing_on_failure("Nothing was written; free some memory, or move the model to the CPU, and save again.")
def save(
    model: PreTrainedModel, folder: str | os.PathLike[str], *, tokenizer: Any = None, overwrite: bool = False
) -> None:
    """Writes a folder that `gemcut.load` reads back exactly. It appears whole or not at all.

    Args:
        tokenizer: By default, the tokenizer files of the checkpoint that the model came from are copied.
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
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise ArgumentError(f"`tokenizer` must be a transformers tokenizer, not {type(tokenizer).__name__}")
    if rank_count(model) > 1:
        refuse_saving()
    modules = dict(model.named_modules(remove_duplicate=False))
    packed = {name: module for name, module in modules.items() if isinstance(module, Linear)}
    if not packed:
        raise ArgumentError(
            "the model has no quantised layers; call gemcut.quantize first, or save_pretrained"
        )

    with staged(folder, overwrite) as draft:
        writer, caveat = Writer(draft), None
        tensors, stored_names = as_stored(model, _plain_tensors(model), list(packed))
        for name in track([*packed, *tensors], "Saving"):
            if name not in packed:
                writer.add(name, tensors.pop(name))
                continue
            weight = packed[name].quantized()
            writer.add_weight(stored_names[name], weight, aliases=[name])
            caveat = caveat or why_stock_fails(model, name, weight)
        if len(writer.targets) > 1:
            caveat = caveat or why_stock_fails_on_mixed_formats(model)
        plain = [name for name, module in modules.items() if is_linear(module)]
        quantization = writer.finish([*plain, *(stored_names.get(name, name) for name in plain)])

        _write_configs(model, quantization, draft)
        _copy_companions(model, tokenizer, draft)
        _check_that_it_loads(model, draft)
        if caveat:
            warnings.warn(f"gemcut can load {folder}, but stock transformers cannot: {caveat}", stacklevel=3)


def _plain_tensors(model: PreTrainedModel) -> dict[str, Tensor]:
    """The state dict without the packed weights, which it would unpack all at once, or tied copies."""
    tensors: dict[str, Tensor] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        buffers = {n: b for n, b in module._buffers.items() if n not in module._non_persistent_buffers_set}
        own = {"bias": module.bias} if isinstance(module, Linear) else {**module._parameters, **buffers}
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
    write_json(folder / "config.json", config)
    if model.can_generate():
        # Not its save_pretrained, which refuses settings that loading accepts.
        generation = model.generation_config.to_json_string(use_diff=True)
        (folder / "generation_config.json").write_text(generation, encoding="utf-8")


def _copy_companions(model: PreTrainedModel, tokenizer: Any, folder: Path) -> None:
    def copy(name: str) -> None:
        if source and Path(name).name == name and (file := source.find(name)):
            shutil.copyfile(file, folder / name)

    source = _source_of(model)
    for name in OTHER_FILES if tokenizer is not None else (*TOKENIZER_FILES, *OTHER_FILES):
        copy(name)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    elif (settings := folder / "tokenizer_config.json").exists():
        classes = read_json(settings).get("auto_map")
        for name in filter(None, classes.get("AutoTokenizer", ()) if isinstance(classes, dict) else ()):
            copy(f"{name.rpartition('.')[0]}.py")


def _source_of(model: PreTrainedModel) -> Source | None:
    source: Source | None = getattr(model, "_gemcut_source", None)
    if not model.name_or_path or (source and source.folder.exists()):
        return source
    try:
        is_folder = Path(model.name_or_path).is_dir()
        return Source.locate(model.name_or_path, None if is_folder else compat.commit_of(model.config))
    except GemcutError as error:
        warnings.warn(f"no tokenizer is saved ({error}); pass `tokenizer=` to save one", stacklevel=5)
        return None


def _check_that_it_loads(model: PreTrainedModel, folder: Path) -> None:
    """Catches a model that no longer matches its config, such as one with layers removed."""
    if not type(model).__module__.startswith("transformers.models."):
        return
    try:
        checkpoint = Checkpoint.open(folder)
        make_plan(Architecture(checkpoint).outline(model.dtype), checkpoint, checkpoint.contents(), True)
    except CheckpointError as error:
        fault = str(error).replace(f"{folder}{os.sep}", "").partition(";")[0]
        raise CheckpointError(
            f"nothing was saved, since it could not be loaded again ({fault}); "
            "make the model and its config agree"
        ) from error
