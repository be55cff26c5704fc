"""A format is listed in a few tables outside its own file. These tests name any that a new one is missing."""

from dataclasses import replace

import pytest
import torch
from reference import KINDS

from gemcut import formats, quantizers
from gemcut.backend.torch import dispatch
from gemcut.core import abi
from gemcut.errors import ArgumentError
from gemcut.formats import FORMATS
from gemcut.formats.tiles import STRIP
from gemcut.routing import methods


def test_every_table_has_every_format():
    from gemcut.backend.jax import unpack

    assert set(FORMATS) == set(quantizers.QUANTIZERS) == set(unpack._FORMATS)
    assert set(FORMATS) == set(methods.PACKED) == set(abi.FORMAT_CODES)
    assert set(FORMATS) == {make(16, 128).format for make in KINDS.values()}
    assert set(methods.FOUR_BIT) == {name for name, kind in FORMATS.items() if kind.code_bits == 4}
    assert len({kind.state_id for kind in FORMATS.values()}) == len(FORMATS)


def test_every_method_has_formats_and_a_function():
    assert {method.call for method in methods.METHODS} == set(dispatch.CALLS)
    for method in methods.METHODS:
        assert method.formats and set(method.formats) <= {*FORMATS, methods.DENSE}


@pytest.mark.parametrize("kind", FORMATS.values(), ids=FORMATS)
def test_the_declared_sizes_are_the_packed_ones(kind):
    n, k = 8 * STRIP, 4096
    for group_size in kind.group_sizes:
        weight = formats.random(
            (n, k), kind.format, group_size, not kind.has_zero_points, torch.bfloat16, torch.Generator()
        )
        packed = formats.pack(weight)
        assert packed.layout.block == kind.block_for(n, k, group_size)
        assert packed.codes.nbytes * 8 == n * k * kind.code_bits
        assert packed.nbytes * 8 <= n * k * (kind.most_bits + 0.01)


def test_an_unknown_format_is_refused():
    packed = formats.pack(KINDS["int4"](16, 128))
    with pytest.raises(ArgumentError, match="unknown format 'int3'"):
        formats.unpack(replace(packed, layout=replace(packed.layout, format="int3")))
