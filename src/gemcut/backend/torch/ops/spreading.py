"""The decode kernel, for a matmul that starts beside a kernel of few blocks.

It leaves half of each SM's shared memory to the next launch. On a GPU that is almost idle two of its own
blocks may then land on one SM, where they take twice as long. Asking for a little over half rules that out.
"""

from dataclasses import dataclass

from torch import Tensor

from gemcut.backend.torch.matmul import Matmul
from gemcut.backend.torch.ops import fused
from gemcut.backend.torch.ops.native import TYPE_CODES, limits
from gemcut.core import abi


def spread(weights: fused.Weights) -> fused.Weights:
    """With a `Matmul` of its own, so that the layers' other users never see its schedules."""
    if weights.adapters:  # whose own kernel comes just before
        return weights
    return _SpreadWeights(
        Matmul(weights.matmul.packed, weights.matmul.policy), weights.layers, weights.bias, None
    )


@dataclass(frozen=True)
class _SpreadWeights(fused.Weights):
    def decode_into(self, y: Tensor, x: Tensor, fusion: abi.Fusion) -> None:
        native = self.matmul.native
        call = abi.Matmul(weight=native.struct, fusion=fusion, m=len(x), type=TYPE_CODES[x.dtype])
        schedule, (sms, shared_bytes) = abi.Schedule(), limits(native.index)
        status = native.core.decode_schedule(
            call, sms, shared_bytes, native.core.architecture(native.index), schedule
        )
        if status == 0 and schedule.clusters * schedule.split <= sms:
            schedule.reserved = max(schedule.reserved, shared_bytes // 2)
            native.schedule = schedule
        try:
            super().decode_into(y, x, fusion)
        finally:
            native.schedule = abi.Schedule()
