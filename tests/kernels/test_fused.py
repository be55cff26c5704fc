"""The kernels of the fused decoding step, each against float64."""

import pytest
import torch
from reference import BF16, FP16, KINDS, fp8, int4

import gemcut
from gemcut.backend.torch.ops import fused
from gemcut.backend.torch.selfcheck import exact_inputs
from gemcut.routing.crossovers import FUSED_ROWS

LIMIT = {BF16: 6e-3, FP16: 1e-3}  # two roundings: of the gained residual or the weights, and of the result


def assert_close(ours, exact):
    error = ours.double() - exact
    assert error.norm() <= LIMIT[ours.dtype] * exact.norm()
    assert (error.abs() <= 4 * LIMIT[ours.dtype] * (exact.abs() + exact.square().mean().sqrt())).all()


def layer(kind, n, k, device="cuda", bias=False):
    return gemcut.Linear(KINDS[kind](n, k).to(device), torch.randn(n) if bias else None)


def exact(layer, x):
    product = (x.cpu().double() @ layer.dequantize().cpu().double().T).to(x.device)
    return product if layer.bias is None else product + layer.bias


@pytest.mark.parametrize("kind", ["int4-zeros-fp16", "fp8-block", "fp8-tensor", "nvfp4"])
def test_joined_layers_share_one_copy_and_keep_their_values(device, kind):
    layers = [layer(kind, n, 192, device) for n in (144, 48, 16)]
    values = [one.dequantize() for one in layers]
    assert fused.can_join(layers)
    joined = fused.join(layers)
    assert {one.codes.untyped_storage().data_ptr() for one in layers} == {joined.codes.data_ptr()}
    assert joined.nbytes == sum(one.packed.nbytes for one in layers)
    assert fused.join(layers).codes.data_ptr() == joined.codes.data_ptr()
    assert all(torch.equal(one.dequantize(), old) for one, old in zip(layers, values, strict=True))


def test_a_joined_weight_claims_only_what_holds_for_every_part():
    def joined(*weights):
        return fused.join([gemcut.Linear(weight) for weight in weights]).layout

    assert joined(fp8(256, 256), fp8(48, 256)).block[0] == 128
    assert joined(fp8(192, 256), fp8(128, 256)).block[0] == 64
    assert joined(fp8(256, 256), fp8(128, 256, rows=32)).block[0] == 32
    usual, huge = int4(16, 128), int4(16, 128)
    huge.scales.mul_(1e9)
    assert joined(usual, usual).fits_float16 and not joined(usual, huge).fits_float16


def test_layers_that_one_call_cannot_serve_are_not_joined():
    def joinable(*weights):
        return fused.can_join([gemcut.Linear(weight) for weight in weights])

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
    apart, together = torch.cat([one(x) for one in layers], 1), fused.Projection(layers)(x)
    assert torch.equal(together, apart)
    assert_close(together, torch.cat([exact(one, x) for one in layers], 1))


@pytest.mark.gpu
def test_blocks_of_scales_may_start_afresh_inside_a_joined_layer():
    layers = [layer("fp8-block", n, 512) for n in (4032, 4112, 48)]
    x = exact_inputs(2048, 512).to("cuda", BF16)
    assert_close(fused.Projection(layers)(x), torch.cat([exact(one, x) for one in layers], 1))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("kind", ["int4-g64-zeros", "fp8-channel", "nvfp4"])
@pytest.mark.parametrize(
    ("rows", "width", "inner"),
    [(1, 576, 1552), (7, 1088, 48), (16, 64, 9008), (17, 64, 9008), (21, 1024, 512), (32, 8256, 48)],
)
def test_residual_norm_and_gate_between_two_matmuls(dtype, kind, rows, width, inner):
    out, gate, up = (
        layer(kind, width, 1100, bias=True),
        layer(kind, inner, width),
        layer(kind, inner, width, bias=True),
    )
    first, second = fused.Projection([out]), fused.Projection([gate, up])
    first.refresh(), second.refresh()
    gain = torch.randn(width, device="cuda")
    norm = fused.Norm(gain / 4, 4.0, 0.5)
    residual, x = (torch.randn(rows, columns, device="cuda").to(dtype) for columns in (width, 1100))
    before, chained = residual.double(), rows > FUSED_ROWS

    stream = (fused.ChainedStream if chained else fused.FusedStream)(residual)
    stream.add(first, x, norm)
    plain, gated = stream.feed(second), stream.feed(second, gated=True)

    assert_close(residual, before + exact(out, x))
    inverse = (residual.double().square().mean(1, keepdim=True) + 0.5).rsqrt()
    assert_close(plain, torch.cat([exact(one, residual * inverse * gain) for one in (gate, up)], 1))
    # The gate is held to its own inputs, since it magnifies their rounding.
    if chained:
        gates, ups = plain.double().chunk(2, 1)
    else:
        gates, ups = (exact(one, stream._gained * inverse * 4) for one in (gate, up))
    assert_close(gated, torch.nn.functional.silu(gates) * ups)


