"""`gemcut.patch_transformers`. It imports little, since `gemcut run` calls it while transformers loads."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import wraps
from importlib import import_module
from typing import Any

from gemcut.errors import ArgumentError

# By the module of transformers that defines it: a class, and its class method that is replaced.
TARGETS = {
    "transformers.modeling_utils": ("PreTrainedModel", "from_pretrained"),
    "transformers.quantizers.auto": ("AutoQuantizationConfig", "from_dict"),
}

_originals: dict[str, Any] = {}  # of the modules that are patched now
_lock = threading.Lock()


def patch_transformers(enabled: bool = True) -> AbstractContextManager[Any]:
    """Makes `from_pretrained` open quantised checkpoints through `gemcut.load`, in the whole process.

    `patch_transformers(False)` undoes it. In a `with` statement, either lasts until the end of the block.
    """
    if not isinstance(enabled, bool):
        raise ArgumentError(f"patch_transformers takes True or False, not {enabled!r:.80}")
    restore = ExitStack()
    for module in TARGETS:
        import_module(module)  # first, since under `gemcut run` this patches it
        restore.callback(set_patched, module, module in _originals)
        set_patched(module, enabled)
    return restore


def set_patched(module: str, enabled: bool) -> None:
    class_name, method = TARGETS[module]
    owner = getattr(import_module(module), class_name)
    with _lock:
        if enabled and module not in _originals:
            original = _originals[module] = vars(owner)[method]
            setattr(owner, method, classmethod(_diverted(original.__func__, method)))
        elif not enabled and module in _originals:
            setattr(owner, method, _originals.pop(module))


def _diverted(original: Callable[..., Any], method: str) -> Callable[..., Any]:
    @wraps(original)
    def call(cls: type, *args: Any, **kwargs: Any) -> Any:
        replacement = getattr(import_module(f"{__package__}.replacements"), method)
        return replacement(original, cls, *args, **kwargs)

    return call
