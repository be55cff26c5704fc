"""Quantised weights in JAX. Only this package imports JAX."""

from importlib.util import find_spec

from gemcut.errors import GemcutError


class _MissingJaxError(GemcutError, ImportError):
    pass


if find_spec("jax") is None:
    raise _MissingJaxError("gemcut.backend.jax needs JAX; run `pip install 'gemcut[jax]'`")

from gemcut.backend.jax.product import explain, matmul  # noqa: E402
from gemcut.backend.jax.weight import Weight, from_torch  # noqa: E402

__all__ = ["Weight", "explain", "from_torch", "matmul"]
