"""Holds the kernels for experts to their references, before their first use on an untested GPU."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from gemcut import formats
from gemcut.backend.torch.ops.experts import native
from gemcut.backend.torch.ops.experts.router import Router, Selection, choose_reference, score_reference
from gemcut.backend.torch.ops.experts.stack import Activation, Biases, Stack, Weights, multiply_in_turn
from gemcut.backend.torch.ops.experts.stacking import pack_stacks
from gemcut.errors import CoreError

_EXPERTS, _HIDDEN, _WIDTH = 4, 704, 80
_TOLERANCE = 2e-2


@cache
def check_experts(format: str, dtype: torch.dtype, device: torch.device) -> None:
    generator = torch.Generator().manual_seed(0)

    def read(expert: int) -> list[formats.QuantizedWeight]:
        shapes = (_WIDTH, _HIDDEN), (_WIDTH, _HIDDEN), (_HIDDEN, _WIDTH)
        return [formats.random(shape, format, None, True, dtype, generator) for shape in shapes]

    packs = pack_stacks(read, _EXPERTS)

    def on(place: torch.device | str) -> Weights:
        gate, up, down = (Stack(packed.map(lambda buffer: buffer.to(place))) for packed in packs)
        return Weights(gate, up, down, Activation())

    weights, reference = on(device), on("cpu")
    kernels = native.NativeExperts(weights)
    for kernel, tokens in ((kernels.by_token, 3), (kernels.grouped, 30), (kernels.grouped, 150)):
        x = _normal(generator, tokens, _HIDDEN).to(dtype)
        routing, ids = _normal(generator, tokens, _EXPERTS).softmax(1).topk(2)
        found = kernel(Biases(), x.to(device), ids.to(device), routing.to(device))
        assert isinstance(found, Tensor)
        expected = multiply_in_turn(reference, Biases(), x.float(), ids, routing)
        _judge(kernel, found, expected, device)


@cache
def check_router(dtype: torch.dtype, device: torch.device) -> None:
    generator = torch.Generator().manual_seed(0)
    x, weight = (_normal(generator, rows, _HIDDEN).div(5).to(dtype) for rows in (5, 40))

    def spread(ids: Tensor, routing: Tensor) -> Tensor:
        return routing.new_zeros(len(x), len(weight)).scatter_(1, ids.clamp(0, len(weight) - 1), routing)

    found = native.choose(native.score(Router(Selection(4), weight.to(device)), x.to(device)))
    expected = choose_reference(score_reference(Router(Selection(4), weight), x))
    _judge(native.choose, spread(*found), spread(*expected), device)


def _normal(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32)


def _judge(kernel: Callable, found: Tensor, expected: Tensor, device: torch.device) -> None:
    error = ((found.float().cpu() - expected).norm(dim=1) / expected.norm(dim=1)).max()
    if not error < _TOLERANCE:
        raise CoreError(
            f"the kernel `{kernel.__name__}` for experts is wrong on {torch.cuda.get_device_name(device)} "
            f'(relative error {error:.2g}); please report it. impl="eager" does without the kernels'
        )
