"""Layers that take the same input, joined into one weight."""

import pytest
import torch
from engine_ops import assert_close, exact, layer
from reference import BF16, FP16, KINDS, fp8, int4

import gemcut
from gemcut.backend.torch.matmul import Matmul
from gemcut.backend.torch.ops import joining
from gemcut.backend.torch.selfcheck import exact_inputs


def joined_product(layers, x):
    return Matmul(joining.join(layers), layers[0].policy)(x, None)


@pytest.mark.parametrize("kind", ["int4-zeros-fp16", "fp8-block", "fp8-tensor", "nvfp4"])
def test_joined_layers_share_one_copy_and_keep_their_values(device, kind):
    layers = [layer(kind, n, 192, device) for n in (144, 48, 16)]
    values = [one.dequantize() for one in layers]
    assert joining.can_join(layers)
    joined = joining.join(layers)
    assert {one.codes.untyped_storage().data_ptr() for one in layers} == {joined.codes.data_ptr()}
    assert joined.nbytes == sum(one.packed.nbytes for one in layers)
    assert joining.join(layers).codes.data_ptr() == joined.codes.data_ptr()
    assert all(torch.equal(one.dequantize(), old) for one, old in zip(layers, values, strict=True))


def test_a_joined_weight_claims_only_what_holds_for_every_part():
    def joined(*weights):
        return joining.join([gemcut.Linear(weight) for weight in weights]).layout

    assert joined(fp8(256, 256), fp8(48, 256)).block[0] == 128
    assert joined(fp8(192, 256), fp8(128, 256)).block[0] == 64
    assert joined(fp8(256, 256), fp8(128, 256, rows=32)).block[0] == 32
    usual, huge = int4(16, 128), int4(16, 128)
    huge.scales.mul_(1e9)
    assert joined(usual, usual).fits_float16 and not joined(usual, huge).fits_float16


def test_layers_that_one_call_cannot_serve_are_not_joined():
    def joinable(*weights):
        return joining.can_join([gemcut.Linear(weight) for weight in weights])

    shuffled = int4(32, 256, act_order=True)
    assert joinable(shuffled, shuffled)
    assert not joinable(shuffled, int4(32, 256, act_order=True))
    assert not joinable(shuffled, int4(32, 256))
    assert not joinable(int4(24, 256), int4(32, 256))
    assert not joinable(int4(32, 256), int4(32, 256, scale_dtype=FP16))
    assert not joinable(KINDS["nvfp4"](32, 256), KINDS["nvfp4-multiplier"](32, 256))


@pytest.mark.gpu
def test_each_part_of_a_joined_layer_keeps_its_own_scale():
    parts = [KINDS["nvfp4-multiplier"](128, 256), KINDS["nvfp4-multiplier"](128, 256)]
    for part, multiplier in zip(parts, (0.010, 0.023), strict=True):
        part.global_scale.fill_(multiplier)
    layers = [gemcut.Linear(part.to("cuda")) for part in parts]
    x = torch.randn(3, 256, device="cuda").bfloat16()
    apart, together = torch.cat([one(x) for one in layers], 1), joined_product(layers, x)
    assert torch.equal(together, apart)
    assert_close(together, torch.cat([exact(one, x) for one in layers], 1))


@pytest.mark.gpu
def test_blocks_of_scales_may_start_afresh_inside_a_joined_layer():
    layers = [layer("fp8-block", n, 512) for n in (4032, 4112, 48)]
    x = exact_inputs(2048, 512).to("cuda", BF16)
    assert_close(joined_product(layers, x), torch.cat([exact(one, x) for one in layers], 1))
