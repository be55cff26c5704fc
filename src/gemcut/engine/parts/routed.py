"""Experts whose router reads another input than they do."""

from torch import Tensor, nn

from gemcut.backend.torch.experts import Experts
from gemcut.engine.parts.base import Binding, Part
from gemcut.engine.parts.mixture import Router


class RoutedExperts(Part):
    def __init__(self, router: Router, experts: nn.Module, scales: Tensor) -> None:
        self.router, self._module, self._scales = router, experts, scales

    def attach(self, binding: Binding) -> None:
        self._binding = binding

    def launches_torch(self, rows: int) -> bool:
        return True

    def __call__(self, routed: Tensor, x: Tensor) -> Tensor:
        ids, weights = self.router(routed)
        weights = weights * self._scales[ids]
        if not isinstance(self._module, Experts):
            weights = weights.to(x.dtype)
        return self._binding.call(self._module, x, ids, weights).to(x.dtype)
