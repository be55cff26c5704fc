"""PyTorch, which holds every setting, imported only when one is asked for."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gemcut.errors import ControlError


def find_torch() -> Any:
    """The module, or None where it cannot be imported."""
    try:
        import torch
    except (ImportError, OSError):
        return None
    return torch


@contextmanager
def asking_torch(request: str) -> Iterator[Any]:
    """The module, for a request that cannot do without it. Its refusals become `ControlError`."""
    if (torch := find_torch()) is None:
        raise ControlError(f"cannot {request}: PyTorch holds the settings and does not import; install it")
    try:
        yield torch
    except ControlError:
        raise
    except RuntimeError as error:
        raise ControlError(f"cannot {request}: {error}") from error


def version() -> str:
    """The version that the loaded PyTorch reports, or "unavailable"."""
    torch = find_torch()
    return "unavailable" if torch is None else str(torch.__version__)
