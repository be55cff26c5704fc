"""What `explain` found, as fields, as text and as JSON."""

import re
from collections import defaultdict
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gemcut.models.generation.choice import Loop

_MOST_LISTED_APART = 8
_INDEX = re.compile(r"(?<![^.])\d+(?![^.])|(?<=expert_)\d+")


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
    family: str | None = None
    launches: tuple[str, ...] = ()  # gemcut's `__global__` functions, as a profiler shows them


@dataclass(frozen=True)
class Explanation:
    """Print it, or read its fields."""

    device: str
    rows: int
    layers: tuple[LayerReport, ...]
    weight_bytes: int  # every parameter, buffer and packed weight
    notes: tuple[str, ...]
    loop: "Loop | None"  # how `generate` decodes a plain batch, if the model has one
    last_loop: "Loop | None"  # how its latest call did
    memory_bytes: tuple[int, ...] = ()  # of the GPU, in each size that it comes in
    without_fp4_kernel: tuple[str, ...] = ()  # layers that a lever sends to W4A4, which the GPU cannot run

    @property
    def expanded_bytes(self) -> int:
        """The copies that the CPU path keeps beside the packed weights, once it has run."""
        return sum(layer.expanded_bytes for layer in self.layers)

    @property
    def fits(self) -> bool | None:
        """Whether the weights fit the GPU in its largest size. None if that is not known."""
        return self.weight_bytes < max(self.memory_bytes) if self.memory_bytes else None

    def as_dict(self) -> dict[str, Any]:
        """Every field, ready for JSON."""
        values: dict[str, Any] = asdict(self) | {"expanded_bytes": self.expanded_bytes, "fits": self.fits}
        for layer in values["layers"]:
            layer["passed_over"] = [{"kernel": name, "reason": why} for name, why in layer["passed_over"]]
        return values

    def __str__(self) -> str:
        groups: dict[tuple, dict[tuple, list[LayerReport]]] = defaultdict(lambda: defaultdict(list))
        for layer in self.layers:
            pattern = _INDEX.sub("*", layer.name) if len(self.layers) > _MOST_LISTED_APART else layer.name
            route = layer.kernel, layer.reason, layer.slow, layer.passed_over
            groups[route][pattern, layer.format].append(layer)

        lines = [f"{self.device}, {self.rows} row{'s' * (self.rows != 1)}: {self._memory()}"]
        width = max((len(name) for names in groups.values() for name, _ in names), default=0)
        for (kernel, reason, slow, passed_over), names in groups.items():
            lines += ["", f"{kernel}{' (SLOW)' * slow}: {reason}"]
            lines += [f"  not {other}: {objection}" for other, objection in passed_over]
            for (name, format), layers in names.items():
                size = size_text(sum(layer.bytes for layer in layers))
                lines.append(f"    {name:{width}}  x{len(layers):<5}{size:>10}  {format}")
        if self.loop:
            lines += ["", f"generate() takes the {self.loop.kind} loop: {self.loop.reason}"]
        if self.last_loop and self.last_loop != self.loop:
            lines.append(f"Its latest call took the {self.last_loop.kind} loop: {self.last_loop.reason}")
        return "\n".join([*lines, *(f"\n{note}" for note in self.notes)])

    __repr__ = __str__

    def _memory(self) -> str:
        parts = [f"weights {size_text(self.weight_bytes)}"]
        if self.expanded_bytes:
            parts.append(f"plus {size_text(self.expanded_bytes)} of expanded copies")
        verdicts = [
            f"fit {size / 1e9:.0f} GB with {size_text(size - self.weight_bytes)} to spare"
            if self.weight_bytes < size
            else f"do NOT fit {size / 1e9:.0f} GB"
            for size in self.memory_bytes
        ]
        return ", ".join(parts + [f"which {' and '.join(verdicts)}"] * bool(verdicts))


def size_text(count: int, kilobytes: bool = True) -> str:
    if count >= 1e9:
        return f"{count / 1e9:.2f} GB"
    return f"{count / 1e3:.1f} kB" if kilobytes and count < 1e6 else f"{count / 1e6:.1f} MB"
