"""Which of a model's NVFP4 products no FP4 kernel serves."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from gemcut.availability.table import Kernel


@dataclass(frozen=True)
class Node:
    """One operation of a model. A circuit is a sequence of them."""

    op: str  # "linear" multiplies its first input by its weight
    weight: str | None = None  # its format
    inputs: tuple[str, ...] = ()  # theirs

    @property
    def is_nvfp4(self) -> bool:
        return self.op == "linear" and self.inputs[:1] == ("nvfp4",)


@dataclass(frozen=True)
class Pattern:
    """Matches the nodes of one operation. None stands for any format."""

    op: str
    weight: str | None = None
    input: str | None = None  # the first

    def matches(self, node: Node) -> bool:
        first = node.inputs[0] if node.inputs else None
        return self.op == node.op and self.weight in (None, node.weight) and self.input in (None, first)


@dataclass(frozen=True)
class Rule:
    """Kernels that compute a pattern together."""

    kernels: tuple[Kernel, ...]
    pattern: tuple[Pattern, ...] = ()
    caps: tuple[str, ...] = ()  # what else it needs, such as a library


@dataclass(frozen=True)
class Family:
    """Kernels of which any one can compute these operations."""

    kernels: tuple[Kernel, ...]
    implements: tuple[Pattern, ...]


def without_fp4_kernel(
    circuit: Sequence[Node],
    rules: Iterable[Rule],
    families: Iterable[Family],
    kernel: Callable[[Kernel], bool | None],
) -> list[int]:
    """The indices of the NVFP4 nodes that nothing covers.

    `kernel` gives None for a kernel that cannot run, and else whether it uses FP4 block-scale instructions.
    """
    covered: list[Pattern] = []
    for rule in rules:
        answers = [kernel(one) for one in rule.kernels]
        if None not in answers and any(answers):
            covered += rule.pattern
    for family in families:
        if any(kernel(one) for one in family.kernels):
            covered += family.implements
    return [
        index
        for index, node in enumerate(circuit)
        if node.is_nvfp4 and not any(pattern.matches(node) for pattern in covered)
    ]
