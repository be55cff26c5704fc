"""The patched versions of transformers' class methods. Each takes the original as its first argument."""

import os
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedConfig
from transformers.utils.quantization_config import QuantizationConfigMixin

from gemcut.checkpoints import READERS, Checkpoint, Source
from gemcut.checkpoints.adapters import base_and_adapter
from gemcut.checkpoints.source import Access
from gemcut.errors import GemcutError, SlowPathWarning
from gemcut.models import compat
from gemcut.models.integration.config import Config, options_of
from gemcut.models.loading.load import load
from gemcut.models.loading.wanted import Wanted, new_weights
from gemcut.models.parallel.placement import STRATEGIES
from gemcut.models.quantizing.overrides import share_attributes

# Arguments of from_pretrained that change nothing about the model that `load` gives.
_IGNORED = (
    *compat.BOOKKEEPING_ARGUMENTS,
    *("code_revision", "disable_mmap", "from_flax", "from_tf", "ignore_mismatched_sizes"),
    *("mirror", "offload_buffers", "offload_folder", "offload_state_dict", "tqdm_class", "use_safetensors"),
    *("allow_all_kernels", "kernels_mode", "low_cpu_mem_usage", "weights_only"),
)
# Those that `load` cannot honour. If one is set, transformers loads the checkpoint.
_UNSUPPORTED = (
    *("device_mesh", "distributed_config", "force_download", "fusion_config", "gguf_file", "kernel_config"),
    *("key_mapping", "proxies", "state_dict", "tp_size", "use_kernels", "variant"),
)


def from_pretrained(
    original: Callable[..., Any], cls: Any, pretrained_model_name_or_path: Any, *args: Any, **given: Any
) -> Any:
    source, options = _location(pretrained_model_name_or_path, given)
    verdict = _judge(source, options, args, given)
    if verdict.takes:
        return _load(cls, source, options, dict(given))
    if verdict.objection:
        message = f"gemcut leaves {source} to transformers: {verdict.objection}"
        warnings.warn(message, SlowPathWarning, stacklevel=3)
    return original(cls, pretrained_model_name_or_path, *args, **given)


class _StoredSettings(QuantizationConfigMixin):
    def __init__(self, **settings: Any) -> None:
        self.__dict__.update(settings)


def from_dict(original: Callable[..., Any], cls: Any, quantization_config_dict: dict[str, Any]) -> Any:
    """lm-eval parses a checkpoint's settings first, which fails if their producer's package is absent."""
    try:
        return original(cls, quantization_config_dict)
    except (ImportError, ValueError):
        if str(quantization_config_dict.get("quant_method")).lower() not in READERS:
            raise
        return _StoredSettings(**quantization_config_dict)


def _location(source: Any, given: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The checkpoint, and `load`'s arguments that say where it is."""
    options = {name: given.get(name) for name in ("revision", "cache_dir", "token")}
    options |= {
        "subfolder": given.get("subfolder") or "",
        "local_files_only": bool(given.get("local_files_only")),
    }
    adapter = given.get("adapter_kwargs") or {}
    if path := compat.adapter_path(adapter):  # an auto class has put the base model's name in its place
        source, options["revision"] = path, adapter.get("revision")
    if isinstance(source, str | os.PathLike) and os.path.isdir(source):  # noqa: PTH112
        options["revision"] = None  # from_pretrained ignores it, and tools pass "main"
    return source, options


class _Verdict(NamedTuple):
    """Whether gemcut takes over a call of `from_pretrained`."""

    takes: bool
    objection: str | None = None  # why not, if the checkpoint is quantised and the user would expect it to


def _judge(source: Any, options: dict[str, Any], args: tuple, given: dict[str, Any]) -> _Verdict:
    try:
        files = base_and_adapter(
            Source.locate(source, options["revision"], options["subfolder"], _access(options))
        )
    except GemcutError:
        return _Verdict(False)  # transformers has its own error for that, which callers may catch
    try:
        checkpoint = Checkpoint.of(*files)
    except GemcutError as error:
        return _Verdict(False, str(error))
    if not checkpoint.reader:
        return _Verdict(False)
    objection = _objection(args, given)
    return _Verdict(objection is None, objection)


def _access(location: dict[str, Any]) -> Access:
    return Access(location["cache_dir"], location["token"], location["local_files_only"])


def _objection(args: tuple, given: dict[str, Any]) -> str | None:
    settings = given.get("quantization_config")
    if dict(settings or {}).get("dequantize") or dict(settings or {}).get("run_compressed") is False:
        return "the caller's quantization_config asks for expanded weights"
    if args:
        return "gemcut.load passes no positional arguments to the model"
    if isinstance(given.get("dtype") or given.get("torch_dtype"), dict):
        return "gemcut.load takes one dtype for the whole model"
    if given.get("adapter_name", "default") != "default":
        return "gemcut.load takes no `adapter_name`"
    return next((f"gemcut.load takes no `{name}`" for name in _UNSUPPORTED if given.get(name)), None)


def _load(cls: Any, source: Any, location: dict[str, Any], given: dict[str, Any]) -> Any:
    for name in (*_IGNORED, *_UNSUPPORTED, *location, "adapter_kwargs", "adapter_name"):
        given.pop(name, None)
    old_dtype, settings = given.pop("torch_dtype", None), given.pop("quantization_config", None)
    generation, wants_report = given.pop("generation_config", None), given.pop("output_loading_info", False)
    options = location | _placement(given)
    options["dtype"] = given.pop("dtype", None) or old_dtype
    options["trust_remote_code"] = bool(given.pop("trust_remote_code", False))
    if isinstance(settings, Config):
        options |= options_of(settings)

    # As in from_pretrained, the other arguments change the config if there is none yet, or go to the model.
    config = given.pop("config", None)
    chosen = {name: given.pop(name, None) for name in ("attn_implementation", "experts_implementation")}
    if not isinstance(config, PreTrainedConfig):
        config, given = _read_config(cls, config or source, location, given)
    arguments = given | {name: value for name, value in chosen.items() if value is not None}

    model = load(source, config=Wanted(config, cls, arguments), **options)
    if generation is not None and model.can_generate():
        model.generation_config = model.generation_config.from_dict(generation.to_dict())
        share_attributes(model)
    if not wants_report:
        return model
    report: dict[str, Any] = {"unexpected_keys": set(), "mismatched_keys": set(), "error_msgs": []}
    return model, report | {"missing_keys": set(new_weights(model))}


def _read_config(
    cls: Any, source: Any, location: dict[str, Any], changes: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """The config of the model, or of an adapter's base model, and the arguments that it did not take."""
    access = _access(location)
    if not os.path.isfile(source):  # noqa: PTH113
        source = Checkpoint.open(source, location["revision"], location["subfolder"], access).config_file
    return cls.config_class.from_pretrained(source, return_unused_kwargs=True, **changes)


def _placement(given: dict[str, Any]) -> dict[str, Any]:
    """Translates the device arguments. `load` would default to the GPU, and from_pretrained does not."""
    device_map, max_memory, tp_plan = (
        given.pop(name, None) for name in ("device_map", "max_memory", "tp_plan")
    )
    if tp_plan is not None:
        return {"tp_plan": tp_plan, "device_map": device_map}
    if isinstance(device_map, str) and device_map in STRATEGIES:
        return {"device_map": device_map, "max_memory": max_memory}
    if device_map == "cuda":
        device_map = int(os.environ.get("LOCAL_RANK", "0"))
    return {"device_map": torch.get_default_device() if device_map is None else device_map}
