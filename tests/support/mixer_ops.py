"""Checks of recurrent layers, latent attention and junctions against float64, for references and kernels."""

from dataclasses import replace

import numpy as np
import torch
from engine_ops import assert_close, moved
from reference import KINDS
from torch.nn.functional import conv1d, normalize, pad, rms_norm, silu, softplus

import gemcut
from gemcut.backend.torch.ops import elementwise, junction, latent, recurrent
from gemcut.backend.torch.ops.attention import Rotation
from gemcut.backend.torch.ops.latent_projection import UpProjection
from gemcut.engine.batch import BatchBuffer, shape_of, with_runs
from gemcut.engine.cache import KeysAndValues, PagedCache


def load_step(buffer, cache, sequences, counts):
    """Returns the step's batch and positions, and its number of rows with the padding."""
    step = [(sequence, count) for sequence, count in zip(sequences, counts, strict=True) if count]
    positions = np.concatenate([one.length + np.arange(n) + 700 * i for i, (one, n) in enumerate(step)])
    for sequence, count in step:
        cache.make_room(sequence, count)
    shape = with_runs(shape_of(step), step) if cache.states else shape_of(step)
    buffer.load(shape, cache, step, positions)
    return buffer.view(shape, cache), torch.from_numpy(positions), shape.rows


def random_rows(rows, used, *shape, dtype):
    """Rows past the step's are NaN, which must stay there."""
    x = torch.randn(rows, *shape).to(dtype)
    x[used:] = torch.nan
    return x


# ---- Recurrent layers


def recurrent_layer(kind, heads, key_heads, key_size, value_size, norm_width=None):
    state = recurrent.RecurrentState(kind, heads, key_heads, key_size, value_size)
    is_mamba, taps = kind == "mamba", torch.randn(state.channels, 4) / 2
    return recurrent.Layer(
        state,
        taps,
        torch.randn(state.channels) / 2 if is_mamba else None,
        torch.linspace(-7, 3, heads),  # from a state that hardly decays to one that underflows in a chunk
        torch.randn(heads),
        torch.randn(heads) if is_mamba else None,
        1 + torch.randn(heads * value_size if is_mamba else value_size) / 4,
        norm_width or value_size,
        1e-6,
    )


def recurrent_inputs(state, x):
    """Columns of `x` in the convolution's order, then the gates, steps and betas."""
    keys, values = state.key_heads * state.key_size, state.heads * state.value_size
    convolved, *others, _ = x.split(
        [state.channels, values, state.heads, state.heads, -2 * state.heads % 4], 1
    )
    sizes = zip(state.first_channels, (keys, keys, values), strict=True)
    columns = [convolved[:, first : first + size] for first, size in sizes] + others[
        : 2 + (state.kind != "mamba")
    ]
    return recurrent.Inputs(*(one.unflatten(1, (state.key_heads, -1)) for one in columns))


