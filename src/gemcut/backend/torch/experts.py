"""A block's experts as one module."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import asdict, replace
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from gemcut import formats, quantizers
from gemcut.backend.torch import state, wrappers
from gemcut.backend.torch.linear import BEFORE_TRAINING, Linear
from gemcut.backend.torch.op import is_traced
from gemcut.backend.torch.ops.experts import Activation, Biases, Stack, Weights, multiply, op
from gemcut.backend.torch.ops.experts.stacking import Gate, Unstackable, pack_stacks, split_gate
from gemcut.errors import ArgumentError
from gemcut.formats import QuantizedWeight
from gemcut.formats.base import FLOATS, expect, expect_finite
from gemcut.formats.tiles import Packed
from gemcut.routing.levers import GemmDispatch
from gemcut.routing.policy import Policy
from gemcut.routing.rules import check_activations

NAMES = ("gate_proj", "up_proj", "down_proj")
_INDEX_TYPES = (torch.int32, torch.int64)


class Experts(nn.Module):
    """Each token through the experts that it chose, and their weighted sum. Make one with `from_float`.

    The weights are frozen; gradients reach x, the routing weights and the biases. Casting the module changes
    its biases and never its scales.
    """

    _is_hf_initialized = True  # or transformers would try to give the weights random values
    PACKED_BUFFERS = op.BUFFERS
    policy = Policy()

    def __init__(
        self,
        stacks: Sequence[Packed],
        activation: Activation,
        biases: Sequence[Tensor | None] = (),
        *,
        names: Sequence[str] = NAMES,
        dtype: torch.dtype = torch.bfloat16,
        name: str = "",
    ) -> None:
        """`stacks`, `biases` and `names` are of the gate, up and down; without a gate, of the last two."""
        super().__init__()
        if not isinstance(activation, Activation):
            raise ArgumentError("make experts with gemcut.Experts.from_float(gate_up, down, format)")
        self.name, self.dtype, self.activation = name, dtype, activation
        self.names = tuple(names[-len(stacks) :])
        self.set_packed(stacks)
        for key, bias in zip(op.BIASES, [*[None] * (len(op.BIASES) - len(biases)), *biases], strict=True):
            if bias is not None:
                kept = bias.dtype if bias.dtype in FLOATS else torch.float32
                values = bias.detach().to(self.device, kept, copy=True, memory_format=torch.contiguous_format)
                bias = nn.Parameter(values, bias.requires_grad)
            self.register_parameter(key, bias)

    @classmethod
    def from_float(
        cls,
        gate_up: Tensor,
        down: Tensor,
        format: str,
        group_size: int | None = None,
        symmetric: bool = True,
        *,
        gate: Gate = "joined",
        transposed: bool = False,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        activation: str = "silu",
        limit: float = math.inf,
        offset: float = 0.0,
        alpha: float = 1.0,
        activations: str | None = None,
        dispatch: GemmDispatch | None = None,
        impl: str = "auto",
        strict: bool = False,
        name: str = "",
    ) -> Self:
        """Quantises [experts, 2 * width, hidden] and [experts, hidden, width], each expert by itself.

        An expert computes `down(activation(min(gate, limit)) * (clamp(up, -limit, limit) + offset))`.

        Args:
            gate: "joined" if the gate's rows come first, "interleaved" if they alternate with up's, and None
                if `gate_up` is the up projection alone, to which the activation then applies.
            transposed: Whether both stacks are [experts, inputs, outputs].
            activation: "silu", which is `x * sigmoid(alpha * x)`, "gelu", "gelu_tanh" or "relu2".
            activations: "fp8" asks for W4A8, as in `gemcut.load`.
            format, group_size, symmetric, dispatch, impl, strict, name: As for `Linear.from_float`.
        """
        if not isinstance(name, str):
            raise ArgumentError(f"`name` is a module's path, such as 'mlp.experts', not {name!r:.80}")
        policy = Policy.make(dispatch, impl, strict, activations)
        check_activations(policy, [formats.kind_of(format).format])
        function = Activation(activation, limit, offset, alpha).checked()  # type: ignore[arg-type]
        *inner, down = matrices = _checked_matrices(gate_up, down, gate, transposed)
        biases: list[Tensor | None] = [None] * len(inner)
        if gate_up_bias is not None:
            _check_bias("gate_up_bias", gate_up_bias, (len(down), len(inner) * down.shape[2]))
            biases = [*split_gate(gate_up_bias, gate)]
        if down_bias is not None:
            _check_bias("down_bias", down_bias, tuple(down.shape[:2]))

        def read(expert: int) -> list[QuantizedWeight]:
            return quantize_expert([matrix[expert] for matrix in matrices], format, group_size, symmetric)

        dtype = down.dtype if down.dtype in FLOATS else torch.float32
        experts = cls(pack_stacks(read, len(down)), function, [*biases, down_bias], dtype=dtype, name=name)
        experts.set_policy(policy.for_layer(name or "experts"))
        return experts

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """[..., hidden], [..., k], [..., k] -> [..., hidden]. An index that is no expert's adds nothing."""
        biases, shape = self.biases, self._checked_shape(x, ids, weights)
        autocast = (
            torch._C._is_any_autocast_enabled() and not x.is_meta and torch.is_autocast_enabled(x.device.type)
        )
        if autocast:
            x = x.to(torch.get_autocast_dtype(x.device.type))
        inputs = [tensor.reshape(-1, tensor.shape[-1]).contiguous() for tensor in (x, ids, weights)]
        needs_grad = torch.is_grad_enabled() and any(
            tensor is not None and tensor.requires_grad for tensor in (x, weights, *biases)
        )
        if is_traced(x) or needs_grad or autocast:
            buffers = [self._buffers[name] for name in op.BUFFERS]
            return torch.ops.gemcut.experts(*inputs, *biases, *buffers, self.description).view(shape)
        return multiply(self.weights, biases, *inputs).view(shape)

    def dequantize(self) -> tuple[Tensor, Tensor]:
        """In float32, exactly the stored values: `gate_up` with the gate's rows first, and `down`."""
        *inner, down = self.dequantized(torch.float32)
        return torch.cat(inner, 1), down

    def dequantized(self, dtype: torch.dtype) -> list[Tensor]:
        """[experts, outputs, inputs] for each of `names`."""
        experts = ([weight.dequantize(dtype) for weight in self.quantized(e)] for e in range(len(self)))
        return [torch.stack(matrices) for matrices in zip(*experts, strict=True)]

    def quantized(self, expert: int) -> list[QuantizedWeight]:
        return [formats.unpack(stack.expert(expert)) for stack in self.stacks]

    @property
    def weights(self) -> Weights:
        buffers = [self._buffers[name] for name in op.BUFFERS]
        if any(a is not b for a, b in zip(buffers, self._bound, strict=True)):  # something has swapped them
            self._bind(op.assemble(buffers, self.description))
        return self._weights

    @property
    def biases(self) -> Biases:
        return Biases(*[self._parameters[key] for key in op.BIASES])

    @property
    def stacks(self) -> list[Stack]:
        """One for each of `names`."""
        weights = self.weights
        return [stack for stack in (weights.gate, weights.up, weights.down) if stack]

    @property
    def format(self) -> str:
        return self._weights.up.packed.layout.format

    @property
    def device(self) -> torch.device:
        return self.weights.down.packed.codes.device

    def train(self, mode: bool = True) -> Self:
        if mode and (notify := BEFORE_TRAINING.pop(self, None)):
            notify()
        return super().train(mode)

    def set_packed(self, stacks: Sequence[Packed]) -> None:
        *gate, up, down = (Stack(packed, self.policy) for packed in stacks)
        self.num_experts, self.hidden_size, self.width = len(down), up.packed.layout.k, up.packed.layout.n
        self._bind(Weights(next(iter(gate), None), up, down, self.activation))

    def set_policy(self, policy: Policy) -> None:
        self.policy = policy
        self.set_packed([stack.packed for stack in self.stacks])

    def extra_repr(self) -> str:
        sizes = f"experts={len(self)}, hidden_size={self.hidden_size}, width={self.width}"
        return f"{sizes}, format={self.format}, bias={any(bias is not None for bias in self.biases)}"

    # Each expert as layers of its own: `experts[3]["up_proj"]`, or `get_submodule("experts.3.up_proj")`.

    def __len__(self) -> int:
        return self.num_experts

    def __iter__(self) -> Iterator[nn.ModuleDict]:
        return (self[expert] for expert in range(len(self)))

    def __getitem__(self, expert: int) -> nn.ModuleDict:
        expert, layers = range(len(self))[expert], nn.ModuleDict()
        for part, stack, bias in zip(self.names, self.stacks, self.biases[-len(self.names) :], strict=True):
            name, own = f"{self.name}.{expert}.{part}".lstrip("."), None if bias is None else bias[expert]
            layers[part] = _View(stack.expert(expert), own, self, name)
        return layers

    def __getattr__(self, name: str) -> Any:
        return self[int(name)] if name.isdecimal() and int(name) < len(self) else super().__getattr__(name)

    def _bind(self, weights: Weights) -> None:
        wrappers.watch()
        self._weights, self._bound, self.description = weights, op.buffers_of(weights), op.bind(weights)
        for name, buffer in zip(op.BUFFERS, self._bound, strict=True):
            self.register_buffer(name, buffer, persistent=False)

    def _checked_shape(self, x: Tensor, ids: Tensor, weights: Tensor) -> torch.Size:
        device = self._buffers["down_codes"].device  # type: ignore[union-attr]
        for label, tensor, dtypes in (
            ("x", x, FLOATS),
            ("ids", ids, _INDEX_TYPES),
            ("weights", weights, FLOATS),
        ):
            if not isinstance(tensor, Tensor):
                self._refuse(f"take a tensor as {label}, not {type(tensor).__name__}")
            if tensor.dtype not in dtypes:
                self._refuse(f"take {label} in {' or '.join(map(str, dtypes))}, not {tensor.dtype}; cast it")
            if tensor.device != device:
                self._refuse(f"are on {device} and {label} is on {tensor.device}; move one with .to()")
        if x.ndim == 0 or x.shape[-1] != self.hidden_size:
            self._refuse(f"take x of shape (..., {self.hidden_size}), not {tuple(x.shape)}")
        if (
            ids.shape != weights.shape
            or ids.ndim != x.ndim
            or ids.shape[:-1] != x.shape[:-1]
            or not ids.shape[-1]
        ):
            self._refuse(
                f"take ids and weights with a row for each token of x, which is {tuple(x.shape)}; they are "
                f"{tuple(ids.shape)} and {tuple(weights.shape)}"
            )
        for key, outputs in zip(op.BIASES, (self.width, self.width, self.hidden_size), strict=True):
            bias, shape = self._parameters[key], (self.num_experts, outputs)
            if bias is not None and (
                (bias.shape, bias.device, bias.is_contiguous()) != (shape, device, True)
                or bias.dtype not in FLOATS
            ):
                self._refuse(
                    f"need a {key} of {shape} contiguous 16- or 32-bit floats on {device}, "
                    f"not {bias.dtype} of shape {tuple(bias.shape)} on {bias.device}"
                )
        return x.shape

    def _refuse(self, problem: str) -> NoReturn:
        raise ArgumentError(f"the experts {f'{self.name} ' if self.name else ''}{problem}")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def spare_buffers(tensor: Tensor) -> Tensor:
            changed = fn(tensor)  # Module.type() casts integers too
            keep = tensor.is_floating_point() or changed.dtype == tensor.dtype
            return changed if keep else tensor.to(changed.device)

        self.dtype = fn(torch.empty(0, dtype=self.dtype, device=self.device)).dtype
        super()._apply(spare_buffers, recurse)
        self.weights  # noqa: B018 (it lets go of the old buffers)
        return self

    def __deepcopy__(self, memo: dict) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(deepcopy(super().__getstate__() | {"_weights": None, "_bound": None}, memo))
        twin._bind(op.assemble([twin._buffers[name] for name in op.BUFFERS], self.description))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """A pickle outlives the packed layout, so it holds the plain one."""
        values = super().__getstate__()
        for name in ("_weights", "_bound", "description"):
            del values[name]
        return values | {
            "_buffers": {name: buffer for name, buffer in self._buffers.items() if name not in op.BUFFERS},
            "experts": [[*map(state.for_pickle, self.quantized(expert))] for expert in range(len(self))],
            "activation": asdict(self.activation),
            "policy": self.policy.as_dict(),
        }

    def __setstate__(self, values: dict[str, Any]) -> None:
        super().__setstate__({name: value for name, value in values.items() if name != "experts"})
        self.activation, self.policy = Activation(**values["activation"]), Policy.from_dict(values["policy"])
        self.set_packed(pack_stacks(lambda e: [*map(state.from_pickle, values["experts"][e])], len(self)))

    def _save_to_state_dict(self, destination: dict, prefix: str, keep_vars: bool) -> None:
        """Under `<expert>.<projection>.`, as if each were a `Linear`."""
        for expert in range(len(self)):
            for part, weight in zip(self.names, self.quantized(expert), strict=True):
                own = f"{prefix}{expert}.{part}."
                destination.update({own + key: value for key, value in state.to_state(weight).items()})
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
        layers: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, value in given.items():
            layer, _, part = key.rpartition(".")
            layers[layer][part] = value
        found, rest = {}, dict(given)
        for expert, part in ((expert, part) for expert in range(len(self)) for part in self.names):
            layer = f"{prefix}{expert}.{part}"
            used = {key for key in layers[layer] if key.startswith("weight_")}
            try:
                found[expert, part] = state.from_state(layers[layer])
                used = set(state.to_state(found[expert, part]))
            except KeyError as error:
                missing.append(f"{layer}.{error.args[0]}")
            except ArgumentError as error:
                errors.append(f"{layer}: {error}")
            for key in used:
                del rest[f"{layer}.{key}"]
        try:
            if found:
                self._take(found, metadata.get("assign_to_params_buffers", False))
        except Unstackable as error:
            return self._load_unstackable(error, given, prefix, metadata, strict, missing, unexpected, errors)
        except ArgumentError as error:
            errors.append(f"{prefix or 'the experts'}: {error}")
        super()._load_from_state_dict(rest, prefix, metadata, strict, missing, unexpected, errors)

    def _load_unstackable(self, cause: Unstackable, given: dict, prefix: str, *rest: Any) -> None:
        rest[-1].append(f"{prefix or 'the experts'}: one stack cannot hold them, since {cause}")

    def _take(self, found: dict[tuple[int, str], QuantizedWeight], assign: bool) -> None:
        """Those that are not given stay as they are."""
        stacks = self.stacks
        device = next(iter(found.values())).codes.device if assign else self.device

        def one(expert: int, part: str, stack: Stack) -> QuantizedWeight:
            weight = found.get((expert, part)) or formats.unpack(stack.expert(expert))
            if weight.shape != (shape := (stack.packed.layout.n, stack.packed.layout.k)):
                raise ArgumentError(f"the weight of {expert}.{part} is {weight.shape}, not {shape}")
            return weight.to(device)

        pairs = list(zip(self.names, stacks, strict=True))
        packs = pack_stacks(lambda expert: [one(expert, *pair) for pair in pairs], len(self))
        for role, (stack, new) in enumerate(zip(stacks, packs, strict=True)):
            old = stack.packed
            if not assign and replace(old.layout, fits_float16=new.layout.fits_float16) == new.layout:
                # In place, like any other module's, so that captured graphs see the new weights.
                for name, tensor in old.tensors().items():
                    tensor.copy_(getattr(new, name))
                packs[role] = replace(old, layout=new.layout)
        self.set_packed(packs)


