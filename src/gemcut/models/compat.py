"""Every name of transformers that gemcut uses and that is not part of its public interface.

A release of transformers may change any of them, and tests/models/test_compat.py then says which.
Importing this module does not import transformers, so that a plain torch model never waits for it.
"""

import copy
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from types import FunctionType, SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from transformers.conversion_mapping import get_model_conversion_mapping as get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter as WeightConverter
    from transformers.core_model_loading import dot_natural_key as dot_natural_key
    from transformers.core_model_loading import rename_source_key as rename_source_key
    from transformers.dynamic_module_utils import (
        get_class_from_dynamic_module as get_class_from_dynamic_module,
    )

# Names that are used as they are, with the module of transformers that holds each.
IMPORTS = {
    "WeightConverter": "core_model_loading",
    "dot_natural_key": "core_model_loading",
    "get_class_from_dynamic_module": "dynamic_module_utils",
    "get_model_conversion_mapping": "conversion_mapping",
    "rename_source_key": "core_model_loading",
}

if not TYPE_CHECKING:  # or mypy would accept any name from this module

    def __getattr__(name: str) -> Any:
        if name not in IMPORTS:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"transformers.{IMPORTS[name]}"), name)


# Recognising transformers' classes, without importing it: no instance exists before its module is loaded.


def is_pretrained_model(module: object) -> bool:
    return isinstance(module, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ()))


