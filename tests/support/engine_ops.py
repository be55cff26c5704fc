"""Checks of the engine's ops against float64, which serve the references, the kernels and the sanitizer."""

from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import torch
import transformers as t
from reference import BF16, E4M3, FP16, KINDS

import gemcut
from gemcut.backend.torch.dispatch import describe
from gemcut.backend.torch.matmul import Matmul
from gemcut.backend.torch.ops import attention, elementwise, fused, joining, lora, sampling
from gemcut.engine.batch import BatchBuffer, shape_of
from gemcut.engine.cache import KeysAndValues, PagedCache
from gemcut.routing import methods

LIMIT = {BF16: 6e-3, FP16: 1e-3}  # two roundings: of an input or the weights, and of the result


def assert_close(ours, exact, times=1):
    limit, error = times * LIMIT[ours.dtype], ours.cpu().double() - exact.cpu()
    assert error.norm() <= limit * exact.norm().cpu()
    assert (error.abs() <= 4 * limit * (exact.abs() + exact.square().mean().sqrt()).cpu()).all()


def layer(kind, n, k, device="cuda"):
    return gemcut.Linear(KINDS[kind](n, k).to(device))


def exact(layer, x):
    return x.cpu().double() @ layer.dequantize().cpu().double().T


# ---- Matmuls with an epilogue


def weights_and_matrix(kind, outputs, k, rank, dtype, device):
    """Joined layers with a bias and perhaps adapters, and a function that multiplies by them in float64."""
    layers = [layer(kind, n, k, device) for n in outputs]
    matrix = torch.cat([one.dequantize().cpu().double() for one in layers])
    bias, adapters = torch.randn(len(matrix)), None
    if rank:
        down, up = torch.randn(len(layers), rank, k).to(dtype), torch.randn(len(matrix), rank).to(dtype)
        scales = (torch.rand(len(layers), rank) + 0.5) * float(matrix.std()) / rank**0.5
        terms = zip(up.double().split(outputs), scales.double(), down.double(), strict=True)
        matrix = matrix + torch.cat([b * scale @ a for b, scale, a in terms])
        tensors = down.flatten(0, 1), up, scales.flatten()
        adapters = lora.Adapters(*(tensor.to(device) for tensor in tensors), tuple(outputs))
    matmul = Matmul(joining.join(layers), layers[0].policy)
    weights = fused.Weights(matmul, tuple(one.matmul for one in layers), bias.to(device), adapters)
    return weights, lambda x: x.cpu().double() @ matrix.T + bias


def check_epilogues(device, dtype, kind, rows, width, inner, rank):
    activation = "gelu_tanh" if rank else "silu"
    first, first_exact = weights_and_matrix(kind, [width], 1104, rank, dtype, device)
    second, second_exact = weights_and_matrix(kind, [inner, inner], width, rank, dtype, device)
    gain = torch.randn(width)
    norm = elementwise.Norm((gain / 4).to(device), torch.tensor([4.0], device=device), 0.5)
    residual, x = (torch.randn(rows, columns).to(device, dtype) for columns in (width, 1104))
    expected = residual.cpu().double() + first_exact(x)

    if rows <= 16:
        half = fused.multiply_and_add(first, x, residual, norm)
        plain, gated = fused.multiply(second, half), fused.multiply(second, half, activation)
    else:
        normed = torch.empty_like(residual)
        elementwise.add_and_normalize(fused.multiply_by_route(first, x), residual, norm, normed)
        plain = fused.multiply_by_route(second, normed)
        gated = elementwise.gate(plain, activation)

    roundings = 2 if rank and rows > 16 else 1  # the up-projection is added to a rounded result
    assert_close(residual, expected, roundings)
    stream = residual.cpu().double()
    inverse = (stream.square().mean(1, keepdim=True) + 0.5).rsqrt()
    assert_close(plain, second_exact(stream * inverse * gain), roundings)
    # The gate is held to its own inputs, since it magnifies their rounding.
    inputs = second_exact(half.gained.cpu() * inverse * 4) if rows <= 16 else plain.cpu().double()
    gates, ups = inputs.chunk(2, 1)
    gates = torch.nn.functional.gelu(gates, approximate="tanh") if rank else torch.nn.functional.silu(gates)
    assert_close(gated, gates * ups)
    elementwise.add_and_normalize(None, residual, norm, residual)
    assert_close(residual, stream * inverse * gain)

    added, before = torch.randn(rows, width).to(dtype), residual.cpu().double()
    elementwise.add_and_normalize(added.to(device), residual, norm, torch.empty_like(residual), through=norm)
    assert_close(
        residual, before + torch.nn.functional.rms_norm(added.double(), (width,), gain.double(), 0.5)
    )


