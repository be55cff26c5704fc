"""Speculative decoding in the fused loop, for `prompt_lookup_num_tokens` and `assistant_model`.

The token loop is the usual one, and chooses one token at a time. A step runs the drafted tokens along with
the newest one, so while the loop chooses what was drafted, its next logits are ready without another step.
Processors, criteria, streamers and seeds therefore behave just as they do without drafts.
"""

from array import array
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from gemcut.engine import drafts
from gemcut.engine.draws import indices
from gemcut.engine.parts import Unsupported
from gemcut.engine.runner import Runner
from gemcut.models.generation.call import Call, Prompt
from gemcut.models.generation.engine_client import FusedDecoding
from gemcut.routing.crossovers import FUSED_ROWS

# The arguments that transformers' assisted loop has beyond `_sample`'s.
ARGUMENTS = ("inputs_tensor", "assistant_model", "assistant_tokenizer")
_OTHER_WAYS = ("assistant_early_exit", "assistant_ensemble_weight", "use_mtp", "speculation_type")
FIRST_DRAFT = 4  # tokens in an assistant's first draft; it grows while drafts are accepted


class Drafting(NamedTuple):
    """The speculation that a call asks for."""

    assistant: Any  # None for prompt lookup
    tokens: int
    ngram: int


def read_drafting(call: Call, extras: dict[str, Any]) -> Drafting:
    """Raises `Unsupported` for what only transformers' own assisted loop does."""
    config = call.config
    if other := next(
        (name for name in _OTHER_WAYS if getattr(config, name, None) not in (None, False)), None
    ):
        raise Unsupported(f"it is assisted decoding with {other}")
    if extras.get("assistant_tokenizer") is not None:
        raise Unsupported("its assistant has another tokenizer")
    if len(call.input_ids) > 1:
        raise Unsupported("it is assisted decoding of a batch")
    if config.prompt_lookup_num_tokens is None:
        assistant = extras["assistant_model"]
        most = assistant.generation_config.num_assistant_tokens or config.num_assistant_tokens or FUSED_ROWS
        return Drafting(assistant, max(1, min(int(most), FUSED_ROWS - 1)), 0)
    ngram = config.max_matching_ngram_size or drafts.NGRAM
    if min(config.prompt_lookup_num_tokens, ngram) < 1:
        raise Unsupported("its prompt lookup is for no tokens")
    return Drafting(None, config.prompt_lookup_num_tokens, ngram)


class SpeculativeDecoding(FusedDecoding):
    """For a batch of one. It is also the loop's streamer, and so gets each token without a GPU sync."""

    _checked: Tensor  # the logits of the step that ran the draft

    def __init__(
        self, runner: Runner, call: Call, prompt: Prompt, drafting: Drafting, small: Runner | None
    ) -> None:
        super().__init__(runner, call, prompt)
        self._drafting, self._small, self._backoff = drafting, small, drafts.Backoff()
        self._count = min(drafting.tokens, FIRST_DRAFT) if small else drafting.tokens
        self._text = array("i", call.input_ids[0].tolist())
        self._taken, self._limit = len(self._text), len(self._text) + call.new_tokens
        self._draft: list[int] = []
        self._accepted = 0

    def prefill(self) -> Tensor:
        logits = super().prefill()
        self._assistant = None
        if self._small:
            self._small.network.refresh()
            self._assistant = drafts.Assistant(self._small, logits.shape[1])
        return logits

    def put(self, tokens: Tensor) -> None:
        self._text.extend(tokens.tolist())
        if self._call.streamer is not None:
            self._call.streamer.put(tokens)

    def end(self) -> None:
        if self._call.streamer is not None:
            self._call.streamer.end()

    def can_run_ahead(self) -> bool:
        """Drafting needs the newest token on the host, so the loop runs ahead only if no draft is likely."""
        if self._draft or not super().can_run_ahead():
            return False
        if self._backoff.pause:
            return True
        return not (self._assistant or drafts.look_up(self._text, 1, self._drafting.ngram))

    def advance(self, tokens: Tensor) -> Tensor:
        is_known, self._taken = len(self._text) > self._taken, self._taken + 1
        if self._draft:
            if self._accepted < len(self._draft) and self._text[-1] == self._draft[self._accepted]:
                self._accepted += 1
                return self._checked[self._accepted, None]
            self._settle()
        if self._backoff.allows() and is_known:
            self._draft, self._accepted = self._propose(), 0
        if not self._draft:
            return super().advance(tokens)

        rows, runner = 1 + len(self._draft), self._runner
        ids, positions = (
            indices([self._text[-1], *self._draft], tokens.device),
            self._positions + np.arange(rows),
        )
        if states := self._cache.states:
            states.roll_back(self._sequences[0], self._sequences[0].length)
            states.plan_draft(self._sequences[0], rows)
        hidden = runner.run(self._cache, [(self._sequences[0], rows)], ids, positions)
        self._checked = self._network.logits(hidden)
        self._move(rows)
        return self._checked[:1]

    def _propose(self) -> list[int]:
        # No token follows the last, and no draft may reach a rescaling of the rotary embedding.
        wanted = self._limit - len(self._text) - 1
        count = int(min(self._count, self._fixed_length - self._greatest - 1))
        if min(count, wanted) < 1:
            return []
        if self._assistant:
            return self._assistant.draft(
                {0: self._text}, min(count, wanted), lambda logits, *_: logits.argmax(1)
            )[0]
        # Not cut to what is wanted: spare rows cost less than recording a graph for each shorter draft.
        return drafts.look_up(self._text, count, self._drafting.ngram)

    def _settle(self) -> None:
        """Rolls the cache back over the rejected tokens, and adapts the length of the next draft."""
        missed, self._draft = len(self._draft) - self._accepted, []
        self._cache.roll_back(self._sequences[0], self._sequences[0].length - missed)
        self._move(-missed)
        self._backoff.judge(self._accepted)
        if self._assistant:
            self._count = min(max(self._count - 1, 2) if missed else self._count + 2, self._drafting.tokens)

    def _move(self, rows: int) -> None:
        self._positions, self._greatest = self._positions + rows, self._greatest + rows
