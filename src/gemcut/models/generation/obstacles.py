"""What only the stock loop can serve. An obstacle is a reason, or None."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, GenerationMixin

from gemcut.backend.torch.dispatch import device_for
from gemcut.backend.torch.linear import Linear
from gemcut.backend.torch.ops.fused import MOST_ROWS
from gemcut.models.experts import Experts
from gemcut.models.generation.loop import Request
from gemcut.routing import methods
from gemcut.routing.devices import Device
from gemcut.routing.rules import REFUSED

# A graph replays kernels and no Python, so only modules known to keep no state in Python can be in one.
_KNOWN_CODE = ("torch.nn.", "transformers.", "gemcut.", "peft.tuners.lora.layer", "peft.utils.other")
_LOOP_METHODS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation", "_prefill")
CACHE_NAMES = ("cache", "past_key_values")
_SERVED_INPUTS = {"attention_mask", "position_ids", "use_cache", "logits_to_keep", *CACHE_NAMES}


def in_model(model: Any, stock_class: type) -> str | None:
    if model.config.is_encoder_decoder:
        return "it is an encoder-decoder"
    methods = {name: getattr(getattr(model, name, None), "__func__", None) for name in _LOOP_METHODS}
    methods["_sample"] = getattr(stock_class, "_sample", None)
    if any(method is not getattr(GenerationMixin, name, 0) for name, method in methods.items()):
        return "it has generation code of its own"
    if "position_ids" not in inspect.signature(model.forward).parameters:
        return "the architecture takes no position ids"
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        return "a global forward hook is registered"
    for name, module in model.named_modules():
        name = name or "the model"
        hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        if not all(map(_is_idle, hooks)):
            return f"{name} has a forward hook"
        if "forward" in vars(module) or module._compiled_call_impl is not None:
            return f"the forward of {name} has been replaced or compiled"
        if not type(module).__module__.startswith(_KNOWN_CODE):
            return f"{name} is a {type(module).__name__} from {type(module).__module__}"
        if vars(module).get("lora_variant"):
            return f"{name} has an adapter that is not plain LoRA"
        if module.training:
            return f"{name} is in training mode; call model.eval()"
    return None


def in_routes(
    model: nn.Module, rows: int, dtype: torch.dtype, elsewhere: Device | None
) -> tuple[str | None, str | None]:
    """What the routes have against any CUDA graph, and what they have against the fused step.

    For small batches that step calls the decode kernel itself, for every layer but the head.
    """
    # On a GPU that is here, a trial run shows this.
    if elsewhere and any(isinstance(module, Experts) for module in model.modules()):
        return "each block reads its router's choice back from the GPU", None
    kinds = {layer.description: layer for layer in model.modules() if isinstance(layer, Linear)}
    unfused = f"the batch has more than {MOST_ROWS:,} rows" if rows > MOST_ROWS else None
    for layer in kinds.values():
        policy = layer.policy
        device = elsewhere or device_for(layer.codes.device, policy)
        if layer.matmul.route(rows, dtype, device).kernel in ("eager", REFUSED):
            return "some layers run on no kernel of gemcut's", None
        if unfused or policy.role.family == "head":
            continue
        route = layer.matmul.route(1, dtype, device)  # only a lever counts against it, and those show here
        if route.method is not methods.DECODE:
            objection = dict(route.passed_over).get(
                "decode", f"{layer.name} runs {route.kernel}: {route.reason}"
            )
            unfused = f"the decode kernel is passed over ({objection})"
        elif cause := methods.FUSED_STEP.unavailable(device, policy.absent):
            unfused = f"a kernel of the fused step is passed over ({cause})"
    return None, unfused


def in_request(model: Any, request: Request) -> str | None:
    input_ids, config, inputs = request.input_ids, request.config, request.inputs
    cache: Any = next((inputs[name] for name in CACHE_NAMES if name in inputs), None)
    if request.synced_gpus:
        return "several GPUs run in step"
    if not config.use_cache:
        return "use_cache is off"
    if type(cache) is not DynamicCache or config.cache_implementation not in (None, "dynamic"):
        return "another kind of cache was asked for"
    if getattr(cache, "_is_user_defined", False) or cache.get_seq_length():
        return "the call brings its own cache"
    if config.output_attentions or config.output_hidden_states:
        return "attentions or hidden states were asked for"
    if others := sorted(
        name for name, value in inputs.items() if name not in _SERVED_INPUTS and value is not None
    ):
        return f"the call passes {', '.join(others)}"
    if input_ids.device != model.device or input_ids.numel() == 0:
        return "the input ids are empty or not on the model's device"
    if torch.is_autocast_enabled(model.device.type):
        return "autocast is on"
    if any(request.limit - 1 > _fixed_rotary_length(module) for module in model.modules()):
        return "the rotary embedding may rescale itself within the length asked for"
    return None


def left_padding(request: Request) -> Tensor | None:
    """How much padding each row starts with, or None if its mask or positions are anything else."""
    input_ids, inputs = request.input_ids, request.inputs
    rows, length = input_ids.shape
    mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    mask = input_ids.new_ones(rows, length) if mask is None else mask.to(input_ids.device)
    if mask.shape != (rows, length) or positions is None or positions.dim() != 2:
        return None
    starts = (mask == 0).sum(1)
    on_the_left = (mask != 0) == (torch.arange(length, device=mask.device) >= starts[:, None])
    counted_from_there = positions[:, -1].to(mask.device) == length - 1 - starts
    return starts if (on_the_left.all(1) & counted_from_there).all() else None


def _is_idle(hook: Any) -> bool:
    """transformers leaves these behind after a call that asked for hidden states, and after training."""
    home, name = getattr(hook, "__module__", None), getattr(hook, "__name__", None)
    marks_inputs = (home, name) == ("transformers.modeling_utils", "make_inputs_require_grads")
    return marks_inputs or home == "transformers.utils.output_capturing"


def _fixed_rotary_length(module: Any) -> float:
    kind = vars(module).get("rope_type")
    if kind == "longrope":
        return module.config.rope_parameters["original_max_position_embeddings"]
    return vars(module)["original_max_seq_len"] - 1 if kind == "dynamic" else float("inf")
