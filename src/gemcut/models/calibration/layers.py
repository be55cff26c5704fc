"""Linear layers and stacks of experts alike, as lists of [B, N, K] matrices."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gemcut import formats
from gemcut.errors import ArgumentError
from gemcut.formats.base import FLOATS, expect_finite
from gemcut.models.compat import is_conv1d
from gemcut.models.experts import PlainStack
from gemcut.models.quantizing.selection import is_linear, matrix_of
from gemcut.models.quantizing.swap import Recipe
from gemcut.quantizers.grids import Scheme


def matrices_of(layer: Any, name: str) -> list[Tensor]:
    """A linear layer's weight with B = 1; or the experts' gate (if any), up and down, with one B for each."""
    found = [matrix_of(layer).detach()[None]] if is_linear(layer) else PlainStack(layer).matrices()
    try:
        for matrix in found:
            if matrix.dtype not in FLOATS:
                raise ArgumentError(f"it is {matrix.dtype}; cast the module to bfloat16, float16 or float32")
            expect_finite("weight", matrix)
    except ArgumentError as error:
        raise ArgumentError(f"cannot quantise {name}: {error}") from None
    return found


def set_matrices(layer: Any, matrices: Sequence[Tensor]) -> None:
    """The inverse of `matrices_of`. Only for a shadow, since it puts plain tensors among the parameters."""
    if is_linear(layer):
        layer._parameters["weight"] = matrices[0][0].T if is_conv1d(layer) else matrices[0][0]
    else:
        stack = PlainStack(layer)
        layer._parameters.update(stack.joined(stack.keys, matrices))


def scheme_for(recipe: Recipe, matrix: Tensor, peaks: Tensor) -> Scheme:
    kind, (n, k) = formats.kind_of(recipe.format), matrix.shape[1:]
    _, size = kind.block_for(n, k, kind.whole_row_if(recipe.group_size, k))
    return Scheme(recipe.format, size, recipe.symmetric, matrix.dtype, peaks.clamp(min=recipe.shared_peak))


def peaks_of(matrices: Tensor) -> Tensor:
    return matrices.abs().amax((1, 2)).float()