class _View(Linear):
    """One expert's projection, over the stack's memory. It is no submodule, and the stack never calls it."""

    def __init__(self, packed: Packed, bias: Tensor | None, experts: Experts, name: str) -> None:
        nn.Module.__init__(self)
        self.name, self.dtype, self.policy = name, experts.dtype, experts.policy
        self.out_features, self.in_features = packed.layout.n, packed.layout.k
        self.set_packed(packed)
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias.detach(), False))

    def _refuse_change(self, *args: Any, **kwargs: Any) -> NoReturn:
        self._refuse("is a view of one expert in a stack; hook or load the `Experts` module that holds it")

    register_forward_hook = register_forward_pre_hook = register_full_backward_hook = _refuse_change
    _take = _refuse_change


def quantize_expert(
    matrices: Sequence[Tensor], format: str, group_size: int | None, symmetric: bool
) -> list[QuantizedWeight]:
    """The gate and up get the same layer scale, if the format has one, since other engines join the two."""
    *inner, down = (matrix.detach().contiguous() for matrix in matrices)
    peak = 0.0
    if inner[1:] and formats.kind_of(format).has_layer_scale and not down.is_meta:
        peak = float(torch.stack([matrix.abs().max() for matrix in inner]).max().nan_to_num(0.0, 0.0))
    weights = [quantizers.quantize(matrix, format, group_size, symmetric, peak) for matrix in inner]
    return [*weights, quantizers.quantize(down, format, group_size, symmetric)]


