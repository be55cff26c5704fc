"""Fast quantised language models in plain PyTorch and transformers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gemcut.errors import ControlError, GemcutError, SlowPathWarning

if TYPE_CHECKING:
    from gemcut.backend.torch.binding import is_torch_binding_available
    from gemcut.backend.torch.experts import Experts
    from gemcut.backend.torch.linear import Linear
    from gemcut.build import precompile
    from gemcut.models.batching.engine import Engine
    from gemcut.models.calibration.settings import Calibration
    from gemcut.models.explaining.explain import explain
    from gemcut.models.generation.switch import release_cache, set_fast_generate
    from gemcut.models.integration.config import Config
    from gemcut.models.integration.patch import patch_transformers
    from gemcut.models.loading.load import load
    from gemcut.models.quantizing.quantize import quantize
    from gemcut.models.saving.save import save

__version__ = "0.3.0"
__all__ = [
    "Calibration",
    "Config",
    "ControlError",
    "Engine",
    "Experts",
    "GemcutError",
    "Linear",
    "SlowPathWarning",
    "explain",
    "is_torch_binding_available",
    "load",
    "patch_transformers",
    "precompile",
    "quantize",
    "release_cache",
    "save",
    "set_fast_generate",
]

# These import torch, which takes seconds, so they are fetched on first use.
_HOMES = {
    "Calibration": "gemcut.models.calibration.settings",
    "Config": "gemcut.models.integration.config",
    "Engine": "gemcut.models.batching.engine",
    "Experts": "gemcut.backend.torch.experts",
    "Linear": "gemcut.backend.torch.linear",
    "explain": "gemcut.models.explaining.explain",
    "is_torch_binding_available": "gemcut.backend.torch.binding",
    "load": "gemcut.models.loading.load",
    "patch_transformers": "gemcut.models.integration.patch",
    "precompile": "gemcut.build",
    "quantize": "gemcut.models.quantizing.quantize",
    "release_cache": "gemcut.models.generation.switch",
    "save": "gemcut.models.saving.save",
    "set_fast_generate": "gemcut.models.generation.switch",
}
# What to import for each, so that every documented path works after `import gemcut` alone.
_SUBMODULES = {name: name for name in ("availability", "blas", "build", "controls", "routing")} | {
    "backend": "backend.torch.binding"
}


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        import_module(f"{__name__}.{_SUBMODULES[name]}")
        return import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'gemcut' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_SUBMODULES})
