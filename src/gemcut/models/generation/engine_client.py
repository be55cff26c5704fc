"""The fused loop: a call's rows as the engine's sequences. Padding is dropped, and never computed."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gemcut.backend.torch.ops.native import upload
from gemcut.engine import scheduler
from gemcut.engine.cache import PagedCache, Sequence, paged, recurrent
from gemcut.engine.parts import Unsupported
from gemcut.engine.runner import Runner
from gemcut.models.generation import caches
from gemcut.models.generation.call import Call, Prompt

SPARE_TOKENS = 64  # the least room reserved for new tokens; calls often stop far short of their limit


class FusedDecoding:
    def __init__(self, runner: Runner, call: Call, prompt: Prompt) -> None:
        """Raises `Unsupported` for a prompt that the engine would not compute as the model does."""
        self._runner, self._network, self._call, self._prompt = runner, runner.network, call, prompt
        mask, layers = prompt.mask, runner.network.cached
        if not mask[:, -1].all():
            raise Unsupported("the batch is padded on the right")
        # In transformers, masked tokens still take up places in a sliding window.
        windows = [one.window for one in paged(layers).values() if one.window]
        if windows and min(windows) < mask.shape[1] + call.new_tokens and (mask[:, :-1] > mask[:, 1:]).any():
            raise Unsupported("the attention mask has gaps, and the model has sliding windows")
        # They also decay a recurrent state, and take a place in its convolution.
        if (
            recurrent(layers)
            and not prompt.forward
            and (~mask & (mask.cumsum(1) > 0))[:, prompt.past :].any()
        ):
            raise Unsupported("the attention mask has gaps, and the model has recurrent layers")
        is_shifted = (prompt.positions[:, -1] != mask.shape[1] - 1).any()
        limit = runner.network.padding_counts_from
        if is_shifted and mask.shape[1] + call.new_tokens >= limit:
            raise Unsupported(f"past {limit} tokens the model's attention depends on a row's padding")
        caches.check(call.cache, layers, len(mask), prompt.past)
        self.continues_cache = prompt.past > 0 and not prompt.forward  # whose prefill leaves it intact
        self._positions = prompt.positions[:, -1] + 1  # of the next tokens
        self._greatest = int(self._positions.max())
        self._fixed_length = min((rotary.fixed_length for rotary in self._network.rotaries), default=np.inf)
        if not call.config.use_cache and self._greatest + call.new_tokens > self._fixed_length:
            raise Unsupported(
                "use_cache is off, and cached keys would miss a rescaling of the rotary embedding"
            )

    def prefill(self) -> Tensor:
        call, prompt, network = self._call, self._prompt, self._network
        if prompt.forward:
            return self._follow_forward(prompt.forward())
        # generate() has repeated each row for `num_return_sequences`, so one of them is run and then forked.
        copies = 1 if prompt.past else call.config.num_return_sequences or 1
        mask, tokens, positions = prompt.mask[::copies], prompt.tokens[::copies], prompt.positions[::copies]
        new, budget = mask[:, prompt.past :], scheduler.STEP_TOKENS
        if call.config.prefill_chunk_size:
            budget = min(budget, call.config.prefill_chunk_size * len(mask))

        network.refresh()
        self._rescale(int(prompt.positions.max()), 0)
        sequences = self._open(mask, copies, budget)
        tokens = tokens.flatten(0, 1)
        if not new.all():
            tokens = tokens[upload(torch.from_numpy(np.flatnonzero(new)), tokens.device)]
        logits = self._run(sequences, new.sum(1).tolist(), tokens, positions[new], budget)
        if copies == 1:
            self._sequences = sequences
            return logits
        self._sequences = self._cache.fork(sequences, copies)
        return logits.repeat_interleave(copies, 0)

    def advance(self, tokens: Tensor) -> Tensor:
        positions, self._positions = self._positions, self._positions + 1
        self._rescale(self._greatest, self._fixed_length)
        self._greatest += 1
        if (states := self._cache.states) and self._call.shows_cache:  # a run-ahead step may be undone
            for sequence in self._sequences:
                states.roll_back(sequence, sequence.length)
                states.keep(sequence)
        return self._run(self._sequences, [1] * len(tokens), tokens, positions, scheduler.STEP_TOKENS)

    def can_run_ahead(self) -> bool:
        return self._greatest < self._fixed_length  # rescaling changes the rotary module

    def fill_cache(self, steps: int) -> None:
        mask = np.pad(self._prompt.mask, ((0, 0), (0, steps)), constant_values=True)
        for sequence, length in zip(self._sequences, mask.sum(1).tolist(), strict=True):
            self._cache.roll_back(sequence, length)
        caches.copy_out(self._cache, self._call.cache, self._sequences, mask, self._prompt.past)

    def _follow_forward(self, logits: Tensor) -> Tensor:
        """Takes over from the model's own forward, which has run the prompt into the call's cache."""
        mask = self._prompt.mask
        self._prompt = replace(self._prompt, past=mask.shape[1], forward=None)
        self._network.refresh()
        self._rescale(self._greatest - 1, 0)
        self._sequences = self._open(mask, 1, 1)
        if not self._call.shows_cache:
            self._call.cache.layers.clear()  # for their memory
        return logits

    def _open(self, mask: np.ndarray, copies: int, budget: int) -> list[Sequence]:
        """Makes the paged cache, and copies in whatever the caller's own cache holds."""
        call, past, layers = self._call, self._prompt.past, self._network.cached
        keeps_all = call.shows_cache and caches.wants_all_tokens(call.cache, layers)
        cache = self._cache = PagedCache(layers, self._network.dtype, self._runner.graphs.device, keeps_all)
        spare = min(call.new_tokens - 1, max(SPARE_TOKENS, mask.shape[1] // 8))
        cache.reserve(mask.sum(1).tolist(), copies, spare, budget)
        if cache.states:
            cache.slots.grow(self._slots_needed(len(mask), copies))
        sequences = [cache.open(length) for length in mask[:, :past].sum(1).tolist()]
        if past:
            caches.copy_in(call.cache, cache, sequences, mask[:, :past])
        return sequences

    def _slots_needed(self, prompts: int, copies: int) -> int:
        """Slots for recurrent states. One that forks share, or that the caller will get, needs a second."""
        return prompts * (2 * copies if self._call.shows_cache else copies + (copies > 1))

    def _run(
        self,
        sequences: list[Sequence],
        waiting: list[int],
        tokens: Tensor,
        positions: np.ndarray,
        budget: int,
    ) -> Tensor:
        """Runs each sequence's `waiting` tokens, in steps of at most `budget`. Returns its last logits."""
        lasts, end = [], 0
        for chunks in scheduler.steps(waiting, budget):
            counts = [chunk.tokens for chunk in chunks]
            rows = slice(end, end := end + sum(counts))
            x = tokens if len(tokens) == end - rows.start else tokens[rows]
            step = [(sequences[chunk.sequence], chunk.tokens) for chunk in chunks]
            hidden = self._runner.run(self._cache, step, x, positions[rows])
            if len(x) > len(chunks):
                for sequence, _ in step:
                    self._cache.trim(sequence)
            last = _last_rows(hidden, counts if chunks[-1].is_last else counts[:-1])
            lasts.append(last if end == len(tokens) else last.clone())
        return self._network.logits(lasts[0] if len(lasts) == 1 else torch.cat(lasts))

    def _rescale(self, position: int, threshold: float) -> None:
        """Lets length-dependent RoPE, such as LongRoPE, see `position` once it has reached `threshold`."""
        if threshold <= position and self._fixed_length < np.inf:
            for rotary in self._network.rotaries:
                rotary.follow(position)


def _last_rows(hidden: Tensor, counts: list[int]) -> Tensor:
    """The last row of each chunk, given the row counts of the first chunks in `hidden`."""
    if len(counts) == len(hidden):
        return hidden
    if len(set(counts)) == 1:
        return hidden[counts[0] - 1 : sum(counts) : counts[0]]
    return hidden[upload(torch.from_numpy(np.cumsum(counts, dtype=np.int64) - 1), hidden.device)]