def _checked_matrices(gate_up: Tensor, down: Tensor, gate: Gate, transposed: bool) -> list[Tensor]:
    """Views of the gate (if any), up and down, each [experts, outputs, inputs]."""
    if gate not in ("joined", "interleaved", None):
        raise ArgumentError(f'`gate` must be "joined", "interleaved" or None, not {gate!r:.80}')
    for label, stack in (("gate_up", gate_up), ("down", down)):
        if not isinstance(stack, Tensor) or stack.dim() != 3 or not stack.numel():
            found = f"of shape {list(stack.shape)}" if isinstance(stack, Tensor) else type(stack).__name__
            raise ArgumentError(f"`{label}` must be a tensor with a matrix for each expert, not {found}")
    if gate_up.device != down.device:
        raise ArgumentError(f"`gate_up` is on {gate_up.device} and `down` on {down.device}; move one")
    count, hidden, width = (down.mT if transposed else down).shape
    sizes = [width * (2 if gate else 1), hidden]
    if list(gate_up.shape) != (wanted := [count, *(sizes[::-1] if transposed else sizes)]):
        raise ArgumentError(
            f"beside a `down` of shape {list(down.shape)}, `gate_up` must be {wanted}, not "
            f"{list(gate_up.shape)}; check `gate` and `transposed`"
        )
    return [*split_gate(gate_up.mT if transposed else gate_up, gate), down.mT if transposed else down]


def _check_bias(label: str, bias: Tensor, shape: tuple[int, ...]) -> None:
    expect(label, bias, shape, *FLOATS, torch.float64)
    expect_finite(label, bias)
