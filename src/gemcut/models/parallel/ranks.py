"""The processes that share a model, and what they send each other.

Between sharded layers every rank holds the same activations and computes the same loss. So a sum over
ranks passes its gradient back unchanged, and an input that all ranks use has its gradients summed.
"""

import atexit
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from gemcut.errors import ArgumentError
from gemcut.models.parallel.placement import DeviceLike, choose_device

# Set by torchrun, Open MPI and MPICH. SLURM_LOCALID is left out, since all of a task's processes inherit it.
_LOCAL_RANKS = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID")


def join(device: DeviceLike | None) -> torch.device:
    """Starts the default process group unless the caller has, and returns this rank's device."""
    if not dist.is_available():
        raise ArgumentError("tp_plan needs torch.distributed, which this build of torch lacks")
    if not dist.is_initialized() and not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        raise ArgumentError(
            "tp_plan needs one process for each GPU; start the script with `torchrun --nproc-per-node N`, "
            'or use device_map="auto" in a single process'
        )
    gpus = torch.cuda.device_count()
    if gpus and str(device) in ("None", "cuda"):
        device = own_gpu(gpus)
    chosen = choose_device(device)
    if chosen.type == "cuda":
        torch.cuda.set_device(chosen)
    if not dist.is_initialized():
        has_own_gpu = chosen.type == "cuda" and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) <= gpus
        dist.init_process_group("nccl" if has_own_gpu else "gloo")  # NCCL refuses ranks that share a GPU
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    return chosen


def own_gpu(gpus: int) -> int:
    """This rank's GPU: by its local rank, or else the one that the caller selected, or else by its rank."""
    if name := next((name for name in _LOCAL_RANKS if name in os.environ), None):
        return int(os.environ[name]) % gpus
    if torch.cuda.is_initialized() and (torch.cuda.current_device() or dist.is_initialized()):
        return torch.cuda.current_device()
    return (dist.get_rank() if dist.is_initialized() else int(os.environ["RANK"])) % gpus


def count() -> int:
    return dist.get_world_size()


def span_of(rank: int, size: int) -> slice:
    return slice(rank * size // count(), (rank + 1) * size // count())


def summed(part: Tensor) -> Tensor:
    """An all-reduce, accumulated in float32."""
    total = part.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    dist.all_reduce(total)
    return total.to(part.dtype)


def agree_on_random_state(device: torch.device) -> None:
    """Broadcasts rank 0's random state, so that all ranks sample the same tokens."""
    generator = (
        torch.default_generator if device.type == "cpu" else torch.cuda.default_generators[device.index]
    )
    state = generator.get_state().to(device)
    dist.broadcast(state, 0)
    generator.set_state(state.cpu())


class Shared(torch.autograd.Function):
    """The identity, whose backward is an all-reduce: each rank computes a part of this input's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return summed(grad)


class Sum(torch.autograd.Function):
    """An all-reduce, whose backward is the identity."""

    @staticmethod
    def forward(ctx: Any, part: Tensor) -> Tensor:
        return summed(part)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


class Gather(torch.autograd.Function):
    """An all-gather along the last axis, which has `size` values in all."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, size: int) -> Tensor:
        spans = [span_of(rank, size) for rank in range(count())]
        widths = [span.stop - span.start for span in spans]
        ctx.span = spans[dist.get_rank()]
        part = pad(part, (0, max(widths) - part.shape[-1])).contiguous()  # gloo gathers only equal parts
        parts = [torch.empty_like(part) for _ in widths]
        dist.all_gather(parts, part)
        return torch.cat([part[..., :width] for part, width in zip(parts, widths, strict=True)], -1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad[..., ctx.span], None
