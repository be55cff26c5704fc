"""Linear layers that take the same input: packed in any format, plain, or with LoRA."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gemcut.backend.torch.dense import DenseLinear
from gemcut.backend.torch.dispatch import device_for
from gemcut.backend.torch.linear import Linear
from gemcut.backend.torch.matmul import Matmul
from gemcut.backend.torch.ops import elementwise, fused, joining, lora
from gemcut.backend.torch.ops.native import Fp8Rows
from gemcut.backend.torch.ops.plain import PlainWeights, can_decode
from gemcut.backend.torch.ops.spreading import spread
from gemcut.engine.parts import adapters
from gemcut.engine.parts.base import Binding, Part, Unsupported
from gemcut.formats.base import dtype_name
from gemcut.formats.tiles import STRIP, TILE
from gemcut.routing import methods
from gemcut.routing.crossovers import FUSED_FP8_ROWS, FUSED_ROWS
from gemcut.routing.methods import DENSE, Problem
from gemcut.routing.rules import Route, is_levered, row_class


def linear_layer(module: Any) -> nn.Linear | None:
    """The module if it is a linear layer, or the one inside a wrapper of PEFT's."""
    for name in ("base_layer", "original_module"):
        if inner := module._modules.get(name):
            return linear_layer(inner)
    return module if isinstance(module, nn.Linear) else None


class Projection(Part):
    """Packed layers that are alike become one matmul, and so do plain ones for a few rows.

    Others are run one by one, and their results joined.
    """

    spreads = False  # whether it starts beside a small kernel; see ops/spreading.py
    follows_small_matmul = False  # which holds every SM, so that it need not spread

    def __init__(self, *modules: nn.Module) -> None:
        layers = [linear_layer(module) for module in modules]
        found = [layer for layer in layers if layer is not None]
        if len(found) < len(modules):
            raise Unsupported(f"it has a {type(modules[layers.index(None)]).__name__} for a linear layer")
        self._modules = modules
        self.has_plain_layers = any(_is_plain(module) for module in modules)
        self.inputs, self.outputs = found[0].in_features, sum(layer.out_features for layer in found)

    def attach(self, binding: Binding) -> None:
        self._binding, self._weights = binding, _as_one_matmul(self._modules, binding)
        if self._weights and self.spreads:
            self._weights = spread(self._weights)
        self._routes: dict[int, Route] = {}  # by row class, since every new size of step asks for them
        self._plain = None if self._weights else _as_plain_matrices(self._modules, binding)
        self._apart = []
        if self._weights is None and len(self._modules) > 1:
            self._apart = [Projection(module) for module in self._modules]
            for part in self._apart:
                part.attach(binding)
        # One row's route is the decode kernel unless a lever or the model's own declaration says otherwise.
        decodes = self._weights and (binding.device.type == "cpu" or self._route(1).method is methods.DECODE)
        self._decodable = self._weights if decodes else self._plain

    def fusable(self, rows: int, gated: bool = False) -> fused.Decodable | None:
        """Its weights, if the decode kernel's epilogue can serve it."""
        fits = self._plain or self.outputs % (STRIP << gated) == 0  # a packed weight needs whole strips
        return self._decodable if rows <= FUSED_ROWS and fits else None

    def bare_layers(self) -> tuple[Matmul, ...]:
        """Its packed layers, if they are all that it computes."""
        weights = self._weights
        is_bare = weights and self._decodable and weights.bias is None and not weights.adapters
        return weights.layers if weights and is_bare else ()

    def bare_matrices(self) -> tuple[Tensor, ...]:
        """The same for plain ones."""
        return self._plain.matrices if self._plain and self._plain.bias is None else ()

    def launches_torch(self, rows: int) -> bool:
        if self._weights is None:
            return not self.fusable(rows)
        return self._route(rows).method not in methods.CORE_MATMULS

    def takes_fp8(self, rows: int) -> bool:
        """Whether it would round x to FP8 by tiles, which the kernel that writes x can do in its place."""
        weights = self._weights
        if rows < FUSED_FP8_ROWS or not weights or weights.adapters or self.inputs % TILE:
            return False
        route = self._route(rows)
        return route.method is methods.W8A8 and not route.options and weights.matmul.native.takes_x_as_is

    def __call__(self, x: Tensor | Fp8Rows, gate: elementwise.Activation | None = None) -> Tensor:
        if isinstance(x, Fp8Rows):
            assert self._weights is not None
            y = self._weights.matmul.native.w8a8_of(x, self._weights.bias)
        elif weights := self.fusable(len(x), bool(gate)):
            return fused.multiply(weights, x, gate)
        elif self._weights:
            y = fused.multiply_by_route(self._weights, x)
        elif self._apart:
            y = torch.cat([part(x) for part in self._apart], 1)
        else:
            y = self._binding.call(self._modules[0], x).to(x.dtype).contiguous()
        return elementwise.gate(y, gate) if gate else y

    def _route(self, rows: int) -> Route:
        assert self._weights is not None
        if (rows := row_class(rows)) not in self._routes:
            matmul, binding = self._weights.matmul, self._binding
            self._routes[rows] = matmul.route(rows, binding.dtype, device_for(binding.device, matmul.policy))
        return self._routes[rows]


