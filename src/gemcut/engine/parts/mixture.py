"""The feed-forward part of a mixture of experts: a router, the experts that it chooses, and shared ones."""

from typing import Any

from torch import Tensor, nn

from gemcut.backend.torch.experts import Experts
from gemcut.backend.torch.ops import experts as ops
from gemcut.engine.parts.base import Binding, Part, Unsupported
from gemcut.engine.parts.mlp import GatedMlp
from gemcut.engine.parts.projection import Projection
from gemcut.engine.stream import Normed


class Router(Part):
    def __init__(self, module: Any, selection: ops.Selection, correction: Tensor | None = None) -> None:
        """`module` has the weight, and a bias if there is one. They are read where they lie."""
        weight, bias = module._parameters.get("weight"), module._parameters.get("bias")
        if weight is None or weight.dim() != 2:
            raise Unsupported(f"its {type(module).__name__} has no plain weight")
        tensors: list[Any] = [
            tensor if tensor is None else tensor.detach() for tensor in (weight, bias, correction)
        ]
        if not all(tensor is None or tensor.is_contiguous() for tensor in tensors):
            raise Unsupported("its router's weights are not contiguous")
        self.op = ops.Router(selection, *tensors)

    def attach(self, binding: Binding) -> None:
        self._policy = binding.policy
        self._has_kernel = ops.takes_kernel(self.op, binding.dtype, binding.policy)

    def launches_torch(self, rows: int) -> bool:
        return not self._has_kernel

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return ops.route(self.op, x, self._policy)


class Mixture(Part):
    def __init__(
        self,
        router: Router,
        experts: nn.Module,
        shared: GatedMlp | None = None,
        shared_gate: nn.Module | None = None,
    ) -> None:
        """Every token also takes the `shared` expert, times the sigmoid of `shared_gate` if there is one."""
        self.router, self._module, self.shared = router, experts, shared
        self.shared_gate = None if shared_gate is None else Projection(shared_gate)

    def attach(self, binding: Binding) -> None:
        module, self._binding = self._module, binding
        self._stacks = (module.weights, module.biases) if isinstance(module, Experts) else None

    def launches_torch(self, rows: int) -> bool:
        return self._stacks is None or self.shared is not None  # a shared expert is added by torch

    def __call__(self, x: Normed) -> Tensor:
        values = x.values()
        ids, weights = self.router(values)
        if self._stacks:
            y = ops.multiply(*self._stacks, values, ids, weights)
        else:
            y = self._binding.call(self._module, values, ids, weights.to(values.dtype)).to(values.dtype)
        if self.shared is None:
            return y
        shared = self.shared.of(values)
        return y + (shared if self.shared_gate is None else shared * self.shared_gate(values).sigmoid())
