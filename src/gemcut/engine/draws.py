"""Sampling and log-probabilities for rows of different requests. Nothing here waits for the GPU.

A token is drawn as the argmax of probability / exponential noise, which is the Gumbel-max trick. A seeded
request's noise depends only on its seed and the token's position, so neither batching nor speculation
changes it.
"""

from array import array
from collections.abc import Sequence
from hashlib import blake2b
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gemcut.backend.torch.ops import sampling
from gemcut.backend.torch.ops.native import upload
from gemcut.backend.torch.ops.sampling import Sampling
from gemcut.engine.request import Request


class Row(NamedTuple):
    """Logits for the token that follows a request's own and then `draft`."""

    request: Request
    draft: Sequence[int] = ()


def indices(values: Sequence[int] | np.ndarray, device: torch.device) -> Tensor:
    return upload(torch.from_numpy(np.asarray(values, np.int64)), device)


class Drawer:
    def __init__(self, device: torch.device, use_kernel: bool) -> None:
        self._device, self._use_kernel = device, use_kernel
        self._generator = torch.Generator(device)
        self._failed = torch.zeros(
            1, dtype=torch.long, device=device
        )  # the op's flag; not read, as it names no row
        self._packed: tuple[list[Sampling], Tensor] | None = None

    def __call__(self, logits: Tensor, rows: list[Row]) -> tuple[Tensor, Tensor]:
        """Each row's token, and whether its scores could be sampled. If not, the token is still in range."""
        scores = self._adjusted(logits, rows)
        penalised = [index for index, row in enumerate(rows) if row.request.sampling.penalty != 1]
        seen = None
        if penalised:
            seen = torch.zeros(logits.shape, dtype=torch.bool, device=self._device)
            seen.view(-1).index_fill_(0, self._history(rows, penalised, logits.shape[1], True), True)
        places = [(request, len(request.tokens) + len(draft)) for request, draft in rows]
        return self.draw(scores, places, seen), scores.amax(1).isfinite()

    def draw(self, scores: Tensor, places: list[tuple[Request, int]], seen: Tensor | None = None) -> Tensor:
        """Samples without `_adjusted`. `places` has each row's request, and the position of its token."""
        settings = [request.sampling for request, _ in places]
        if self._packed is None or self._packed[0] != settings:
            self._packed = settings, sampling.pack(settings, self._device)
        use_kernel = self._use_kernel and scores.dtype != torch.float64
        op = sampling.sample if use_kernel else sampling.sample_reference
        return op(scores, self._packed[1], self._noise(places, scores.shape[1]), seen, self._failed)

    def _noise(self, places: list[tuple[Request, int]], vocabulary: int) -> Tensor | None:
        greedy = [index for index, (request, _) in enumerate(places) if not request.options.draws]
        if len(greedy) == len(places):
            return None
        noise = torch.empty(len(places), vocabulary, dtype=torch.float32, device=self._device)
        if any(request.seed is None and request.options.draws for request, _ in places):
            noise.exponential_()
        for index, (request, position) in enumerate(places):
            if request.seed is not None and request.options.draws:
                digest = blake2b(b"%x %x" % (request.seed, position), digest_size=8).digest()
                noise[index].exponential_(generator=self._generator.manual_seed(int.from_bytes(digest)))
        if greedy:  # under equal noise the most probable token wins
            noise.index_fill_(0, indices(greedy, self._device), 1)
        return noise

    def _adjusted(self, logits: Tensor, rows: list[Row]) -> Tensor:
        """Applies what the sampling kernel lacks: biases, presence and frequency penalties, constraints."""
        biased, counted, constrained = [], [], []
        for index, (request, _) in enumerate(rows):
            if request.options.logit_bias:
                biased.append(index)
            if request.options.presence_penalty or request.options.frequency_penalty:
                counted.append(index)
            if request.constraint:
                constrained.append(index)
        if not (biased or counted or constrained):
            return logits

        scores, device = logits.to(torch.float32, copy=True).contiguous(), self._device
        vocabulary = scores.shape[1]
        if biased:
            biases = {
                index * vocabulary + token: bias
                for index in biased
                for token, bias in (rows[index].request.options.logit_bias or {}).items()
            }
            scores.view(-1).index_add_(0, indices(list(biases), device), self._floats(list(biases.values())))
        if counted:
            places = self._history(rows, counted, vocabulary, False)
            counts = torch.zeros_like(scores)
            counts.view(-1).index_add_(0, places, counts.new_ones(len(places)))
            options = [row.request.options for row in rows]
            penalties = self._floats([(one.frequency_penalty, one.presence_penalty) for one in options])
            scores.addcmul_(counts, penalties[:, :1], value=-1)
            scores.addcmul_(counts.clamp_(max=1), penalties[:, 1:], value=-1)
        if constrained:
            masks = bytearray().join(
                row.request.constraint.allowed() for row in rows if row.request.constraint
            )
            octets = upload(torch.frombuffer(masks, dtype=torch.uint8), device).view(len(constrained), -1, 1)
            bits = (octets >> torch.arange(8, dtype=torch.uint8, device=device) & 1).flatten(1)
            where = indices(constrained, device)
            scores.index_copy_(0, where, scores[where].masked_fill_(bits[:, :vocabulary] == 0, -torch.inf))
        return scores

    def _history(self, rows: list[Row], chosen: list[int], vocabulary: int, with_prompt: bool) -> Tensor:
        """The tokens that the chosen rows follow, as indices into the flat logits.

        They are sent anew at each step, so that pre-emption and missed drafts have no state to undo.
        """
        tokens, lengths = array("i"), [0] * len(rows)
        for index in chosen:
            (request, draft), before = rows[index], len(tokens)
            tokens += request.tokens if with_prompt else request.tokens[len(request.answer.prompt) :]
            tokens.extend(draft)
            lengths[index] = len(tokens) - before
        if not tokens:
            return torch.empty(0, dtype=torch.long, device=self._device)
        row = torch.repeat_interleave(indices(lengths, self._device), output_size=len(tokens))
        return row * vocabulary + upload(torch.frombuffer(tokens, dtype=torch.int32), self._device)

    def _floats(self, values: list) -> Tensor:
        return upload(torch.from_numpy(np.array(values, np.float32)), self._device)


def score(logits: Tensor, tokens: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """For each row, the log-probabilities of its token and then of the `top` likeliest, and those tokens."""
    logprobs, chosen = logits.log_softmax(1, dtype=torch.float32), tokens[:, None]
    if top:
        chosen = torch.cat((chosen, logprobs.topk(top).indices), 1)
    return logprobs.gather(1, chosen), chosen