def _as_one_matmul(modules: Sequence[nn.Module], binding: Binding) -> fused.Weights | None:
    bases, adapted = zip(*map(adapters.unwrap, modules), strict=True)
    layers = [layer for layer in bases if type(layer) is Linear]
    if len(layers) < len(modules):
        return None
    inputs, outputs = layers[0].in_features, tuple(layer.out_features for layer in layers)
    if any(adapted) and not lora.can_adapt(inputs, outputs):
        return None
    for layer in layers:
        if layer.codes is not layer.matmul.packed.codes:  # something has swapped its buffers
            layer.set_packed(layer.packed)
    if len(layers) == 1:
        matmul = layers[0].matmul
    elif joining.can_join(layers) and not any(is_levered(layer.format, layer.policy) for layer in layers):
        matmul = Matmul(joining.join(layers), layers[0].policy)
    else:
        return None

    stacked = adapters.stack(adapted, inputs, outputs, binding) if any(adapted) else None
    return fused.Weights(
        matmul, tuple(layer.matmul for layer in layers), _joined_bias(layers, binding), stacked
    )


def _as_plain_matrices(modules: Sequence[nn.Module], binding: Binding) -> PlainWeights | None:
    bases, adapted = zip(*map(adapters.unwrap, modules), strict=True)
    if any(adapted) or not all(map(_is_plain, bases)):
        return None
    matrices, policy = [layer.weight.detach() for layer in bases], binding.policy
    if binding.device.type == "cuda":
        problem = Problem(DENSE, 1, 1, 1, dtype_name(binding.dtype))
        if methods.DECODE_PLAIN.objection(problem, device_for(binding.device, policy), policy):
            return None
    return (
        PlainWeights(tuple(matrices), _joined_bias(bases, binding))
        if can_decode(matrices, binding.dtype)
        else None
    )


def _is_plain(layer: nn.Module) -> bool:
    """A subclass of torch's layer or tensor may compute anything, and a lever names another kernel."""
    is_torchs = type(layer) is nn.Linear or (
        type(layer) is DenseLinear and not is_levered(DENSE, layer.policy)
    )
    return is_torchs and type(layer.weight) in (nn.Parameter, Tensor)


def _joined_bias(layers: Sequence[nn.Linear], binding: Binding) -> Tensor | None:
    if all(layer.bias is None for layer in layers):
        return None
    outputs = [layer.out_features for layer in layers]
    bias = binding.zeros(sum(outputs))
    for layer, place in zip(layers, bias.split(outputs), strict=True):
        if layer.bias is not None:
            binding.mirror(layer.bias, place)
    return bias
