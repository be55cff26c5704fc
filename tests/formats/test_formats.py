"""The number formats: their values, their quantisers and their packing."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, strategies
from reference import BF16, E4M3, FP16, FP32, KINDS, fp8, int4, mxfp4, nf4, nvfp4

from gemcut import GemcutError, formats, quantizers
from gemcut.formats import Fp8Weight, Int4Weight, Int8Weight, Mxfp4Weight, Nf4Weight, Nvfp4Weight, tiles
from gemcut.quantizers.update import requantize


def loss(weight, quantized):
    return float((quantized.dequantize().double() - weight.double()).norm() / weight.double().norm())


def test_int4_values():
    codes = torch.tensor([[0x30, 0xF8, 0x01]], dtype=torch.uint8)  # 0, 3, 8, 15, 1
    scales, zeros = torch.tensor([[0.5, -2.0]]), torch.tensor([[3, 0]], dtype=torch.uint8)
    assert Int4Weight(codes, scales, 5, 3).dequantize().tolist() == [[-4, -2.5, 0, -14, 14]]
    assert Int4Weight(codes, scales, 5, 3, zeros).dequantize().tolist() == [[-1.5, 0, 2.5, -30, -2]]
    index = torch.tensor([1, 0, 1, 0, 0], dtype=torch.int32)
    assert Int4Weight(codes, scales, 5, 3, zeros, index).dequantize().tolist() == [[0, 0, -16, 6, -1]]


def test_nvfp4_values():
    codes, scale = (
        tiles.join_nibbles(torch.arange(16, dtype=torch.uint8)[None]),
        torch.tensor([[2.0]]).to(E4M3),
    )
    sizes = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    for divides, factor in [(True, 0.5), (False, 8)]:
        values = Nvfp4Weight(codes, scale, torch.tensor(4.0), 16, divides).dequantize()[0].tolist()
        assert values == [sign * size * factor for sign in (1, -1) for size in sizes]


def test_int8_values():
    codes, scales = torch.tensor([[0, 128, 255]], dtype=torch.uint8), torch.tensor([[0.5, -2.0]])
    assert Int8Weight(codes, scales, 3, 2).dequantize().tolist() == [[-64, 0, -254]]
    zeros = torch.tensor([[255, 0]], dtype=torch.uint8)
    assert Int8Weight(codes, scales, 3, 2, zeros).dequantize().tolist() == [[-127.5, -63.5, -510]]


def test_mxfp4_values():
    codes = torch.tensor([0x71, 0xFB], dtype=torch.uint8).repeat(3, 1)  # 0.5, 6, -1.5, -6
    weight = Mxfp4Weight(codes, torch.tensor([[0], [126], [252]], dtype=torch.uint8), 4)
    expected = [[value * 2.0**power for value in (0.5, 6, -1.5, -6)] for power in (-127, -1, 125)]
    assert (
        weight.dequantize().tolist() == formats.unpack(formats.pack(weight)).dequantize().tolist() == expected
    )


def test_nf4_values_are_quantiles_of_the_normal_distribution():
    codes = tiles.join_nibbles(torch.arange(16, dtype=torch.uint8)[None])
    top, normal = 1 - (1 / 30 + 1 / 32) / 2, torch.distributions.Normal(0, 1)
    quantiles = normal.icdf(torch.cat([torch.linspace(1 - top, 0.5, 8), torch.linspace(0.5, top, 9)[1:]]))
    values = Nf4Weight(codes, torch.tensor([[2.0]]), 16).dequantize()[0]
    torch.testing.assert_close(values, 2 * quantiles / quantiles[-1], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("unused", [0, 127, 252])
def test_an_mxfp4_block_of_zeros_may_have_any_exponent(unused):
    weight = mxfp4(20, 160)
    weight.codes[:, 16:32], weight.scales[:, 1] = 0x80, unused
    weight.codes[3], weight.scales[3] = 0, unused
    packed = formats.pack(weight)
    assert packed.layout.fits_float16
    assert torch.equal(formats.unpack(packed).dequantize(), weight.dequantize())


def test_quantised_mxfp4_fits_float16_however_uneven_the_weight_is():
    weight = (torch.randn(8, 640) * torch.logspace(-8, 3, 20).repeat_interleave(32)).half()
    assert quantizers.quantize(weight, "mxfp4").fits_float16()


def test_the_last_fp8_block_is_partial_and_not_spread():
    values = Fp8Weight(torch.ones(130, 192).to(E4M3), torch.tensor([[1.0, 2], [3, 4]]), 128, 128).dequantize()
    assert values[[127, 127, 128, 128], [127, 128, 127, 128]].tolist() == [1, 2, 3, 4]


@given(strategies.sampled_from(list(KINDS)), strategies.integers(1, 150), strategies.integers(1, 600))
def test_packing_loses_nothing(kind, n, k):
    torch.manual_seed(n * k)
    weight = KINDS[kind](n, k)
    packed = formats.pack(weight)
    assert all(not tensor.is_floating_point() for tensor in packed.tensors().values())
    back = formats.unpack(packed)
    back.validate()
    assert torch.equal(back.dequantize(), weight.dequantize())
    assert back.scales.dtype == weight.scales.dtype


def test_groups_of_uneven_size_are_packed_too():
    index = torch.tensor([2] * 70 + [0] * 1 + [2] * 60 + [1] * 0 + [3] * 69, dtype=torch.int32)
    weight = replace(int4(20, 200, 64, zeros=True), group_index=index)
    assert torch.equal(formats.unpack(formats.pack(weight)).dequantize(), weight.dequantize())


def test_a_lane_holds_its_tensor_core_fragment():
    nibbles = torch.randint(16, (16, 64), dtype=torch.uint8)
    words = tiles.split_nibbles(tiles.tile_nibbles(nibbles)).view(32, 4, 8)
    for lane, step, register, element in [(0, 0, 0, 0), (5, 1, 1, 1), (18, 2, 2, 0), (31, 3, 3, 1)]:
        row, column = lane // 4 + register % 2 * 8, step * 16 + register // 2 * 8 + lane % 4 * 2 + element
        assert words[lane, step, register + 4 * element] == nibbles[row, column]


@pytest.mark.parametrize(
    ("format", "group_size", "symmetric", "bits"),
    [
        ("int4", 128, True, 4 + 16 / 128),
        ("int4", 128, False, 4 + 20 / 128),
        ("int4", 32, False, 4 + 20 / 32),
        ("int4", -1, False, 4),
        ("nvfp4", None, True, 4.5),
        ("mxfp4", None, True, 4.25),
        ("nf4", None, True, 4.5),
        ("int8", 128, True, 8 + 16 / 128),
        ("fp8", None, True, 8),
        ("fp8", -1, True, 8),
    ],
)
@pytest.mark.parametrize("k", [4096, 4544])
def test_the_packed_layout_adds_at_most_three_per_cent(format, group_size, symmetric, bits, k):
    packed = formats.pack(quantizers.quantize(torch.randn(128, k).bfloat16(), format, group_size, symmetric))
    assert packed.nbytes <= 1.03 * 128 * k * bits / 8


@pytest.mark.parametrize(("k", "group_size"), [(256, 128), (576, 64), (96, 32), (100, 32)])
def test_the_default_group_divides_the_inputs(k, group_size):
    assert quantizers.quantize(torch.randn(4, k), "int4").group_size == group_size


@pytest.mark.parametrize("symmetric", [True, False])
def test_the_search_loses_less_than_plain_rounding(symmetric):
    weight = torch.randn(64, 512).bfloat16()
    plain = quantizers.int4.quantize(weight, None, symmetric, clips=(1.0,))
    assert loss(weight, quantizers.quantize(weight, "int4", symmetric=symmetric)) < 0.97 * loss(weight, plain)


@pytest.mark.parametrize(
    ("format", "symmetric", "limit"),
    [("int4", True, 0.11), ("int4", False, 0.1), ("nvfp4", True, 0.092), ("fp8", True, 0.028),
     ("mxfp4", True, 0.115), ("nf4", True, 0.095), ("int8", True, 0.007), ("int8", False, 0.0065)],
)  # fmt: skip
@pytest.mark.parametrize(
    ("dtype", "size"), [(BF16, 1e-20), (BF16, 1e30), (FP16, 1e-4), (FP16, 1e4), (FP32, 1)]
)
def test_the_loss_does_not_depend_on_the_weights_size(device, format, symmetric, limit, dtype, size):
    weight = (torch.randn(70, 384, device=device) * size).to(dtype)
    quantized = quantizers.quantize(weight, format, symmetric=symmetric)
    quantized.validate()
    assert loss(weight, quantized) < limit


@pytest.mark.parametrize(
    ("format", "symmetric"),
    [*((format, True) for format in formats.FORMATS), ("int4", False), ("int8", False)],
)
def test_zeros_stay_zero_and_constants_stay_close(format, symmetric):
    assert not quantizers.quantize(torch.zeros(3, 200), format, symmetric=symmetric).dequantize().any()
    for value in (0.37, -5.8):
        weight = torch.full((3, 200), value)
        assert loss(weight, quantizers.quantize(weight, format, symmetric=symmetric)) < 0.07


def test_a_transposed_weight_is_quantised_like_its_copy():
    weight = torch.randn(200, 48).T
    for format in formats.FORMATS:
        ours, copy = (quantizers.quantize(one, format).dequantize() for one in (weight, weight.contiguous()))
        assert torch.equal(ours, copy)


def test_tensors_that_do_not_fit_together_are_refused():
    sixteens = torch.full((8, 2), 16, dtype=torch.uint8)
    for weight, message in [
        (replace(int4(8, 256), group_size=64), r"scales should be .*\[8, 4\]"),
        (replace(int4(8, 256), zeros=sixteens), r"0\.\.15"),
        (replace(int4(8, 256), group_index=torch.full((256,), 2, dtype=torch.int32)), r"0\.\.1"),
        (replace(int4(8, 256), scales=torch.full((8, 2), 3e38)), "infinity"),
        (fp8(64, 256, 32, 32), "32 x 32 are not supported"),
        (replace(fp8(8, 8), codes=torch.full((8, 8), torch.nan).to(E4M3)), "NaN"),
        (replace(nvfp4(8, 32), global_scale=torch.tensor(0.0)), "infinity"),
        (replace(nf4(8, 64), scales=torch.full((8, 1), torch.nan)), "NaN"),
        (replace(mxfp4(1, 64), scales=torch.tensor([[127, 255]], dtype=torch.uint8)), "NaN"),
        (replace(mxfp4(1, 64), scales=torch.tensor([[0, 134]], dtype=torch.uint8)), r"differ by 2\^134"),
    ]:
        with pytest.raises(GemcutError, match=message):
            formats.pack(weight)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if KINDS[kind](16, 128).code_bits == 4])
def test_a_change_far_below_one_step_survives_quantising_again(kind, device):
    packed = formats.pack(KINDS[kind](256, 385).to(device))
    before, generator = formats.unpack(packed).dequantize(), torch.Generator(device)
    assert torch.equal(requantize(packed, before, generator).dequantize(), before)
    change = torch.randn_like(before) * before.std() / 100
    made = requantize(packed, before + change, generator).dequantize() - before
    assert 0.8 < (made * change).sum() / change.square().sum() < 1.2
