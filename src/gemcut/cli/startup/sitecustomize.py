"""Python imports this as it starts under `gemcut run`. It patches transformers when the program imports that.

Child processes inherit it, and may be any Python, so at first it imports only the standard library.
"""

from __future__ import annotations

import sys
import warnings
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any


class _Patcher:
    """An import hook. The other finders locate a module, and this patches it once it has been executed."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not name.startswith("transformers."):
            return None
        try:
            from gemcut.models.integration.patch import TARGETS, set_patched
        except (ImportError, SyntaxError) as error:
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            warnings.warn(
                f"`gemcut run` has no effect on {sys.executable} ({error}); install gemcut there",
                stacklevel=2,
            )
            return None
        if name not in TARGETS:
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, _Patcher))
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None:
            spec.loader = _Loader(spec.loader, lambda: set_patched(name, True))
        return spec


class _Loader:
    def __init__(self, loader: Any, then: Any) -> None:
        self._loader, self._then = loader, then

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._then()


def _run_the_hidden_sitecustomize() -> None:
    """Python imports only the first on its path, and the system or the user may have one too."""
    here = Path(__file__).resolve().parent
    spec = PathFinder.find_spec(
        "sitecustomize", [entry for entry in sys.path if Path(entry).resolve() != here]
    )
    if spec is not None and spec.loader is not None:
        sys.modules[__name__] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[__name__])


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Patcher())
    _run_the_hidden_sitecustomize()
