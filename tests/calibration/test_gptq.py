"""GPTQ on plain tensors: its grids, its sweep, its fallbacks and its kernel."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gemcut import formats, quantizers
from gemcut.formats import e2m1
from gemcut.models.calibration import kernel
from gemcut.quantizers import gptq
from gemcut.quantizers.gptq import Trouble
from gemcut.quantizers.grids import GRIDS, Scheme, nearest_levels
from gemcut.quantizers.moments import Moments

SCHEMES = [("int4", False), ("int4", True), ("nvfp4", True), ("mxfp4", True)]


def correlated(tokens, k):
    mixing = torch.randn(k, k, generator=torch.Generator().manual_seed(1)) * torch.logspace(0, -2, k)[:, None]
    return torch.randn(tokens, k) @ mixing


def rounded(weights, inputs, format="int4", symmetric=False, originals=None, **options):
    moments = [Moments(weight) for weight in weights]
    for one, x, original in zip(moments, inputs, originals or inputs, strict=True):
        one.add(x, original)
    _, size = formats.kind_of(format).block_for(*weights.shape[1:], None)
    scheme = Scheme(format, size, symmetric, weights.dtype, weights.abs().amax((1, 2)).float())
    (result,), troubles = gptq.quantize(weights, moments, [(weights.shape[1], scheme)], **options)
    return result, troubles


def error(values, weight, x):
    return float((x @ (values - weight).T).norm())


@pytest.mark.parametrize(("format", "symmetric"), SCHEMES)
def test_it_beats_rounding_on_fresh_inputs(format, symmetric):
    weight, x, fresh = torch.randn(48, 192), correlated(2000, 192), correlated(500, 192)
    result, troubles = rounded(weight[None], [x], format, symmetric)
    stored, plain = result.weight(0), quantizers.quantize(weight, format, None, symmetric)
    assert not troubles
    assert error(stored.dequantize(), weight, fresh) < 0.7 * error(plain.dequantize(), weight, fresh)
    assert formats.pack(stored).layout == formats.pack(plain).layout and formats.pack(stored).order is None


@settings(max_examples=25)
@given(
    st.sampled_from(SCHEMES),
    st.integers(1, 20),
    st.integers(1, 140),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    st.sampled_from([0.0, 1e-3, 1.0, 300.0]),
)
def test_what_is_stored_is_what_was_chosen(scheme, n, k, dtype, size):
    weights = (torch.randn(2, n, k, generator=torch.Generator().manual_seed(n)) * size).to(dtype)
    result, _ = rounded(weights, [correlated(64, k).to(dtype)] * 2, *scheme)
    for index in range(2):
        (stored := result.weight(index)).validate()
        chosen = (
            result.levels[index] * result.grid.steps[index][:, torch.arange(k) // result.grid.scheme.size]
        )
        torch.testing.assert_close(stored.dequantize(), chosen, rtol=1e-6, atol=1e-30)
        assert (stored.dequantize() - weights[index]).norm() <= 0.6 * weights[index].float().norm()


def test_the_sweep_is_the_textbooks():
    """Each weight in turn is rounded, and the rest take the least-squares update by the inverse Hessian."""
    (n, k), x = (8, 96), correlated(600, 96).clamp(-9, 9)
    weight, moments = torch.randn(n, k), Moments(torch.zeros(n, k))
    moments.add(x, x)
    result, _ = rounded(weight[None], [x])
    hessian = moments.hessian().double() / moments.hessian().diagonal().mean()
    hessian += torch.eye(k) * (gptq.NOISE_DAMPING * k / len(x) + gptq.DAMPINGS[0])
    inverse, left, levels = hessian.inverse(), weight.double(), torch.zeros(n, k)
    for at in hessian.diagonal().argsort(descending=True).tolist():
        step, lowest = (one[0, :, at // 32] for one in (result.grid.steps, result.grid.lowest))
        levels[:, at] = (left[:, at] / step).round().clamp(lowest, lowest + 15)
        left = left - torch.outer((left[:, at] - levels[:, at] * step) / inverse[at, at], inverse[at])
        inverse = inverse - torch.outer(inverse[at], inverse[at]) / inverse[at, at]
    assert (result.levels[0] == levels).float().mean() > 0.99


def test_doubled_e2m1_rounds_as_the_format_does():
    scaled = torch.arange(-60, 61) / 4
    assert torch.equal(nearest_levels(scaled, None), 2 * e2m1.nearest(scaled.abs() / 2) * scaled.sign())


@pytest.mark.parametrize("n", [16, 64])  # the cross term is taken in two ways
def test_it_undoes_the_drift_of_its_inputs(n):
    weight, original = torch.randn(n, 64), torch.randn(4000, 64)
    x = original @ (torch.eye(64) + 0.04 * torch.randn(64, 64))

    def loss(originals):
        values = rounded(weight[None], [x], originals=originals)[0].values()[0]
        return (x @ values.T - original @ weight.T).norm()

    assert loss([original]) < 0.7 * loss([x])


def test_a_massive_row_does_not_take_over():
    weight, x, fresh = torch.randn(32, 128), correlated(1000, 128), correlated(300, 128)
    with_sink = torch.cat([1e4 * torch.randn(1, 128), x])
    usual, sunk = (
        error(rounded(weight[None], [one])[0].values()[0], weight, fresh) for one in (x, with_sink)
    )
    assert sunk < 1.1 * usual


def test_each_matrix_falls_back_by_itself():
    weights, x = torch.randn(6, 16, 64), correlated(300, 64)
    dead, broken = x.clone(), x.clone()
    dead[:, 5], broken[7, 7] = 0, torch.inf
    result, troubles = rounded(weights, [x, x[:0], x[:3], dead, broken, x[:1].expand(300, -1)])
    assert troubles == {Trouble.UNSEEN: 2, Trouble.DEAD: 1, Trouble.BROKEN: 1}
    assert torch.equal(result.levels[0], rounded(weights[:1], [x])[0].levels[0])
    steps, lowest = (one.repeat_interleave(64, 2) for one in (result.grid.steps, result.grid.lowest))
    nearest = nearest_levels(weights / steps, lowest)
    assert torch.equal(result.levels[[1, 2, 4]].float(), nearest[[1, 2, 4]])
    assert torch.equal(result.levels[3, :, 5].float(), nearest[3, :, 5])
    assert (result.values()[5] - weights[5]).norm() < 0.2 * weights[5].norm()  # its Hessian has rank one


@pytest.mark.parametrize(("excess", "trouble"), [(0.15, Trouble.DAMPED), (50.0, Trouble.BROKEN)])
def test_a_hessian_that_will_not_factorise(monkeypatch, excess, trouble):
    """Rounding in the sums can leave a singular Hessian with a negative eigenvalue."""
    hessian = torch.eye(32)
    hessian[0, 1] = hessian[1, 0] = 1 + excess
    monkeypatch.setattr(Moments, "hessian", lambda self: hessian.clone())
    weights = torch.randn(1, 8, 32)
    result, troubles = rounded(weights, [torch.randn(5000, 32)])
    assert troubles == {trouble: 1} and (result.values() - weights).norm() < 0.2 * weights.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("format", GRIDS)
@pytest.mark.parametrize("shape", [(1, 200, 448), (3, 70, 100)])
def test_the_kernel_follows_its_reference(format, shape):
    kernel.check(torch.device("cuda", 0))
    weights, inputs = torch.randn(shape).cuda(), [correlated(900, shape[2]).cuda()] * shape[0]
    ours, theirs = (
        rounded(weights, inputs, format, **how)[0] for how in ({"round_block": kernel.round_block}, {})
    )
    assert (ours.levels == theirs.levels).all(
        2
    ).float().mean() > 0.95  # a near tie changes the rest of its row


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_moments_on_tensor_cores(dtype):
    weight, x = torch.randn(24, 2100).to(dtype), (30 * torch.randn(300, 2100)).to(dtype)
    ours, exact = Moments(weight.cuda()), Moments(weight.float())
    ours.add(x.cuda(), 2 * x.cuda())
    exact.add(x.float(), 2 * x.float())
    for got, expected, bound in ((ours.hessian(), exact.hessian(), 1e-5), (ours.pull(), exact.pull(), 1e-2)):
        assert (got.cpu() - expected).norm() < bound * expected.norm()
