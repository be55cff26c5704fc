"""Says that PEFT leaves packed experts without adapters, since PEFT itself passes over them in silence."""

import warnings
from functools import cache
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from gemcut.backend.torch.experts import Experts

_STACKS = ("gate_up_proj", "down_proj")


@cache
def watch() -> None:
    """Installs a global hook that sees each new `PeftModel`.

    Called when the first packed experts are made.
    """
    register_module_module_registration_hook(_notice)


def adapter_note(model: nn.Module) -> str | None:
    """The warning for a model whose adapters target its experts or all linear layers; else None."""
    modules = dict(model.named_modules())
    blocks = [module for module in modules.values() if isinstance(module, Experts)]
    holders = (vars(module).get("peft_config") or {} for module in modules.values())
    configs = [config for holder in holders for config in holder.values()]
    adapted = [name for name, module in modules.items() if "base_layer" in module._modules]
    if not (blocks and adapted):
        return None
    asked = {target.rpartition(".")[2] for config in configs for target in _targets(config)}
    inside = tuple(f"{name}." for name in adapted)
    bare = [
        name for name, one in modules.items() if isinstance(one, nn.Linear) and not name.startswith(inside)
    ]
    if asked.isdisjoint({*_STACKS, *blocks[0].names}) and not all(name.endswith("lm_head") for name in bare):
        return None
    return (
        f"The {sum(map(len, blocks)):,} packed experts stay frozen: they get no adapters, and take none from "
        f"a saved one. {len(adapted)} other layers have adapters, and gradients reach them through the "
        'experts. To adapt the experts too, leave them unquantised with skip="experts".'
    )


def _targets(config: Any) -> list[str]:
    lists = (getattr(config, name, None) for name in ("target_modules", "target_parameters"))
    return [target for found in lists if found and not isinstance(found, str) for target in found]


def _notice(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Warns when a `PeftModel` registers its `base_model`, which it does once the adapters are in place."""
    is_peft = name == "base_model" and type(parent).__module__.startswith("peft.")
    if is_peft and child is not None and (note := adapter_note(child)):
        warnings.warn(note, stacklevel=2)
