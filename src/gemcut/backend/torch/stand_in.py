"""`layer.weight`, for code that asks a linear layer for its dtype, device or shape."""

from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from gemcut.backend.routes import warn_once
from gemcut.errors import ArgumentError

if TYPE_CHECKING:
    from gemcut.backend.torch.linear import Linear


def refuse_write() -> NoReturn:
    raise ArgumentError(
        "a quantised weight cannot be changed in place or tied to another; make that change in the "
        "unquantised model, or in `layer.dequantize()`, and quantise the result. To merge an adapter, call "
        "merge_and_unload"
    )


class WeightStandIn(Tensor):
    """Holds no values. Computing with it expands the weight, with a warning; writing to it raises."""

    layer: "Linear"
    _is_hf_initialized = True  # transformers' initialisers pass over it
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, layer: "Linear") -> "WeightStandIn":
        shape = layer.out_features, layer.in_features
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=layer.dtype, device=layer.codes.device)
        self.layer = layer
        return self

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, values: Tensor) -> None:
        refuse_write()

    def __setitem__(self, index: Any, values: Any) -> NoReturn:
        refuse_write()  # torch would take a slice first, and write to that copy

    def __repr__(self) -> str:  # type: ignore[override]
        return (
            f"<{self.layer.format} weight of shape {list(self.shape)}; layer.dequantize() gives its values>"
        )

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if op is torch.ops.aten.detach.default:
            return cls(args[0].layer)
        given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
        written = [
            given.get(argument.name)
            for argument in op._schema.arguments
            if argument.alias_info and argument.alias_info.is_write
        ]
        if any(isinstance(tensor, cls) for tensor in tree_leaves(written)):  # some operators take lists
            refuse_write()
        warn_once(
            "code computes with a quantised layer's `.weight`, which expands it at every use; "
            "even a slice of it is a copy, and changing that does not change the layer"
        )
        args, kwargs = tree_map_only(
            cls, lambda one: one.layer.quantized().dequantize(one.dtype), (args, kwargs)
        )
        return op(*args, **kwargs)
