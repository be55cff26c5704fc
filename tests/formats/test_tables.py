"""A format is listed in a few tables outside its own file. These tests name any that a new one is missing."""

import re
from dataclasses import replace

import pytest
import tiny
import torch
from reference import KINDS
from typer.main import get_command

import gemcut
from gemcut import cli, formats
from gemcut.backend.torch import dispatch
from gemcut.checkpoints.storage import STORAGE
from gemcut.core import abi
from gemcut.errors import ArgumentError, CheckpointError
from gemcut.formats import FORMATS
from gemcut.formats.tiles import STRIP
from gemcut.models.loading.outline import outline
from gemcut.routing import methods


def test_every_format_has_random_weights_and_an_id_of_its_own():
    assert set(FORMATS) == {make(16, 128).format for make in KINDS.values()}
    assert len({kind.state_id for kind in FORMATS.values()}) == len(FORMATS)


def test_jax_unpacks_every_format():
    from gemcut.backend.jax import unpack

    assert set(FORMATS) == set(unpack._FORMATS)


def test_the_kernels_take_every_format():
    assert set(FORMATS) == set(methods.PACKED) == set(abi.FORMAT_CODES)
    assert set(methods.FOUR_BIT) == {name for name, kind in FORMATS.items() if kind.code_bits == 4}


@pytest.mark.parametrize("command", ["quantize", "generate"])
def test_the_command_line_offers_every_format(command):
    (option,) = (one for one in get_command(cli.app).commands[command].params if one.name == "format")
    assert set(FORMATS) <= set(re.findall(r"\w+", option.help))


@pytest.mark.filterwarnings("ignore::UserWarning")  # of what other libraries could not open
@pytest.mark.parametrize("format", FORMATS)
def test_a_model_is_quantised_saved_loaded_and_explained(format, tmp_path):
    model = gemcut.load(tiny.saved(tmp_path / "plain", intermediate_size=128), format, device="cpu")
    gemcut.save(model, tmp_path / "saved")
    tiny.assert_same_weights(gemcut.load(tmp_path / "saved", device="cpu"), model)
    predicted = gemcut.explain(outline(tmp_path / "saved", None))
    assert [one.format for one in predicted.layers] == [one.format for one in gemcut.explain(model).layers]


def test_a_format_that_no_checkpoint_holds_is_refused_by_name(tmp_path, monkeypatch):
    monkeypatch.delitem(STORAGE, "int8")
    with pytest.raises(CheckpointError, match=r"q_proj.*int8"):
        gemcut.save(gemcut.quantize(tiny.model(), "int8"), tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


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
