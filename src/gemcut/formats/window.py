"""A rectangle of a weight, such as the shard that one rank holds."""

from typing import NamedTuple

from torch import Tensor

from gemcut.formats.tiles import ceil_div, join_nibbles, split_nibbles


class Window(NamedTuple):
    """Some outputs and some inputs. It indexes an outputs x inputs matrix."""

    rows: slice
    columns: slice

    @classmethod
    def whole(cls, n: int, k: int) -> "Window":
        return cls(slice(0, n), slice(0, k))

    def widened(self, grain: tuple[int, int], shape: tuple[int, ...]) -> "Window":
        """The smallest window around this one whose edges are multiples of `grain`, or the weight's."""
        spans = (
            slice(span.start - span.start % step, min(ceil_div(span.stop, step) * step, size))
            for span, step, size in zip(self, grain, shape, strict=True)
        )
        return Window(*spans)

    def within(self, outer: "Window") -> "Window":
        pairs = zip(self, outer, strict=True)
        return Window(*(slice(span.start - base.start, span.stop - base.start) for span, base in pairs))


def length(span: slice) -> int:
    return span.stop - span.start


def units(span: slice, size: int) -> slice:
    """The words, groups or blocks of `size` that a span touches."""
    return slice(span.start // size, ceil_div(span.stop, size))


def starting_on(span: slice, multiple: int) -> slice:
    return slice(span.start - span.start % multiple, span.stop)


def cut_nibbles(pairs: Tensor, columns: slice) -> Tensor:
    """Those columns of 4-bit codes that are stored two to a byte."""
    pairs = pairs[:, units(columns, 2)]
    if columns.start % 2 == columns.stop % 2 == 0:
        return pairs.contiguous()
    return join_nibbles(split_nibbles(pairs)[:, columns.start % 2 :][:, : length(columns)])
