"""Tells the user of a slow path: by a warning, or in strict mode by an error."""

import warnings

from gemcut.errors import SlowPathError, SlowPathWarning


def report(slowness: str | None, strict: bool, stacklevel: int) -> None:
    """Does nothing if `slowness` is None. `stacklevel` counts from the caller, as in `warnings.warn`."""
    if slowness and strict:
        raise SlowPathError(f"{slowness}. Pass strict=False to accept that")
    if slowness:
        warnings.warn(slowness, SlowPathWarning, stacklevel=stacklevel + 1)
