"""Which kernel each layer of a model runs, and why."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import nn

from gemcut.backend.torch.linear import Linear
from gemcut.backend.torch.matmul import expanded_dtype, route_for
from gemcut.backend.torch.native import describe
from gemcut.errors import ArgumentError, SlowPathError
from gemcut.formats.tiles import Packed
from gemcut.models.experts import Experts
from gemcut.routing.devices import Device, named_gpu

if TYPE_CHECKING:
    from gemcut.models.decoding.decoder import Loop

_LEFT_ALONE = "_gemcut_left_alone"


@dataclass(frozen=True)
class LayerReport:
    name: str
    format: str
    bytes: int
    kernel: str
    reason: str
    slow: bool = False
    passed_over: tuple[tuple[str, str], ...] = ()
    expanded_bytes: int = 0


@dataclass(frozen=True)
class Explanation:
    """Print it, or read its fields."""

    device: str
    rows: int
    layers: tuple[LayerReport, ...]
    weight_bytes: int  # every parameter, buffer and packed weight
    notes: tuple[str, ...]
    loop: "Loop | None"  # how `generate` decodes a plain batch of `rows`, if the model has one
    last_loop: "Loop | None"  # how its latest call did

    @property
    def expanded_bytes(self) -> int:
        """The copies that the CPU path keeps beside the packed weights, once it has run."""
        return sum(layer.expanded_bytes for layer in self.layers)

    def __str__(self) -> str:
        groups: dict[tuple, dict[tuple, list[LayerReport]]] = defaultdict(lambda: defaultdict(list))
        for layer in self.layers:
            pattern = re.sub(r"(?<![^.])\d+(?![^.])", "*", layer.name) if len(self.layers) > 8 else layer.name
            groups[layer.kernel, layer.reason, layer.slow, layer.passed_over][pattern, layer.format].append(
                layer
            )

        memory = f"weights {_size(self.weight_bytes)}"
        if self.expanded_bytes:
            memory += f", plus {_size(self.expanded_bytes)} of expanded copies"
        lines = [f"{self.device}, {self.rows} row{'s' * (self.rows != 1)}: {memory}"]
        width = max((len(name) for names in groups.values() for name, _ in names), default=0)
        for (kernel, reason, slow, passed_over), names in groups.items():
            lines += ["", f"{kernel}{' (SLOW)' * slow}: {reason}"]
            lines += [f"  not {other}: {objection}" for other, objection in passed_over]
            for (name, format), layers in names.items():
                size = _size(sum(layer.bytes for layer in layers))
                lines.append(f"  {name:{width}}  x{len(layers):<4}{size:>10}  {format}")
        if self.loop:
            lines += ["", f"generate() takes the {self.loop.kind} loop: {self.loop.reason}"]
        if self.last_loop and self.last_loop != self.loop:
            lines.append(f"Its latest call took the {self.last_loop.kind} loop: {self.last_loop.reason}")
        return "\n".join([*lines, *(f"\n{note}" for note in self.notes)])

    __repr__ = __str__


def explain(model: nn.Module, rows: int = 1, gpu: str | None = None) -> Explanation:
    """Says what each layer does with `rows` tokens at once, where it is now or on a GPU such as "a100"."""
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"explain takes a module, not {type(model).__name__}; get one from gemcut.load")
    if not isinstance(rows, int) or rows < 1:
        raise ArgumentError(f"rows is the number of tokens in a call, at least 1, not {rows!r}")
    elsewhere = None if gpu is None else named_gpu(gpu)
    quantized = (module for module in model.modules() if isinstance(module, Linear))
    devices = dict.fromkeys(elsewhere or describe(layer.codes.device) for layer in quantized)
    notes = [
        f"The kernels have never run on {device.name}. Each checks itself there before its first use."
        for device in devices
        if not device.tested
    ]
    if any(isinstance(module, Experts) for module in model.modules()):
        notes.append(
            "Experts run one after another, and each block waits for its router: there is no grouped kernel."
        )
    tensors = [*model.parameters(), *model.buffers()]
    where = elsewhere.name if elsewhere else " and ".join(device.name for device in devices)
    total = sum(tensor.nbytes for tensor in tensors)
    layers = tuple(_layers(model, rows, elsewhere))
    return Explanation(
        where or "No quantised layers", rows, layers, total, tuple(notes), *_loops(model, rows, elsewhere)
    )


def leave_alone(module: nn.Module, reason: str, expected: bool = True) -> None:
    """Records why a module keeps its own weights. Strict mode refuses one that is not `expected`."""
    setattr(module, _LEFT_ALONE, (reason, expected))


def require_fast(model: nn.Module) -> None:
    if slow := [layer for layer in _layers(model, 1, None) if layer.slow]:
        others = f" (and {len(slow) - 1} more layers)" if len(slow) > 1 else ""
        raise SlowPathError(
            f"{slow[0].name}{others} would be slow: {slow[0].reason}. Pass strict=False to accept that"
        )


def _loops(model: nn.Module, rows: int, elsewhere: Device | None) -> "tuple[Loop | None, Loop | None]":
    if not hasattr(model, "generation_config"):  # so that a plain module never waits for transformers
        return None, None
    from gemcut.models.decoding.switch import loops

    return loops(model, rows, elsewhere)


def _layers(model: nn.Module, rows: int, elsewhere: Device | None) -> Iterator[LayerReport]:
    for name, module in model.named_modules():
        name = name or type(module).__name__
        if isinstance(module, Linear):
            yield _quantized(name, module, rows, elsewhere or describe(module.codes.device))
        elif hasattr(module, _LEFT_ALONE) or isinstance(module, nn.Linear):
            yield _unquantized(name, module)


def _quantized(name: str, layer: Linear, rows: int, device: Device) -> LayerReport:
    packed = layer.packed
    layout = packed.layout
    route = route_for(layout, rows, layer.dtype, device)
    copy = layout.n * layout.k * expanded_dtype(layout, layer.dtype).itemsize if route.kernel == "cpu" else 0
    return LayerReport(
        name, _format(packed), packed.nbytes, route.kernel, route.reason, route.slow, route.passed_over, copy
    )


def _unquantized(name: str, module: nn.Module) -> LayerReport:
    reason, expected = getattr(module, _LEFT_ALONE, ("it is not quantised", True))
    weights = list(module.parameters())
    dtype = str(weights[0].dtype if weights else torch.get_default_dtype()).removeprefix("torch.")
    return LayerReport(name, dtype, sum(weight.nbytes for weight in weights), "torch", reason, not expected)


def _format(packed: Packed) -> str:
    layout = packed.layout
    rows, columns = layout.block
    if layout.format == "nvfp4":
        return layout.format
    if columns >= layout.k and (rows == 1 or rows >= layout.n):
        scales = "per row" if rows == 1 else "per tensor"
    else:
        scales = f"groups of {columns}" if rows == 1 else f"{rows} x {columns} blocks"
    extras = ["zero points"] * layout.zeros + ["reordered inputs"] * (packed.order is not None)
    return ", ".join([layout.format, scales, *extras])


def _size(count: int) -> str:
    unit, size = next((pair for pair in (("GB", 1e9), ("MB", 1e6)) if count >= pair[1]), ("kB", 1e3))
    return f"{count / size:.{2 if unit == 'GB' else 1}f} {unit}"