def check_fp8_results(dtype, rows, width):
    """The norm and the gate round to FP8 exactly as the quantising kernel would after them."""
    native = layer("fp8-block", 40, width).matmul.native
    norm = elementwise.Norm(torch.randn(width).cuda() / 4, torch.tensor([4.0]).cuda(), 0.5)
    x, residual, both = (torch.randn(rows, n).to("cuda", dtype) for n in (width, width, 2 * width))
    normed, other_residual = torch.empty_like(x), residual.clone()
    elementwise.add_and_normalize(x, other_residual, norm, normed)
    for fused_result, plain in [
        (elementwise.add_and_normalize_to_fp8(x, residual, norm), normed),
        (elementwise.gate_to_fp8(both, "silu"), elementwise.gate(both, "silu")),
    ]:
        codes, scales = native.quantize_rows(plain)
        assert torch.equal(fused_result.codes, codes)
        assert torch.equal(fused_result.scales[:, :rows], scales[:, :rows])
    assert torch.equal(residual, other_residual)


# ---- Attention


def has_wgmma():
    return methods.PREFILL_WGMMA.unavailable(describe(torch.device("cuda", 0))) is None


def variant(heads, key_heads, size, rotary=None, interleaved=False, normed=False, sinks=False, **settings):
    """`normed` is "all" where the values have a norm too."""
    rotary = size if rotary is None else rotary
    frequencies = 1e4 ** -torch.linspace(0, 1, rotary // 2)
    return attention.Variant(
        heads,
        key_heads,
        size,
        1.5 * size**-0.5,
        rotation=attention.Rotation(frequencies, 1.1, interleaved) if rotary else None,
        norms=attention.HeadNorms(torch.randn(size) / 3, torch.randn(size) / 3, 0.01, 1.0, normed == "all")
        if normed
        else None,
        sinks=torch.randn(heads) + 2 if sinks else None,
        **settings,
    )


def moved(value, device):
    if hasattr(value, "__dataclass_fields__"):
        return replace(value, **{name: moved(field, device) for name, field in vars(value).items()})
    return value.to(device) if isinstance(value, torch.Tensor) else value


def prepared_heads(v, qkv, positions):
    """Queries, gates' sigmoids, keys and values in float64. The rotation is a product of complex numbers."""
    queries, keys, values = qkv.double().unflatten(1, (-1, v.head_size)).split(v.input_heads, 1)
    values = keys if v.keys_are_values else values
    queries, *gates = queries.unflatten(1, (v.heads, -1)).unbind(2)
    gates = gates[0].sigmoid() if gates else torch.ones_like(queries)
    if v.norms and v.norms.values:
        values = torch.nn.functional.rms_norm(values, (v.head_size,), eps=v.norms.epsilon)

    def prepare(x, gain):
        if v.norms:
            x = torch.nn.functional.rms_norm(x, x.shape[-1:], gain.double() + v.norms.offset, v.norms.epsilon)
        if not v.rotation:
            return x
        angles = (positions.float()[:, None, None] * v.rotation.frequencies).double()
        size = 2 * angles.shape[-1]
        order = torch.arange(size).view(-1, 2) if v.rotation.interleaved else torch.arange(size).view(2, -1).T
        turned = torch.view_as_complex(x[..., order].contiguous()) * torch.exp(1j * angles) * v.rotation.scale
        x = x.clone()
        x[..., order] = torch.view_as_real(turned)
        return x

    gains = (v.norms.query_gain, v.norms.key_gain) if v.norms else (None, None)
    slope, period, lead = v.sharpening or (0, 1, 0)
    sharpness = 1 + slope * (1 + ((positions + lead) / period).floor()).double().log()
    return prepare(queries, gains[0]) * sharpness[:, None, None], gates, prepare(keys, gains[1]), values


def dense_attention(v, queries, keys, values):
    """The queries are the last tokens'."""
    keys, values = (
        heads.repeat_interleave(v.heads // v.key_heads, 1).transpose(0, 1) for heads in (keys, values)
    )
    scores = queries.transpose(0, 1) @ keys.mT * v.scale
    if v.soft_cap:
        scores = v.soft_cap * (scores / v.soft_cap).tanh()
    count, total = scores.shape[1:]
    visible = torch.ones(count, total).tril(total - count).triu(total - count + 1 - (v.window or total))
    if v.chunked:
        chunks = torch.arange(total) // v.window
        visible *= chunks[-count:, None] == chunks
    weights = scores.exp() * visible
    sink = 0 if v.sinks is None else v.sinks.double().exp()[:, None, None]
    return (weights / (weights.sum(2, keepdim=True) + sink) @ values).transpose(0, 1).flatten(1)


def check_attention(device, dtype, v, steps, fp8=False, prefill="prefill"):
    """`steps` lists how many tokens each sequence gets in each. Returns the outputs."""
    device, stored = torch.device(device), E4M3 if fp8 else dtype
    v, borrower = replace(v, borrows=False), v
    cache = PagedCache([KeysAndValues(v.key_heads, v.head_size, v.window)], stored, device)
    cache.pools[0].grow(sum(map(sum, steps)) // 16 + len(steps[0]) + 4)
    cache.pages(0).view(torch.uint8).fill_(0xFF)  # NaN: nothing but a sequence's own tokens may be used
    np.random.default_rng(0).shuffle(cache.pools[0].free)
    sequences, buffer, outputs = [cache.open() for _ in steps[0]], BatchBuffer(device), []
    history = [[torch.empty(0, v.key_heads, v.head_size)] * 2 for _ in sequences]

    for counts in steps:
        step = [(sequence, count) for sequence, count in zip(sequences, counts, strict=True) if count]
        positions = np.concatenate(
            [s.length + np.arange(n) + 9000 * i for i, (s, n) in enumerate(step[:8])]
            + [s.length + np.arange(n) for s, n in step[8:]]
        )
        for sequence, count in step:
            cache.make_room(sequence, count)
        shape = shape_of(step)
        buffer.load(shape, cache, step, positions)
        qkv = torch.randn(shape.rows, sum(v.input_heads) * v.head_size).to(dtype)
        qkv[len(positions) :] = torch.nan
        paged = buffer.view(shape, cache).paged(0)
        out = attention.attend(moved(v, device), qkv.to(device, copy=True), paged, prefill)
        if borrower.borrows:
            queries = qkv[:, : v.input_heads[0] * v.head_size].to(device, copy=True).contiguous()
            out = attention.attend(moved(borrower, device), queries, paged, prefill)
        out = out[: len(positions)]

        heads, expected = prepared_heads(v, qkv[: len(positions)], torch.from_numpy(positions)), []
        for index, (queries, gates, *new) in enumerate(
            zip(*(part.split(list(counts)) for part in heads), strict=True)
        ):
            for half, scale in enumerate((v.key_scale, v.value_scale)):
                history[index][half] = torch.cat(
                    (history[index][half], (new[half] / scale).float().to(stored).double() * scale)
                )
            if len(queries):
                expected.append(
                    dense_attention(v, queries.to(dtype).double(), *history[index]) * gates.flatten(1)
                )
            sequences[index].length += len(queries)
        # A key at the middle between two FP8 values may round either way.
        assert_close(out, torch.cat(expected), (2 if dtype == BF16 else 12) if fp8 else 1.5)
        outputs.append(out)
    return outputs


# ---- Sampling


def check_sampling(device, dtype, size, settings, spread=3.0):
    """Against transformers' own processors and the way torch.multinomial draws, given the same noise."""
    logits = (torch.randn(len(settings), size) * spread).to(device, dtype)
    logits[:, 1::7] = -torch.inf
    ids, noise = (
        torch.randint(size, (len(settings), size // 4 + 1), device=device),
        torch.empty_like(logits, dtype=torch.float32).exponential_(),
    )
    drawn, greatest = [], []
    for row, one in enumerate(settings):
        steps = [t.RepetitionPenaltyLogitsProcessor(one.penalty), t.TemperatureLogitsWarper(one.temperature)]
        steps += [t.TopKLogitsWarper(one.top_k)] if one.top_k else []
        steps += [t.TopPLogitsWarper(one.top_p)] if one.top_p < 1 else []
        scores = logits[row, None].float()
        greatest.append(steps[0](ids[row, None], scores).argmax())
        # On a GPU, torch's sort of a vocabulary is stable unasked.
        with mock.patch.object(torch, "sort", partial(torch.sort, stable=device == "cpu" or size < 4096)):
            scores = t.LogitsProcessorList([*steps, t.MinPLogitsWarper(one.min_p)])(ids[row, None], scores)
        drawn.append((scores.softmax(1) / noise[row]).argmax())

    packed, failed = sampling.pack(settings, logits.device), torch.zeros(1, dtype=torch.long, device=device)
    for given, expected in ((noise, torch.stack(drawn)), (None, torch.stack(greatest))):
        seen = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, ids, True)
        marked = seen.scatter(1, expected[:, None], True)
        assert sampling.sample(logits, packed, given, seen, failed).tolist() == expected.tolist()
        assert torch.equal(seen, marked) and not failed.item()