def attend(layer, qkv, keys, values, cos, sin, length, starts):
    """Returns the output in float64, and the new key and value as transformers would round them."""
    rows, key_heads, _, size = keys.shape
    heads = qkv.view(rows, -1, size)
    query, key, value = heads.split([heads.shape[1] - 2 * key_heads, key_heads, key_heads], 1)

    def prepare(x, gain):
        if gain is not None:
            x = gain * torch.nn.functional.rms_norm(x.float(), (size,), eps=layer.epsilon).to(x.dtype)
        if layer.rotary:
            turned = torch.cat((-x[..., size // 2 :], x[..., : size // 2]), -1)
            x = x * cos[length - starts, None] + turned * sin[length - starts, None]
        return x

    query, key = prepare(query, layer.query_gain), prepare(key, layer.key_gain)
    all_keys, all_values = (
        torch.cat((old[:, :, :length], new[:, :, None]), 2).double()
        for old, new in ((keys, key), (values, value))
    )
    places = torch.arange(length + 1, device=qkv.device)
    hidden = ((places < starts[:, None]) | (places <= length - (layer.window or length + 1)))[:, None, None]
    scores = query.double().view(rows, key_heads, -1, size) @ all_keys.mT * layer.scale
    weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
    return (weights @ all_values.nan_to_num()).flatten(1), key, value


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize(
    ("heads", "key_heads", "size", "window", "normed", "rotary"),
    [(8, 2, 128, None, False, True), (9, 3, 64, 70, False, True), (4, 4, 128, 1, True, True),
     (22, 2, 64, None, True, False), (14, 2, 128, 1000, True, True)],
)  # fmt: skip
def test_attention(dtype, heads, key_heads, size, window, normed, rotary):
    def random(*shape):
        return torch.randn(shape, device="cuda").to(dtype)

    gains = (random(size), random(size)) if normed else (None, None)
    spec = fused.Attention(1.5 * size**-0.5, window, rotary, *gains, epsilon=0.01)
    rows, capacity = 3, 2304
    length, starts = torch.zeros((), dtype=torch.long, device="cuda"), torch.zeros(rows, device="cuda").long()
    attender = fused.Attender(heads, random(rows, key_heads, capacity, size), length, starts)
    angles = random(capacity, size)
    attender.cos.copy_(angles.cos()), attender.sin.copy_(angles.sin())

    for count in (0, 1, 15, 16, 17, 64, 65, 300, 2303):
        length.fill_(count)
        starts.copy_(torch.tensor([0, count // 3, count]))
        keys, values = random(2, rows, key_heads, capacity, size)
        for cache in (keys, values):  # nothing outside the row's own tokens may be used
            cache[:, :, count:] = cache[1, :, : count // 3] = torch.nan
        qkv, out, before = (
            random(rows, (heads + 2 * key_heads) * size),
            random(rows, heads * size),
            keys.clone(),
        )
        expected, key, value = attend(spec, qkv, keys, values, attender.cos, attender.sin, count, starts)
        torch.cuda.synchronize()
        attender(spec, qkv, keys, values, out)

        assert_close(out, expected)
        assert_close(keys[:, :, count], key.double())
        assert torch.equal(values[:, :, count], value)
        before[:, :, count] = keys[:, :, count]
        torch.testing.assert_close(keys, before, rtol=0, atol=0, equal_nan=True)
        again = torch.empty_like(out)
        attender(spec, qkv, keys, values, again)
        assert torch.equal(again, out)
