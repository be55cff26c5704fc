"""Tensor parallelism for stacked experts: each rank holds a part of every expert's width."""

from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from gemcut import formats
from gemcut.backend.torch.experts import Experts
from gemcut.backend.torch.ops.experts.stacking import Unstackable, check_alike, pack_stacks
from gemcut.formats import QuantizedWeight
from gemcut.formats.tiles import ceil_div
from gemcut.formats.window import Window, length
from gemcut.models.parallel import ranks

_GRAINS = (16, 32, 64, 128)  # the ranks' parts start on multiples of the first of these that suits the format


def cut_down(experts: Experts) -> bool:
    """Keeps this rank's part. If no cut suits the format, every rank returns False and changes nothing."""
    first = experts.quantized(0)
    choices = ([_span(rank, experts.width, grain) for rank in range(ranks.count())] for grain in _GRAINS)
    spans = next((spans for spans in choices if all(_suits(first, span) for span in spans)), None)
    if spans is None:
        return False
    span = spans[dist.get_rank()]
    experts.set_packed(pack_stacks(lambda expert: _cut(experts.quantized(expert), span), len(experts)))
    for key in ("gate_bias", "up_bias"):
        if (bias := getattr(experts, key)) is not None:
            setattr(experts, key, nn.Parameter(bias.detach()[:, span].contiguous(), bias.requires_grad))
    if dist.get_rank() > 0:
        experts.register_parameter("down_bias", None)  # the sum must hold it once
    return True


def connect(experts: Experts) -> None:
    experts.register_forward_pre_hook(_share_inputs)
    experts.register_forward_hook(_sum_outputs)


def _share_inputs(experts: Experts, args: tuple[Tensor, ...]) -> tuple[Any, ...]:
    """Each rank computes a part of the gradient of x, and of the routing weights too."""
    return tuple(ranks.Shared.apply(tensor) if tensor.requires_grad else tensor for tensor in args)


def _sum_outputs(experts: Experts, args: tuple[Tensor, ...], y: Tensor) -> Tensor:
    return ranks.Sum.apply(y)


def _span(rank: int, width: int, grain: int) -> slice:
    units = ranks.span_of(rank, ceil_div(width, grain))
    return slice(units.start * grain, min(units.stop * grain, width))


def _cut(weights: list[QuantizedWeight], span: slice) -> list[QuantizedWeight]:
    *inner, down = weights
    hidden = slice(0, down.shape[0])
    return [*(weight.cut(Window(span, hidden)) for weight in inner), down.cut(Window(hidden, span))]


def _suits(weights: list[QuantizedWeight], span: slice) -> bool:
    if not length(span):
        return False
    parts = _cut(weights, span)
    try:
        check_alike([[formats.pack(part) for part in parts]])
    except Unstackable:
        return False
    return parts[0].shape[0] == parts[-1].shape[1] == length(span)
