"""GPT-2's linear layer as a dense one."""

from torch import Tensor
from transformers.pytorch_utils import Conv1D

from gemcut.backend.torch.dense import Routed
from gemcut.routing.policy import Policy


class DenseConv1D(Routed, Conv1D):
    """Its weight is still inputs x outputs. For a lever it lies transposed in memory, as kernels read it."""

    def matrix(self) -> Tensor:
        return self.weight.T

    def set_policy(self, policy: Policy) -> None:
        super().set_policy(policy)
        if self._levered:
            self.weight.data = self.weight.data.T.contiguous().T
