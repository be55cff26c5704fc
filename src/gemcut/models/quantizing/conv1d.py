"""GPT-2's Conv1D as a dense layer: unquantised, but routed to gemcut's kernels."""

from torch import Tensor
from transformers.pytorch_utils import Conv1D

from gemcut.backend.torch.dense import Routed
from gemcut.routing.policy import Policy


class DenseConv1D(Routed, Conv1D):
    """Its weight keeps the shape inputs x outputs. If a kernel is to read it, it is transposed in memory."""

    def matrix(self) -> Tensor:
        return self.weight.T

    def set_policy(self, policy: Policy) -> None:
        super().set_policy(policy)
        if self._levered:
            self.weight.data = self.weight.data.T.contiguous().T