def exact_recurrence(layer, x):
    """Of a whole sequence: its outputs, and its state after each token."""
    s, x = layer.state, x.double()
    bias = None if layer.tap_biases is None else layer.tap_biases.double()
    mixed = conv1d(pad(x[:, : s.channels].T, (3, 0)), layer.taps.double()[:, None], bias, groups=s.channels)
    q, k, v, gates, steps, betas = recurrent_inputs(s, torch.cat((silu(mixed.T), x[:, s.channels :]), 1))
    dt, v = softplus(steps.flatten(1) + layer.step_biases), v.reshape(len(x), s.heads, -1)
    if s.kind == "delta_net":
        q, k = normalize(q, dim=2) / s.key_size**0.5, normalize(k, dim=2)
    q, k = (one.repeat_interleave(s.heads // s.key_heads, 1) for one in (q, k))
    state, states, outputs = x.new_zeros(s.heads, s.key_size, s.value_size), [], []
    for t in range(len(x)):
        state = state * (-layer.log_rates.double().exp() * dt[t]).exp()[:, None, None]
        if s.kind == "delta_net":
            change = (v[t] - torch.einsum("hk,hkv->hv", k[t], state)) * betas[t].reshape(-1, 1).sigmoid()
        else:
            change = v[t] * dt[t, :, None]
        states.append(state := state + torch.einsum("hk,hv->hkv", k[t], change))
        outputs.append(torch.einsum("hk,hkv->hv", q[t], state))
    out, gates = torch.stack(outputs), silu(gates).flatten(1)

    def normed(y):
        return rms_norm(y.view(len(x), -1, layer.norm_width), [layer.norm_width], eps=layer.epsilon).flatten(
            1
        )

    if s.kind == "delta_net":
        return normed(out) * layer.gains.repeat(s.heads) * gates, states
    return normed((out + layer.skips[:, None] * v).flatten(1) * gates) * layer.gains, states


def check_recurrence(device, dtype, layer, steps, change=lambda x: x):
    """A step has each sequence's new tokens: a count, (count, *stops), or (count, "draft", tokens kept)."""
    device, s = torch.device(device), layer.state
    cache = PagedCache([s, KeysAndValues(1, 8, None)], dtype, device)
    cache.slots.grow(40)
    cache.slots.layers[0].fill_(torch.nan)
    sequences, buffer = [cache.open() for _ in steps[0]], BatchBuffer(device)
    width = s.channels + s.heads * (s.value_size + 2) + -2 * s.heads % 4
    texts, outputs = [torch.empty(0, width, dtype=dtype) for _ in sequences], []

    for entries in steps:
        entries = [(entry,) if isinstance(entry, int) else entry for entry in entries]
        counts = [entry[0] for entry in entries]
        for sequence, (count, *more) in zip(sequences, entries, strict=True):
            if "draft" in more:
                cache.states.plan_draft(sequence, count)
            elif count:
                cache.states.plan(sequence, count, [sequence.length + stop for stop in more])
        batch, _, rows = load_step(buffer, cache, sequences, counts)
        x = change(random_rows(rows, sum(counts), width, dtype=dtype))
        out = recurrent.recur(moved(layer, device), recurrent_inputs(s, x.to(device)), batch.runs(0))
        outputs.append(out := out[: sum(counts)].cpu())

        for index, (new, ours) in enumerate(
            zip(x[: sum(counts)].split(counts), out.split(counts), strict=True)
        ):
            if not len(new):
                continue
            sequence, (_, *more), text = sequences[index], entries[index], torch.cat((texts[index], new))
            exact, states = exact_recurrence(layer, text)
            # The queries, keys, state and changes are each rounded as operands, and the norm magnifies that.
            assert_near(ours, exact[-len(new) :], dtype, f"outputs of sequence {index} in {entries}")
            sequence.length += len(new)
            cache.states.advance(sequence)
            for length, slot in {**sequence.slots.earlier, len(text): sequence.slots.current}.items():
                state, history = s.split(cache.slots.layers[0][slot].cpu())
                assert_near(
                    state.flatten(1), states[length - 1].flatten(1), dtype, f"state {length} in {entries}"
                )
                last = pad(text[:length, : s.channels], (0, 0, 4, 0))[-4:]
                assert torch.equal(history.roll(-length, 0), last.float())
            cache.roll_back(sequence, len(text) - (len(new) - more[1] if "draft" in more else 0))
            texts[index] = text[: sequence.length]
    return outputs


def assert_near(ours, exact, dtype, what):
    errors = (ours.double() - exact).norm(dim=1) / exact.norm(dim=1)
    limit = 2 * torch.finfo(dtype).eps
    assert errors.square().mean().sqrt() <= limit and errors.max() <= 4 * limit, f"{what}: by row, {errors}"


# ---- Latent attention


def latent_variant(heads, size, rotary_size, query_rank=0, interleaved=True):
    def norm(width):
        return 1 + torch.randn(width) / 4, 0.01

    rotation = Rotation(1e4 ** -torch.linspace(0, 1, rotary_size // 2), 1.1, interleaved)
    cached, scale = latent.Latents(size, rotary_size), 1.5 * (size + rotary_size) ** -0.5
    return latent.Variant(
        cached, heads, scale, rotation, norm(size), norm(query_rank) if query_rank else None
    )


def turned(v, x, positions):
    """As complex numbers, whose dot product is the real part of a product with the conjugate."""
    pairs = (
        x.double().unflatten(-1, (-1, 2)) if v.rotation.interleaved else x.double().unflatten(-1, (2, -1)).mT
    )
    angles = (positions.float()[:, None, None] * v.rotation.frequencies).double()
    result = torch.view_as_complex(pairs.contiguous()) * torch.exp(1j * angles) * v.rotation.scale
    return torch.view_as_real(result).flatten(-2).to(x.dtype).double()


def check_latent(device, dtype, v, steps):
    device, (size, rotary_size) = torch.device(device), v.cached.head_sizes
    cache = PagedCache([v.cached], dtype, device)
    cache.pools[0].grow(sum(map(sum, steps)) // 16 + len(steps[0]) + 4)
    cache.pages(0).fill_(torch.nan)
    np.random.default_rng(0).shuffle(cache.pools[0].free)
    sequences, buffer, outputs = [cache.open() for _ in steps[0]], BatchBuffer(device), []
    entries, rank = (
        [torch.empty(0, size + rotary_size) for _ in sequences],
        len(v.query_norm[0]) if v.query_norm else 24,
    )
    norms = {
        name: norm and (norm[0].to(device), norm[1])
        for name, norm in vars(v).items()
        if name.endswith("norm")
    }
    there = replace(v, rotation=moved(v.rotation, device), **norms)

    def normed(x, gain, epsilon):
        return rms_norm(x.double(), gain.shape, gain.double(), epsilon)

    for counts in steps:
        batch, positions, rows = load_step(buffer, cache, sequences, counts)
        used = len(positions)
        compressed = random_rows(rows, used, rank + size + rotary_size, dtype=dtype)
        queries = random_rows(rows, used, v.heads, size + rotary_size, dtype=dtype)
        first = latent.append(there, compressed.to(device), batch.paged(0))[:used]
        absorbed, rotary = queries.to(device).split([size, rotary_size], 2)
        out = latent.attend(there, absorbed.transpose(0, 1).contiguous(), rotary, batch.paged(0))[:used]

        own, latents, keys = compressed[:used].split([rank, size, rotary_size], 1)
        assert_close(first, normed(own, *v.query_norm) if v.query_norm else own.double())
        new = torch.cat(
            (normed(latents, *v.latent_norm).to(dtype), turned(v, keys[:, None], positions)[:, 0]), 1
        )
        queries = torch.cat((queries[:used, :, :size], turned(v, queries[:used, :, size:], positions)), 2)
        expected = []
        for index, (q, entry) in enumerate(
            zip(queries.split(list(counts)), new.split(list(counts)), strict=True)
        ):
            seen = entries[index] = torch.cat((entries[index], entry))
            visible = torch.ones(len(q), len(seen)).tril(len(seen) - len(q))[:, None]
            weights = (q @ seen.T * v.scale).exp() * visible
            expected.append(weights / weights.sum(2, keepdim=True) @ seen[:, :size])
            sequences[index].length += len(q)
        assert_close(out, torch.cat(expected), 1.5)
        outputs.append(out)
    return outputs


def check_up_projection(device, dtype, kind, rows, heads, key_size, value_size, size):
    packed = gemcut.Linear(KINDS[kind](heads * (key_size + value_size), size).to(device))
    to_keys, to_values = (
        packed.dequantize().cpu().double().unflatten(0, (heads, -1)).split([key_size, value_size], 1)
    )
    queries, latents = (
        torch.randn(rows, heads, key_size + 8).to(dtype),
        torch.randn(rows, heads, size).to(dtype),
    )
    up = UpProjection(packed, heads, key_size, rows, dtype)
    assert_close(
        up.absorb(queries.to(device)[..., :-8]),
        torch.einsum("rhk,hkl->hrl", queries[..., :-8].double(), to_keys),
    )
    assert_close(
        up.expand(latents.to(device)), torch.einsum("rhl,hvl->rhv", latents.double(), to_values).flatten(1)
    )


# ---- Junctions


def check_junction(device, dtype, rows, width, addends, branches):
    def norm():
        gain, epsilon = torch.randn(width), float(torch.rand(()))
        ours = elementwise.Norm((gain / 4).to(device), torch.tensor([4.0], device=device), epsilon)
        return ours, lambda x: rms_norm(x.double(), [width], gain.double(), epsilon)

    wide = torch.randn(rows, width + 16).to(dtype)
    exact, given = wide[:, 8:-8].double(), wide.to(device, copy=True)
    addition, residual = None, given[:, 8:-8]
    if addends:
        values, norms = torch.randn(addends, rows, width).to(dtype), [norm() for _ in range(addends)]
        through, total = norm() if addends > 1 else (None, lambda x: x), 0
        for x, (_, apply) in zip(values, norms, strict=True):
            total = total + apply(x)
        exact = (exact + through[1](total)) * 0.75
        pairs = [(x.to(device), ours) for x, (ours, _) in zip(values, norms, strict=True)]
        addition = junction.Addition(pairs, through[0], torch.tensor([0.75], device=device))
    norms, outs = (
        [norm() for _ in range(branches)],
        [torch.empty_like(given)[:, 8:-8] for _ in range(branches)],
    )
    junction.join(residual, addition, [junction.Branch(outs[i], norms[i][0], 1 + i) for i in range(branches)])

    assert_close(residual, exact)
    assert torch.equal(given[:, :8].cpu(), wide[:, :8]) and torch.equal(given[:, -8:].cpu(), wide[:, -8:])
    for index, (out, (_, apply)) in enumerate(zip(outs, norms, strict=True)):
        assert_close(out, apply(exact) * (1 + index))
    (ours, apply), before = norm(), residual.cpu().double()
    junction.join(residual, None, [junction.Branch(residual, ours)])
    assert_close(residual, apply(before))
    assert_close(elementwise.squared_relu(wide.to(device, copy=True)), wide.double().relu().square())
