"""The quantised weight, as a pytree."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.torch
import torch
from jax import Array
from jax.typing import ArrayLike

from gemcut import formats, quantizers
from gemcut.backend.jax import unpack
from gemcut.backend.torch import state
from gemcut.backend.torch.linear import Linear
from gemcut.errors import ArgumentError
from gemcut.formats.base import dtype_name
from gemcut.formats.tiles import Layout, Packed
from gemcut.routing import GemmDispatch
from gemcut.routing.policy import Policy

FLOATS = ("bfloat16", "float16", "float32")
_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Weight:
    """An N x K quantised weight. Make one with `Weight.from_float` or `from_torch`.

    Its leaves are the packed buffers that the kernels read. All are integers, so none takes a gradient.
    """

    buffers: dict[str, Array]
    layout: Layout = field(metadata=_STATIC)
    forms: tuple[tuple[str, tuple[int, ...], str], ...] = field(metadata=_STATIC)  # name, shape, dtype
    policy: Policy = field(metadata=_STATIC)

    @classmethod
    def from_float(
        cls,
        weight: ArrayLike,
        format: str,
        group_size: int | None = None,
        symmetric: bool = True,
        *,
        dispatch: GemmDispatch | None = None,
        impl: str = "auto",
    ) -> "Weight":
        """Quantises an outputs x inputs array on the CPU. The arguments are `gemcut.Linear.from_float`'s."""
        policy = Policy.make(dispatch, impl)
        return from_packed(
            formats.pack(quantizers.quantize(_tensor(weight), format, group_size, symmetric)), policy
        )

    @property
    def shape(self) -> tuple[int, int]:
        return self.layout.n, self.layout.k

    @property
    def format(self) -> str:
        return self.layout.format

    def dequantize(self) -> Array:
        """The stored values, as float32 N x K."""
        check_buffers(self)
        return _dequantize(self.layout, *map(self.buffers.get, ("codes", "scales", "row_scales", "order")))

    def __repr__(self) -> str:
        return f"Weight({self.format}, {self.layout.n} x {self.layout.k})"

    def __deepcopy__(self, memo: dict) -> "Weight":
        return replace(self, buffers=dict(self.buffers))  # JAX's arrays never change

    def __reduce__(self) -> tuple:
        """Pickles the plain layout, since the packed one may change between releases."""
        if self.buffers["codes"].ndim > 2:
            rows = zip(*self.buffers.values(), strict=True)
            return _stack, tuple(
                replace(self, buffers=dict(zip(self.buffers, row, strict=True))) for row in rows
            )
        check_buffers(self)
        tensors: Any = {name: torch.from_numpy(np.array(buffer)) for name, buffer in self.buffers.items()}
        plain = state.to_state(formats.unpack(Packed(self.layout, **tensors)))
        return _restore, (safetensors.torch.save(plain), self.policy.as_dict())


def from_torch(layer: Linear) -> tuple[Weight, Array | None]:
    """A copy of a layer's weight, with its levers, and of its bias."""
    if not isinstance(layer, Linear):
        raise ArgumentError(f"from_torch takes a quantised gemcut.Linear, not {type(layer).__name__}")
    if layer.codes.is_meta:
        raise ArgumentError("the layer is on the meta device and has no values; load it first")
    bias = None
    if layer.bias is not None:
        dtype = dtype_name(layer.bias.dtype)
        bias = jnp.array(layer.bias.detach().float().cpu().numpy(), dtype)
    return from_packed(layer.packed, layer.policy), bias


def from_packed(packed: Packed, policy: Policy) -> Weight:
    with jax.ensure_compile_time_eval():
        buffers = {name: jnp.array(tensor.cpu().numpy()) for name, tensor in packed.tensors().items()}
    return Weight(buffers, packed.layout, _forms(buffers), policy)


def check_buffers(weight: Weight) -> None:
    """A tree map can do anything to the leaves, and the kernels trust their sizes."""
    if (found := _forms(weight.buffers)) != weight.forms:
        raise ArgumentError(
            f"the buffers of {weight} should be {weight.forms}, not {found}; keep it out of casts and "
            "optimisers, and give stacked weights to jax.vmap or jax.lax.scan"
        )


def _forms(buffers: Mapping[str, Any]) -> tuple:
    return tuple(
        (name, np.shape(leaf), str(getattr(leaf, "dtype", None))) for name, leaf in sorted(buffers.items())
    )


_dequantize = jax.jit(unpack.dequantize, static_argnums=0)


def _tensor(array: Any) -> torch.Tensor:
    if isinstance(array, jax.core.Tracer):
        raise ArgumentError("quantising needs the weight's values; do it outside jit, vmap and grad")
    if not isinstance(array, Array | np.ndarray) or array.dtype.name not in (*FLOATS, "float64"):
        kind = getattr(array, "dtype", type(array).__name__)
        raise ArgumentError(f"the weight must be a JAX or NumPy array of 16- to 64-bit floats, not {kind}")
    values = np.array(array, array.dtype.name, order="C")
    return torch.from_numpy(values.view(f"i{values.itemsize}")).view(getattr(torch, values.dtype.name))


# Pickles name these two.
def _restore(saved: bytes, policy: dict[str, Any]) -> Weight:
    return from_packed(
        formats.pack(state.from_state(safetensors.torch.load(saved))), Policy.from_dict(policy)
    )


def _stack(*weights: Weight) -> Weight:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *weights)
