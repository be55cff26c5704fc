"""The token loop. It gives what transformers' `_sample` gives, and keeps the GPU a step ahead of the host."""

from typing import Any, Protocol

import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from gemcut.errors import SamplingError
from gemcut.models import compat
from gemcut.models.generation.call import Call
from gemcut.models.generation.sampling import Chooser


class Decoding(Protocol):
    """One call's source of logits, [rows, vocabulary]. Each step may overwrite those of the one before."""

    def prefill(self) -> Tensor: ...

    def advance(self, tokens: Tensor) -> Tensor: ...

    def can_run_ahead(self) -> bool:
        """Whether the next `advance` would be harmless if it proved unneeded."""

    def fill_cache(self, steps: int) -> None:
        """Leaves the call's cache as it would be after the prompt and that many steps."""


class _Readback:
    """Brings a step's outcome to the host without waiting for the work queued after it."""

    def __init__(self, rows: int, device: torch.device) -> None:
        on_gpu = device.type == "cuda"
        self._values = torch.empty(2 * rows + 1, dtype=torch.long, device="cpu", pin_memory=on_gpu)
        self._arrived = torch.cuda.Event() if on_gpu else None
        self._rows = rows

    def send(self, tokens: Tensor, finished: Tensor, failed: Tensor) -> None:
        self._values.copy_(torch.cat((tokens, finished, failed)), non_blocking=True)
        if self._arrived:
            self._arrived.record()

    def receive(self) -> tuple[Tensor, bool]:
        """The tokens, and whether every row has finished."""
        if self._arrived:
            self._arrived.synchronize()
        tokens, finished, failed = self._values.split(self._rows)
        if failed.item():
            raise SamplingError(
                "a row's scores hold NaN or +inf, or are all -inf, so no token can be drawn; look for an "
                "overflow (bfloat16 has more range than float16), or for processors that rule out every token"
            )
        return tokens.clone(), bool(finished.all())


def generate(call: Call, decoding: Decoding, logits: Tensor, chooser: Chooser) -> Any:
    """Goes on from the prompt's logits, and returns what `_sample` would."""
    input_ids, _, criteria, config, _, streamer, _ = call
    rows, new_tokens = len(input_ids), call.new_tokens
    # A single row ends the loop when it finishes.
    pads_finished_rows = rows > 1 and any(hasattr(criterion, "eos_token_id") for criterion in criteria)
    finished = torch.zeros(rows, dtype=torch.long, device=input_ids.device)
    readback, steps = _Readback(rows, input_ids.device), 0

    while True:
        tokens, failed = chooser(input_ids, logits)
        if pads_finished_rows:
            tokens = torch.where(finished.bool(), compat.pad_token(config), tokens)
        input_ids = torch.cat((input_ids, tokens[:, None]), 1)
        finished |= torch.as_tensor(criteria(input_ids, chooser.scores), dtype=torch.bool)
        readback.send(tokens, finished, failed)

        # The next step is queued before anyone knows that it is needed. It draws no random number and
        # runs no code of the caller's, so an unneeded one leaves no trace.
        ahead = decoding.advance(tokens) if steps + 1 < new_tokens and decoding.can_run_ahead() else None
        tokens_on_host, is_done = readback.receive()
        if streamer is not None:
            streamer.put(tokens_on_host)
        if is_done:
            break
        logits, steps = decoding.advance(tokens) if ahead is None else ahead, steps + 1

    if streamer is not None:
        streamer.end()
    if call.shows_cache:
        decoding.fill_cache(steps)
    if not config.return_dict_in_generate:
        return input_ids
    cache = {compat.cache_output(): call.cache if call.shows_cache else None}
    return GenerateDecoderOnlyOutput(
        sequences=input_ids, scores=chooser.scores, logits=chooser.logits, **cache
    )
