"""The feed-forward part of a mixture of experts: a router, the experts that it chooses, and shared ones."""

from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor, nn

from gemcut.backend.torch.experts import Experts
from gemcut.backend.torch.ops import experts as ops
from gemcut.backend.torch.ops.elementwise import Norm
from gemcut.backend.torch.ops.fused import HalfNormed
from gemcut.engine.parts.base import Binding, Part, Unsupported
from gemcut.engine.parts.mlp import GatedMlp
from gemcut.engine.parts.projection import Projection
from gemcut.engine.stream import Normed


class Router(Part):
    def __init__(
        self,
        module: Any,
        selection: ops.Selection,
        correction: Tensor | None = None,
        scales: Tensor | None = None,
    ) -> None:
        """`module` has the weight, and a bias if there is one. They are read where they lie."""
        weight, bias = module._parameters.get("weight"), module._parameters.get("bias")
        if weight is None or weight.dim() != 2:
            raise Unsupported(f"its {type(module).__name__} has no plain weight")
        if not all(tensor is None or tensor.is_contiguous() for tensor in (weight, bias)):
            raise Unsupported("its router's weights are not contiguous")
        self.op = ops.Router(selection, weight.detach(), None if bias is None else bias.detach())
        self._correction, self._scales = correction, scales

    def attach(self, binding: Binding) -> None:
        correction, scales = (
            one if one is None else binding.mirror(one) for one in (self._correction, self._scales)
        )
        self.op, self._binding = replace(self.op, correction=correction, scales=scales), binding

    def launches_torch(self, rows: int) -> bool:
        return not ops.takes_kernel(self.op, self._binding.dtype, self._binding.policy)

    def score(self, x: Tensor | HalfNormed) -> ops.Scored:
        return ops.score(self.op, x, self._binding.policy)

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return ops.choose(self.score(x), self._binding.policy)


class Mixture(Part):
    """A few tokens take three launches, the norms on either side included: logits, up and down."""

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
        self._shared_stacks = self._shared_as_one_more()
        # A plain gate is one more row of the router's.
        if gate := self.shared_gate and self.shared_gate.bare_matrices():
            self.router.op, self.shared_gate = replace(self.router.op, shared_gate=gate[0]), None

    def launches_torch(self, rows: int) -> bool:
        return self._stacks is None or self.shared_gate is not None

    def __call__(self, x: Normed) -> "_Scored":
        return _Scored(self, self.router.score(x.half() or x.values()))

    def apart(self, routed: Tensor, x: Tensor) -> "_Scored":
        """For a router that reads another input than the experts do."""
        return _Scored(self, self.router.score(routed)._replace(x=x))

    def finish(self, scored: ops.Scored, residual: Tensor | None = None, norm: Norm | None = None) -> Any:
        """The experts' sum. With a `norm` it is added to `residual`, and the result is `HalfNormed`."""
        x, shared_routing = scored.x, scored.shared_routing
        if self.shared_gate:
            shared_routing = self.shared_gate(x).float().sigmoid()[:, 0]
        shared: Tensor | ops.Weights | None = self._shared_stacks
        if not (
            shared and self._stacks and ops.is_by_token(self._stacks[0], x, self.router.op.selection.top_k)
        ):
            shared = self.shared.of(x) if self.shared else None
        ending = ops.Ending(shared, shared_routing, residual, norm)
        if self._stacks:
            return ops.mix(*self._stacks, scored, ending)
        ids, weights = ops.choose(scored, self._binding.policy)
        return ending.apply(self._binding.call(self._module, x, ids, weights.to(x.dtype)).to(x.dtype))

    def _shared_as_one_more(self) -> ops.Weights | None:
        """The shared expert, if the by-token kernel can run it beside the others."""
        if not self.shared or not self._stacks:
            return None
        inner, outer = self.shared.gate_up.bare_layers(), self.shared.down.bare_layers()
        if not inner or not outer or len(inner) > 2:
            return None
        *gate, up, down = (ops.Stack(layer.packed) for layer in (*inner, *outer))
        activation = ops.Activation(self.shared.activation or "relu2")
        stacks = ops.Weights(gate[0] if gate else None, up, down, activation)
        return stacks if ops.takes_shared(self._stacks[0], stacks, self._binding.dtype) else None


class _Scored(NamedTuple):
    """A mixture whose router has run, and whose experts are deferred."""

    mixture: Mixture
    scored: ops.Scored

    def compute(self) -> Tensor:
        return self.mixture.finish(self.scored)

    def can_add(self) -> bool:
        return True

    def add_to(self, residual: Tensor, norm: Norm) -> HalfNormed:
        return self.mixture.finish(self.scored, residual, norm)
