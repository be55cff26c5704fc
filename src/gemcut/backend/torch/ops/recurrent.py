"""Gated DeltaNet and Mamba-2 over a ragged batch. kernels/recurrent/recurrent.h has their equations."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu, softplus

from gemcut.backend.torch.ops.native import TYPE_CODES, address, launch
from gemcut.core import recurrent
from gemcut.core.recurrent import TAPS
from gemcut.formats.tiles import ceil_div

ZEROS = -1  # as a slot to start from
NOWHERE = -1  # as a slot to write to
UNLIMITED = 0.0, math.inf
_LENGTH_EPSILON = 1e-6


@dataclass(frozen=True)
class RecurrentState:
    """What a recurrent layer declares that it keeps for each sequence: a float32 slot."""

    kind: Literal["delta_net", "mamba"]
    heads: int
    key_heads: int
    key_size: int
    value_size: int

    @property
    def channels(self) -> int:
        """Of the convolution."""
        return 2 * self.key_heads * self.key_size + self.heads * self.value_size

    @property
    def first_channels(self) -> tuple[int, int, int]:
        """Of the queries, the keys and the values. Mamba has them the other way round, as x, B and C."""
        keys, values = self.key_heads * self.key_size, self.heads * self.value_size
        return (0, keys, 2 * keys) if self.kind == "delta_net" else (values + keys, values, 0)

    @property
    def floats(self) -> int:
        return self.heads * self.key_size * self.value_size + TAPS * self.channels

    @property
    def chunk_bytes(self) -> tuple[int, int, int]:
        """Of prefill's three kinds of scratch memory."""
        values = self.heads * ceil_div(self.value_size, 64) * recurrent.VALUES_BYTES
        return 2 * self.key_heads * recurrent.VECTORS_BYTES, values, self.heads * recurrent.COUPLINGS_BYTES

    def split(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Views of the states, [..., heads, key size, value size], and histories, [..., TAPS, channels]."""
        states, histories = slots.split([self.floats - TAPS * self.channels, TAPS * self.channels], -1)
        return states.unflatten(-1, (self.heads, self.key_size, -1)), histories.unflatten(-1, (TAPS, -1))


@dataclass(frozen=True)
class Layer:
    """One layer's parameters, in float32."""

    state: RecurrentState
    taps: Tensor  # [channels, TAPS]
    tap_biases: Tensor | None
    log_rates: Tensor  # [heads]
    step_biases: Tensor
    skips: Tensor | None  # Mamba's
    gains: Tensor  # [value size], or Mamba's [heads * value size]
    norm_width: int
    epsilon: float
    step_limits: tuple[float, float] = UNLIMITED  # of dt. As in transformers, they hold in prefill alone


class Inputs(NamedTuple):
    """Views of the projections' results, each as [rows, key heads, what belongs to one key head]."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    gates: Tensor
    steps: Tensor
    betas: Tensor | None = None  # Gated DeltaNet's


@dataclass(frozen=True)
class Runs:
    """Where a batch's sequences keep their states in one layer. recurrent.h describes the int32 arrays."""

    slots: Tensor
    address: Tensor  # int64 [1]: that of `slots`
    stepped: Tensor  # [count, 6]: the runs that go a token at a time
    scanned: Tensor  # those that go a chunk at a time
    chunks: Tensor  # [count, 3]
    targets: Tensor


def recur(layer: Layer, inputs: Inputs, runs: Runs) -> Tensor:
    """[rows, heads * value size]. Also writes the targets' slots. Rows in no run end up undefined."""
    x, state = inputs.values, layer.state
    if not x.is_cuda:
        return recur_reference(layer, inputs, runs)
    out = x.new_empty(len(x), state.heads * state.value_size)
    call = _describe(layer, inputs, runs, out)
    if count := len(runs.scanned):
        scratch = [x.new_empty(len(runs.chunks), size, dtype=torch.uint8) for size in state.chunk_bytes]
        call.vectors, call.convolved_values, call.couplings = map(address, scratch)
        call.runs, call.run_count = address(runs.scanned), count
        call.least_step, call.most_step = layer.step_limits
        for kernel in ("recurrent_convolve", "recurrent_couple", "recurrent_scan"):
            launch(kernel, out, call)
    call.finishes = state.kind == "delta_net" and not count
    if count := len(runs.stepped):
        call.runs, call.run_count = address(runs.stepped), count
        call.least_step, call.most_step = UNLIMITED
        launch("recurrent_step", out, call)
    if not call.finishes:
        launch("recurrent_norm", out, call)
    return out


def _describe(layer: Layer, inputs: Inputs, runs: Runs, out: Tensor) -> recurrent.Recurrence:
    state = layer.state
    call = recurrent.Recurrence(
        *(recurrent.Columns(address(x), *x.stride()[:2]) for x in inputs if x is not None),
        out=address(out),
        slots=address(runs.address),
        chunks=address(runs.chunks),
        targets=address(runs.targets),
        taps=address(layer.taps),
        tap_biases=address(layer.tap_biases),
        log_rates=address(layer.log_rates),
        step_biases=address(layer.step_biases),
        skips=address(layer.skips),
        gains=address(layer.gains),
        epsilon=layer.epsilon,
        kind=recurrent.KIND_CODES[state.kind],
        type=TYPE_CODES[out.dtype],
        rows=len(out),
        chunk_count=len(runs.chunks),
        heads=state.heads,
        key_heads=state.key_heads,
        key_size=state.key_size,
        value_size=state.value_size,
        norm_width=layer.norm_width,
    )
    call.query_channel, call.key_channel, call.value_channel = state.first_channels
    return call


def recur_reference(layer: Layer, inputs: Inputs, runs: Runs) -> Tensor:
    shape, x = layer.state, inputs.values
    by_channel = sorted(zip(shape.first_channels, inputs[:3], strict=True), key=lambda pair: pair[0])
    raw = torch.cat([columns.flatten(1) for _, columns in by_channel], 1).float()
    steps = softplus(inputs.steps.flatten(1).float() + layer.step_biases)
    betas = None if inputs.betas is None else inputs.betas.flatten(1).float().sigmoid()
    out = raw.new_zeros(len(x), shape.heads, shape.value_size)

    for listed, limits in ((runs.scanned, layer.step_limits), (runs.stepped, UNLIMITED)):
        for first, tokens, cached, source, *_ in listed.tolist():
            if tokens:
                rows = slice(first, first + tokens)
                slot = raw.new_zeros(shape.floats) if source == ZEROS else runs.slots[source].clone()
                dt = steps[rows].clamp(*limits)
                walk = _Walk(layer, slot, cached, raw[rows], dt, dt if betas is None else betas[rows])
                for token, target in enumerate(runs.targets[rows].tolist()):
                    out[first + token] = walk.step(token)
                    if target != NOWHERE:
                        runs.slots[target] = slot

    out, gates = out.flatten(1), silu(inputs.gates.flatten(1).float())
    before, after = (1, gates) if shape.kind == "delta_net" else (gates, 1)
    normed = rms_norm(
        (out * before).unflatten(1, (-1, layer.norm_width)), [layer.norm_width], eps=layer.epsilon
    )
    return ((normed.view(len(x), -1, len(layer.gains)) * layer.gains).flatten(1) * after).to(x.dtype)


class _Walk:
    """One run, a token at a time, in a copy of its slot."""

    def __init__(
        self, layer: Layer, slot: Tensor, cached: int, raw: Tensor, steps: Tensor, strengths: Tensor
    ) -> None:
        shape, self._layer, self._cached, self._raw = layer.state, layer, cached, raw
        self._state, self._history = shape.split(slot)
        self._decays, self._strengths = (-layer.log_rates.exp() * steps).exp(), strengths

        padded = torch.cat((self._history.roll(-cached, 0)[1:], raw))
        convolved = (padded.unfold(0, TAPS, 1) * layer.taps).sum(2)
        convolved = silu(convolved + (0 if layer.tap_biases is None else layer.tap_biases))
        sizes = (
            (shape.key_heads, shape.key_size),
            (shape.key_heads, shape.key_size),
            (shape.heads, shape.value_size),
        )
        queries, keys, self._values = (
            convolved[:, first : first + count * size].unflatten(1, (count, size))
            for first, (count, size) in zip(shape.first_channels, sizes, strict=True)
        )
        if shape.kind == "delta_net":
            queries, keys = _unit(queries) * shape.key_size**-0.5, _unit(keys)
        self._queries, self._keys = (
            heads.repeat_interleave(shape.heads // shape.key_heads, 1)[:, :, None]
            for heads in (queries, keys)
        )

    def step(self, token: int) -> Tensor:
        state, skips, key, value = (
            self._state,
            self._layer.skips,
            self._keys[token],
            self._values[token, :, None],
        )
        self._history[(self._cached + token) % TAPS] = self._raw[token]
        state *= self._decays[token, :, None, None]
        change = value - key @ state if skips is None else value
        state.addcmul_(key.mT, change * self._strengths[token, :, None, None])
        out = self._queries[token] @ state
        return (out if skips is None else out + skips[:, None, None] * value)[:, 0]


def _unit(heads: Tensor) -> Tensor:
    return heads * torch.rsqrt(heads.square().sum(2, keepdim=True) + _LENGTH_EPSILON)