def is_conv1d(module: object) -> bool:
    """GPT-2's linear layer, which holds its weight as inputs x outputs."""
    return isinstance(module, getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", ()))


# Building a model


def decode_special_floats(config_class: Any, values: dict[str, Any]) -> dict[str, Any]:
    """Restores the infinities and NaNs that transformers encodes as objects in config.json."""
    return config_class._decode_special_floats(values)


@contextmanager
def skipping_initialisation() -> Iterator[None]:
    """Constructors leave their weights uninitialised. This patches torch for the whole process."""
    from transformers.initialization import meta_device_safe_creation_ops, no_init_weights

    with no_init_weights(), meta_device_safe_creation_ops():
        yield


def from_config(model_class: Any, config: Any, **options: Any) -> Any:
    return model_class._from_config(config, **options)


def dtype_plan(model: Any, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """Glob patterns of the tensors that keep another type when the model is `dtype`."""
    return model._get_dtype_plan(dtype)


def kept_in_float32(model: Any) -> Iterable[str]:
    """Name suffixes of the modules that stay float32 in a float16 model. bitsandbytes skips them."""
    return model._keep_in_fp32_modules or ()


def mark_initialised(holder: Any) -> None:
    """Makes transformers' `initialize_weights` skip this tensor or module."""
    holder._is_hf_initialized = True


def initialise(model: Any, module: nn.Module) -> None:
    """Gives the module's own unmarked parameters the starting values that the architecture prescribes."""
    with torch.no_grad():
        model._init_weights(module)


def may_be_missing(model: Any, name: str) -> bool:
    """Whether the architecture allows a checkpoint to lack this tensor."""
    return any(re.search(pattern, name) for pattern in model._keys_to_ignore_on_load_missing or ())


def unexpected_patterns(model: Any) -> Iterable[str]:
    """Regular expressions for stored tensors that the architecture knows it does not use."""
    return model._keys_to_ignore_on_load_unexpected or ()


def set_tied_weights(model: Any, ties: dict[str, str]) -> None:
    """Replaces the ties, from target to source, that `tie_weights` will make."""
    model.all_tied_weights_keys, model._tied_weights_keys = ties, dict(ties)


# from_pretrained

# Private arguments that the auto classes and pipelines pass. They do not affect the model.
BOOKKEEPING_ARGUMENTS = ("_commit_hash", "_fast_init", "_from_auto", "_from_pipeline")


def adapter_path(adapter_kwargs: dict[str, Any]) -> str | None:
    """The PEFT adapter that the user named. An auto class passes its base model as the source."""
    return adapter_kwargs.get("_adapter_model_path")


# Stored names and saving


def weight_conversions(model: Any) -> list[Any] | None:
    """The renamings and converters that loading applied, or None if the model was not loaded."""
    return getattr(model, "_weight_conversions", None)


def set_weight_conversions(model: Any, rules: list[Any]) -> None:
    model._weight_conversions = rules


def revert_conversions(model: Any, rules: list[Any], state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Undoes the loading `rules`, which gives the tensors their stored names and shapes."""
    from transformers.core_model_loading import revert_weight_conversion

    set_weight_conversions(stand_in := copy.copy(model), rules)
    return revert_weight_conversion(stand_in, state)


def save_remote_code(model: Any, folder: object) -> None:
    """Copies the Python files of a model that came with its own, and names them in its config."""
    from transformers.dynamic_module_utils import custom_object_save

    if model._auto_class is not None:
        custom_object_save(model, folder, config=model.config)
        custom_object_save(model.config, folder, config=model.config)


def commit_of(config: Any) -> str | None:
    """The hub commit that `from_pretrained` read. transformers 5.17 records it, and 5.27 does not."""
    return getattr(config, "_commit_hash", None)


def has_own_adapter(model: Any) -> bool:
    """Whether `add_adapter` or `load_adapter` was used, so that `save_pretrained` writes only the adapter."""
    return getattr(model, "_hf_peft_config_loaded", False)


# More than one device


def tensor_parallel_plan(model: Any) -> dict[str, str]:
    """Styles such as "colwise" by module name, with `*` for a layer's number."""
    return model._tp_plan or {}


def block_classes(model: Any) -> Iterable[str]:
    """The names of the classes whose modules must each stay on one device."""
    return model._no_split_modules or ()


def unmoved_arguments(model: Any) -> Any:
    """The arguments of `forward` that accelerate must not move between devices, such as the KV cache."""
    return model._skip_keys_device_placement


# Mixtures of experts


def has_experts_interface(module: nn.Module) -> bool:
    """Whether it has the attributes that transformers' `use_experts_implementation` gives."""
    return hasattr(module, "_apply_gate")


def apply_gate(experts: Any, gate_up: Tensor) -> Tensor:
    """The gated activation, such as SwiGLU, of the joined gate and up projections."""
    return experts._apply_gate(gate_up)


# Generation

# transformers 5.27 calls the KV cache's argument and output `cache`, and 5.17 `past_key_values`.
CACHE_NAMES = ("cache", "past_key_values")
# Methods that a model may override to change what a decoding step computes.
_PREPARE = "prepare_inputs_for_generation"
_POSITIONS = "_prepare_position_ids_for_generation"
_LOOP_METHODS = (_PREPARE, _POSITIONS, "_update_model_kwargs_for_generation", "_prefill")
# Overrides that the fast loop allows, since it reproduces their effect:
# - Gemma's drop the token type ids after the prompt.
# - Phi-3's drops the KV cache when the text outgrows the original context; see `restart_length`.
# - Nemotron's keeps only the last token's logits.
# - Qwen's give the prompt 3-D position ids (M-RoPE), from which the loop continues.
_PHI3 = "Phi3ForCausalLM"
_KNOWN_OVERRIDES = {
    _PREPARE: (
        *(f"{name}ForConditionalGeneration" for name in ("Gemma3", "Gemma4", "Gemma4Unified")),
        *(_PHI3, "NemotronHForCausalLM"),
    ),
    _POSITIONS: ("Qwen3_5ForConditionalGeneration", "Qwen3_5MoeForConditionalGeneration"),
}
# The loops that `generate` looks up on the model's class.
SAMPLE, BEAM_SEARCH, ASSISTED_DECODING = "_sample", "_beam_search", "_assisted_decoding"


def cache_argument(model: Any) -> str:
    return next(
        (name for name in CACHE_NAMES if name in inspect.signature(model.forward).parameters), "cache"
    )


def cache_output() -> str:
    from transformers import generation

    fields = generation.GenerateDecoderOnlyOutput.__dataclass_fields__
    return next(name for name in CACHE_NAMES if name in fields)


def has_own_loop(model: Any, model_class: type) -> bool:
    """Whether the model, or this class of it, replaces any part of transformers' token loop."""
    from transformers import GenerationMixin

    methods = {name: getattr(getattr(model, name, None), "__func__", None) for name in _LOOP_METHODS}
    methods[SAMPLE] = getattr(model_class, SAMPLE, None)
    for name, classes in _KNOWN_OVERRIDES.items():
        if _owner(model, name) in classes:
            del methods[name]
    return any(method is not getattr(GenerationMixin, name, 0) for name, method in methods.items())


def restart_length(model: Any) -> int | None:
    """The length at which Phi-3 discards its KV cache and prefills the whole text again, for LongRoPE."""
    is_phi3 = _owner(model, _PREPARE) == _PHI3
    return getattr(model.config, "original_max_position_embeddings", None) if is_phi3 else None


def _owner(model: Any, name: str) -> str | None:
    """The name of the class that defines this method, if that is one of transformers' model classes."""
    method = getattr(getattr(model, name, None), "__func__", None)
    is_theirs = (getattr(method, "__module__", None) or "").startswith("transformers.models.")
    return getattr(method, "__qualname__", "").partition(".")[0] if is_theirs else None


def is_recurrent_layer(layer: Any) -> bool:
    """Whether this cache layer holds a convolution's last inputs and a recurrent state, and no keys."""
    from transformers import cache_utils

    return type(layer) is cache_utils.LinearAttentionLayer and layer.number_of_states == 1


def is_empty_layer(layer: Any) -> bool:
    """Whether this is 5.27's cache layer for a block that caches nothing. 5.17 uses a recurrent one."""
    from transformers import cache_utils

    return type(layer) is getattr(cache_utils, "DummyLayer", None)


def recurrent_state(layer: Any) -> tuple[Tensor, Tensor] | None:
    """The convolution's last inputs, [rows, channels, taps], and the recurrent state; None while empty."""
    is_set = layer.has_previous_state[0] and layer.is_recurrent_states_initialized[0]
    return (layer.conv_states[0], layer.recurrent_states[0]) if is_set else None


def set_recurrent_state(layer: Any, inputs: Tensor, state: Tensor, length: int) -> None:
    layer.update_conv_state(inputs, conv_kernel_size=inputs.shape[-1])
    layer.update_recurrent_state(state)
    if hasattr(layer, "cumulative_length_linear"):  # 5.17 keeps no length here
        layer.cumulative_length_linear.fill_(length)


def plain_function(function: Any) -> Any:
    """Unwraps a function that the `kernels` package, if installed, has turned into a replaceable module."""
    if not isinstance(function, nn.Module):
        return function
    return inspect.getclosurevars(type(function).forward).nonlocals.get("func", function)


def forward_in_torch(module_class: Any) -> Callable[..., Any]:
    """A copy of a recurrent layer's `forward` that calls only transformers' torch fallbacks.

    The original warns that those are slow. In 5.17 it also hands CPU tensors to the GPU kernels of fla or
    mamba_ssm, if they are installed. The copy gets its own globals, in which each such function is unwrapped.
    """
    home = vars(sys.modules[module_class.__module__])
    names = dict(home)

    def is_foreign(wrapper: Any) -> bool:
        return (
            not getattr(wrapper, "__globals__", {})
            .get("__name__", "")
            .startswith(("transformers.", "kernels."))
        )

    def copied(function: Any) -> Any:
        inner = inspect.unwrap(plain_function(function), stop=is_foreign)
        if getattr(inner, "__globals__", None) is not home:
            return function
        twin = FunctionType(inner.__code__, names, inner.__name__, inner.__defaults__, inner.__closure__)
        twin.__kwdefaults__ = inner.__kwdefaults__
        return twin

    names |= {
        name: copied(value) for name, value in home.items() if isinstance(value, FunctionType | nn.Module)
    }
    return copied(module_class.forward)


def prefill(model: Any, input_ids: Tensor, config: Any, inputs: dict[str, Any]) -> Any:
    """The model's own forward over the prompt, as `_sample` runs it."""
    return model._prefill(input_ids, config, inputs, is_first_iteration=not config.is_assistant)


def pad_token(config: Any) -> Tensor:
    return config._pad_token_tensor


def dropped_mask_length(config: Any) -> int | None:
    """transformers 5.27 drops an attention mask that is all ones, and notes its length."""
    return getattr(config, "_mask_length", None)


def is_callers_cache(cache: Any) -> bool:
    return getattr(cache, "_is_user_defined", False)


def runs_on_static_cache(model: Any) -> bool:
    return getattr(model, "_can_compile_fullgraph", False)


def attention_name(config: Any) -> str:
    return config._attn_implementation or "eager"


def set_attention_name(config: Any, name: str) -> None:
    config._attn_implementation = name


def is_idle_hook(hook: Any) -> bool:
    """Whether this is a forward hook of transformers' own that has no effect on decoding.

    It leaves them behind after a call that asked for hidden states, and after training.
    """
    home, name = getattr(hook, "__module__", None), getattr(hook, "__name__", None)
    marks_inputs = (home, name) == ("transformers.modeling_utils", "make_inputs_require_grads")
    return marks_inputs or home == "transformers.utils.output_capturing"


def masks_by_window(model: Any) -> bool:
    """Whether the architecture's code can build a sliding-window or chunked attention mask.

    If not, a window in the config still shortens its KV cache, but its attention mask ignores the window.
    """
    homes = {
        sys.modules[type(module).__module__] for module in model.modules() if is_pretrained_model(module)
    }
    makers = "create_sliding_window_causal_mask", "create_chunked_causal_mask", "create_masks_for_generate"
    return any(hasattr(home, name) for home in homes for name in makers)


# Serving


def family_response_template(config: Any, tokenizer: Any) -> dict[str, Any] | None:
    """The template by which `transformers serve` parses reasoning and tool calls for this model type."""
    from transformers.cli.serving.utils import get_response_template

    # 5.17 asks for the model, and 5.27 for its config.
    return get_response_template(tokenizer, SimpleNamespace(config=config, model_type=config.model_type))
