"""Static checks for what keeps a model from a fast loop. Each raises `Unsupported`, and runs no forward."""

import inspect
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache

from gemcut.backend.torch.experts import Experts
from gemcut.backend.torch.linear import Linear
from gemcut.backend.torch.ops import experts as expert_ops
from gemcut.engine import architectures
from gemcut.engine.parts import GatedMlp, LatentAttention, Recurrence, Unsupported
from gemcut.engine.parts.projection import linear_layer
from gemcut.engine.sandwich import SandwichNetwork
from gemcut.formats.base import dtype_name
from gemcut.models import compat
from gemcut.models.experts import SeparateExperts, holds_experts
from gemcut.models.generation.call import holds_keys, is_known
from gemcut.models.generation.trainers import drops_out, unwrap_forward
from gemcut.models.quantizing.policies import policy_of
from gemcut.routing import methods
from gemcut.routing.devices import Device
from gemcut.routing.rules import MANY_ROWS, REFUSED

# A graph replays kernels and no Python, so only modules known to keep no state in Python can be in one.
_KNOWN_CODE = ("torch.nn.", "transformers.", "gemcut.", "peft.tuners.lora.layer", "peft.utils.other")
_OTHER_STATE = "it keeps state other than keys and values"


def attention_functions(model: Any) -> tuple[Any, Any]:
    """What the model's `attn_implementation` stands for at present. Eager attention is in no registry."""
    name = compat.attention_name(model.config.get_text_config(decoder=True))
    return AttentionInterface().get(name), AttentionMaskInterface().get(name)


def check_for_any_graph(model: Any, stock_class: type, dtype: torch.dtype, device: Device) -> None:
    """Checks what both the fused loop and the graph loop need."""
    if model.config.is_encoder_decoder:
        raise Unsupported("it is an encoder-decoder")
    if compat.has_own_loop(model, stock_class):
        raise Unsupported("it has generation code of its own")
    if "position_ids" not in inspect.signature(stock_class.forward).parameters:  # type: ignore[attr-defined]
        raise Unsupported("the architecture takes no position ids")
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        raise Unsupported("a global forward hook is registered")
    for function in filter(None, attention_functions(model)):
        if not getattr(function, "__module__", "").startswith("transformers."):
            raise Unsupported("its attention function is one that the program has registered")
    for name, module in model.named_modules():
        _check_module(name or "the model", module, is_root=module is model)
        if device.capability is not None and (cause := _why_it_waits(module, dtype, device)):
            raise Unsupported(f"each block reads its router's choice back from the GPU, since {cause}")
    if not all(map(is_known, _cache_layers(model))):
        raise Unsupported(_OTHER_STATE)

    kinds = {layer.description: layer for layer in model.modules() if isinstance(layer, Linear | Experts)}
    matmuls = [layer.matmul for layer in kinds.values() if isinstance(layer, Linear)]
    matmuls += [stack.matmul(0) for one in kinds.values() if isinstance(one, Experts) for stack in one.stacks]
    routes = (matmul.route(rows, dtype, device) for matmul in matmuls for rows in (1, MANY_ROWS))
    if any(route.kernel in ("eager", REFUSED) for route in routes):
        raise Unsupported("some layers run on no kernel of gemcut's")


def check_for_engine(model: Any, dtype: torch.dtype, device: Device) -> None:
    """Checks what the fused loop needs in addition."""
    image_token = getattr(model.config, "image_token_id", None) or 0
    if image_token >= model.config.get_text_config(decoder=True).vocab_size:
        raise Unsupported("its image token has no embedding, so its forward must replace that first")
    for name, module in model.named_modules():
        if type(module).__name__ == "ParamWrapper" and linear_layer(module) is None:  # such as on a router
            raise Unsupported(f"{name} has an adapter on one of its parameters")
    if device.capability is None:
        return  # the references serve every type
    if any(map(holds_experts, model.modules())):
        raise Unsupported("its experts are not quantised")
    if dtype not in (torch.bfloat16, torch.float16):
        raise Unsupported(f"the kernels take bfloat16 or float16, not {dtype_name(dtype)}")
    if dtype == torch.float16 != model.dtype:
        raise Unsupported("under autocast its residual stream has more range than float16")
    if (policy := policy_of(model)).impl == "eager":
        raise Unsupported('impl="eager" was asked for')
    network = architectures.read(model)
    needs = {
        methods.FUSED_STEP: True,
        methods.RECURRENT: network.find(Recurrence),
        methods.LATENT: network.find(LatentAttention),
        methods.JUNCTION: isinstance(network, SandwichNetwork),
        methods.SQUARED_RELU: any(mlp.activation is None for mlp in network.find(GatedMlp)),
    }
    for method in filter(needs.get, needs):
        if cause := method.unavailable(device, policy.absent):
            raise Unsupported(f"a kernel of the fused step is passed over ({cause})")


def check_for_capture(model: Any) -> None:
    """Checks what the graph loop needs in addition, to capture the model's own forward."""
    if not all(map(holds_keys, _cache_layers(model))):
        raise Unsupported(_OTHER_STATE)
    if not compat.runs_on_static_cache(model):
        raise Unsupported("transformers does not run this architecture over a static cache")
    slides = any(getattr(layer, "sliding_window", None) for layer in _cache_layers(model))
    if slides and not compat.masks_by_window(model):
        raise Unsupported("its config has a sliding window that its cache obeys and its attention does not")
    for module in model.modules():
        if module.training and vars(module).get("gradient_checkpointing"):
            raise Unsupported("gradient checkpointing is on in training mode; call model.eval()")
        if vars(module).get("rope_type") == "dynamic":
            raise Unsupported("its rotary embedding reads the positions back from the GPU")


def _why_it_waits(module: nn.Module, dtype: torch.dtype, device: Device) -> str | None:
    """Why these experts would read the routing back to the host, which no CUDA graph can do."""
    if isinstance(module, Experts):
        return expert_ops.why_no_kernel(module.weights, dtype, device)
    return "its experts are not stacked" if isinstance(module, SeparateExperts) else None


def _check_module(name: str, module: nn.Module, is_root: bool) -> None:
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    if not all(map(compat.is_idle_hook, hooks)):
        raise Unsupported(f"{name} has a forward hook")
    is_replaced = not unwrap_forward(module).is_plain if is_root else "forward" in vars(module)
    if is_replaced or module._compiled_call_impl is not None:
        raise Unsupported(f"the forward of {name} has been replaced or compiled")
    if not type(module).__module__.startswith(_KNOWN_CODE):
        raise Unsupported(f"{name} is a {type(module).__name__} from {type(module).__module__}")
    if vars(module).get("lora_variant"):
        raise Unsupported(f"{name} has an adapter that is not plain LoRA")
    if module.training and drops_out(module):
        raise Unsupported(f"{name} has dropout and is in training mode; call model.eval()")


def _cache_layers(model: Any) -> list[Any]:
    return DynamicCache(config=model.config.get_text_config(decoder=True)).layers
