"""The quantised layer."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from typing import Any, NoReturn, Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from gemcut import formats, quantizers
from gemcut.backend.torch import op, state, wrappers
from gemcut.backend.torch.dense import DENSE, DenseLinear, refuse_settings
from gemcut.backend.torch.stand_in import WeightStandIn, refuse_write
from gemcut.errors import ArgumentError
from gemcut.formats import QuantizedWeight
from gemcut.formats.base import FLOATS, expect, expect_finite
from gemcut.formats.tiles import Packed
from gemcut.routing.levers import GemmDispatch
from gemcut.routing.policy import Policy
from gemcut.routing.rules import check_activations

_is_compiling, _is_tracing = torch.compiler.is_compiling, torch._C._is_tracing
_dispatch_modes = torch._C._len_torch_dispatch_stack
_any_autocast = torch._C._is_any_autocast_enabled

# What to call when a layer first enters training mode. Outside the layer, so that pickles omit it.
BEFORE_TRAINING: WeakKeyDictionary[nn.Module, Callable[[], None]] = WeakKeyDictionary()


class Linear(nn.Linear):
    """`y = x W^T + bias` with W quantised and packed. Make one with `from_float`.

    The weight is frozen; gradients reach x and the bias. Casting the layer changes its bias and never
    its scales, and it takes bfloat16, float16 or float32 whatever it was cast to. It is an
    `nn.Linear` because that is what PEFT adapts.
    """

    _is_hf_initialized = True  # or transformers would try to give the weight random values
    PACKED_BUFFERS = op.BUFFERS
    codes: Tensor
    policy = Policy()
    bias: nn.Parameter | None  # type: ignore[assignment]

    def __init__(
        self,
        weight: QuantizedWeight,
        bias: Tensor | None = None,
        *,
        dtype: torch.dtype = torch.bfloat16,
        name: str = "",
    ) -> None:
        nn.Module.__init__(self)
        if not isinstance(weight, QuantizedWeight):
            raise ArgumentError("make a layer with gemcut.Linear.from_float(weight, format)")
        self.name, self.dtype = name, dtype
        self.out_features, self.in_features = weight.shape
        self.set_packed(formats.pack(weight))
        if bias is not None:
            expect("bias", bias, (self.out_features,), *FLOATS, torch.float64)
            expect_finite("bias", bias)
            kept = bias.dtype if bias.dtype in FLOATS else torch.float32
            values = bias.detach().to(self.codes.device, kept, copy=True).contiguous()
            bias = nn.Parameter(values, bias.requires_grad)
        self.register_parameter("bias", bias)

    @classmethod
    def from_float(
        cls,
        weight: Tensor,
        format: str,
        bias: Tensor | None = None,
        group_size: int | None = None,
        symmetric: bool = True,
        *,
        activations: str | None = None,
        dispatch: GemmDispatch | None = None,
        impl: str = "auto",
        strict: bool = False,
        name: str = "",
    ) -> Self:
        """Quantises an outputs x inputs weight to a format such as "int4", on the device that holds it.

        For int4, `group_size` is 32, 64, 128 or -1 (a whole row), by default the largest of the three
        that divides the inputs; `symmetric=False` adds zero points. FP8 has 128 x 128 blocks, or with
        `group_size=-1` a scale per row. "dense" gives an `nn.Linear` that follows the levers.

        `activations`, `dispatch`, `impl` and `strict` are as for `gemcut.load`. Levers know the layer by its
        `name`.
        """
        if not isinstance(name, str):
            raise ArgumentError(f"`name` is a module's path, such as 'mlp.up_proj', not {name!r:.80}")
        policy = Policy.make(dispatch, impl, strict, activations).for_layer(name)
        if format == DENSE:
            check_activations(policy, [DENSE])
            refuse_settings(group_size, None if symmetric else False)
            return DenseLinear.from_float(weight, bias, policy)  # type: ignore[return-value]
        quantized = quantizers.quantize(weight, format, group_size, symmetric)
        check_activations(policy, [quantized.format])
        layer = cls(
            quantized, bias, dtype=weight.dtype if weight.dtype in FLOATS else torch.float32, name=name
        )
        layer.set_policy(policy)
        return layer

    def forward(self, x: Tensor) -> Tensor:
        bias: Any = self._parameters["bias"]  # nn.Module.__getattr__ is slow enough to matter here
        if (
            _is_compiling()
            or type(x) is not Tensor
            or ((x.requires_grad or (bias is not None and bias.requires_grad)) and torch.is_grad_enabled())
            or _any_autocast()
            or _is_tracing()
            or _dispatch_modes()
            or x.is_meta
        ):
            return self._watched_forward(x, bias)

        if self._buffers["codes"] is not self.matmul.packed.codes:  # something has swapped the buffers
            self.set_packed(self.packed)
        y = self.matmul.repeat(x, bias)
        if y is None:
            self._check(x, bias)
            y = self.matmul(x, bias)
        return y

    def _watched_forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """For autograd, autocast or a tracer. Only a tracer is worth what the operator costs."""
        self._check(x, bias)
        if _any_autocast() and not x.is_meta and torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        if op.is_traced(x) or self._buffers["codes"] is not self.matmul.packed.codes:
            buffers = [self._buffers[name] for name in op.BUFFERS]
            return torch.ops.gemcut.linear(x, bias, *buffers, self.description, False)
        return op.Untraced.apply(x, bias, self.matmul)

    def dequantize(self) -> Tensor:
        """The weight in float32, exactly the stored values."""
        return self.quantized().dequantize()

    def quantized(self) -> QuantizedWeight:
        return formats.unpack(self.packed)

    @property
    def format(self) -> str:
        return self._layout.format

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return WeightStandIn(self)

    @property
    def packed(self) -> Packed:
        buffers: Any = {name: self._buffers[name] for name in op.BUFFERS}
        return Packed(self._layout, **buffers)

    @property
    def reset_parameters(self) -> NoReturn:
        """Absent, so that code which resets every module that can be reset passes over this one."""
        raise AttributeError("reset_parameters")

    def train(self, mode: bool = True) -> Self:
        if mode and (notify := BEFORE_TRAINING.pop(self, None)):
            notify()
        return super().train(mode)

    def set_packed(self, packed: Packed) -> None:
        wrappers.watch()
        self._layout, self.description = packed.layout, op.as_text(packed.layout, self.policy)
        for name in op.BUFFERS:
            self.register_buffer(name, getattr(packed, name), persistent=False)
        self.matmul = op.bind(packed, self.policy)

    def set_policy(self, policy: Policy) -> None:
        self.policy = policy
        self.set_packed(self.packed)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, format={self.format}, bias={self.bias is not None}"

    def _check(self, x: Tensor, bias: Tensor | None) -> None:
        if not isinstance(x, Tensor):
            self._refuse(f"takes a tensor, not {type(x).__name__}")
        if x.dtype not in FLOATS:
            self._refuse(f"takes bfloat16, float16 or float32, not {x.dtype}; cast the input")
        if x.ndim == 0 or x.shape[-1] != self.in_features:
            self._refuse(f"takes inputs of shape (..., {self.in_features}), not {tuple(x.shape)}")
        if x.device != self._buffers["codes"].device:  # type: ignore[union-attr]
            self._refuse(f"is on {self.codes.device} and its input is on {x.device}; move one with .to()")
        wanted = (self.out_features,), x.device, True
        if bias is not None and (
            (bias.shape, bias.device, bias.is_contiguous()) != wanted or bias.dtype not in FLOATS
        ):
            self._refuse(
                f"needs a bias of {self.out_features} contiguous 16- or 32-bit floats on {x.device}, "
                f"not {bias.dtype} of shape {tuple(bias.shape)} on {bias.device}"
            )

    def _refuse(self, problem: str) -> NoReturn:
        raise ArgumentError(
            f"{self.name or 'the layer'} ({self.in_features} -> {self.out_features}) {problem}"
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def spare_buffers(tensor: Tensor) -> Tensor:
            changed = fn(tensor)  # Module.type() casts integers too
            keep = tensor.is_floating_point() or changed.dtype == tensor.dtype
            return changed if keep else tensor.to(changed.device)

        self.dtype = fn(self.codes.new_empty(0, dtype=self.dtype)).dtype
        super()._apply(spare_buffers, recurse)
        if self.codes is not self.matmul.packed.codes:
            self.set_packed(self.packed)
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif not (isinstance(value, WeightStandIn) and value.layer is self):  # PEFT's unload hands it back
            refuse_write()

    def __deepcopy__(self, memo: dict) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(deepcopy(super().__getstate__() | {"matmul": None}, memo))
        twin.set_packed(twin.packed)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """A pickle outlives the packed layout, so it holds the plain one."""
        values = super().__getstate__()
        for name in ("matmul", "_layout", "description"):
            del values[name]
        others = {name: buffer for name, buffer in self._buffers.items() if name not in op.BUFFERS}
        weight = state.for_pickle(self.quantized())
        return values | {"_buffers": others, "weight": weight, "policy": self.policy.as_dict()}

    def __setstate__(self, values: dict[str, Any]) -> None:
        super().__setstate__({name: value for name, value in values.items() if name != "weight"})
        saved = values.get("policy")  # the first release's pickles have none
        self.policy = Policy.from_dict(saved) if saved else Policy.make().for_layer(self.name)
        self.set_packed(formats.pack(state.from_pickle(values["weight"])))

    def _save_to_state_dict(self, destination: dict, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + key: value for key, value in state.to_state(self.quantized()).items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        given: dict,
        prefix: str,
        metadata: dict,
        strict: bool,
        missing: list,
        unexpected: list,
        errors: list,
    ) -> None:
        own = {key.removeprefix(prefix): value for key, value in given.items() if key.startswith(prefix)}
        used = {key for key in own if key.startswith("weight_")}
        try:
            if (
                "weight" in own and "weight_scale" not in own
            ):  # with one, it is FP8 codes in a checkpoint's form
                raise ArgumentError("the state_dict has an unquantised weight; load it before quantising")
            weight = state.from_state(own)
            self._take(weight, metadata.get("assign_to_params_buffers", False))
            used = set(state.to_state(weight))
        except KeyError as error:
            missing.append(prefix + error.args[0])
        except ArgumentError as error:
            errors.append(f"{prefix or 'the layer'}: {error}")
        rest = {prefix + key: value for key, value in own.items() if key not in used}
        super()._load_from_state_dict(rest, prefix, metadata, strict, missing, unexpected, errors)

    def _take(self, weight: QuantizedWeight, assign: bool) -> None:
        old = self.packed
        new = formats.pack(weight if assign else weight.to(self.codes.device))
        if weight.shape != (self.out_features, self.in_features):
            raise ArgumentError(f"the weight is {weight.shape}, not {(self.out_features, self.in_features)}")
        shapes = [{name: tensor.shape for name, tensor in one.tensors().items()} for one in (old, new)]
        if (
            not assign
            and shapes[0] == shapes[1]
            and replace(old.layout, fits_float16=new.layout.fits_float16) == new.layout
        ):
            # In place, like any other module's, so that captured graphs see the new weight.
            for name, tensor in old.tensors().items():
                tensor.copy_(getattr(new, name))
            new = replace(old, layout=new.layout)
        self.set_packed(new)
