"""The token loop. It gives what transformers' `_sample` gives, and keeps the GPU a step ahead of the host."""

from itertools import accumulate, pairwise
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from gemcut.errors import SamplingError
from gemcut.models import compat
from gemcut.models.generation.call import Call
from gemcut.models.generation.sampling import Chooser
from gemcut.models.generation.stopping import Stopping


class Decoding(Protocol):
    """One call's source of logits, [rows, vocabulary]. Each step may overwrite those of the one before."""

    def prefill(self) -> Tensor: ...

    def advance(self, tokens: Tensor) -> Tensor: ...

    def can_run_ahead(self) -> bool:
        """Whether the next `advance` would be harmless if it proved unneeded."""

    def fill_cache(self, steps: int) -> None:
        """Leaves the call's cache as it would be after the prompt and that many steps."""


class _Text:
    """The token ids so far. They are concatenated only on demand, which saves most steps a kernel."""

    def __init__(self, input_ids: Tensor) -> None:
        self._joined, self.length = input_ids, input_ids.shape[1]
        self._later: list[Tensor] = []

    def append(self, tokens: Tensor) -> None:
        self._later.append(tokens)
        self.length += 1

    def __call__(self) -> Tensor:
        if self._later:
            later = self._later[0][:, None] if len(self._later) == 1 else torch.stack(self._later, 1)
            self._joined, self._later = torch.cat((self._joined, later), 1), []
        return self._joined


class _Readback:
    """Copies a step's results to the host, without waiting for the work that is queued after them."""

    def __init__(self, device: torch.device) -> None:
        self._arrived = torch.cuda.Event() if device.type == "cuda" else None
        self._values: Tensor | None = None

    def send(self, *parts: Tensor | None) -> None:
        """Each step must send parts of the same sizes."""
        present = [part for part in parts if part is not None]
        values = torch.cat(present) if len(present) > 1 else present[0]
        if self._values is None:
            self._values = torch.empty_like(values, device="cpu", pin_memory=values.is_cuda)
            self._ends = list(accumulate((0 if part is None else len(part) for part in parts), initial=0))
        self._values.copy_(values, non_blocking=True)
        if self._arrived:
            self._arrived.record()

    def receive(self) -> list[list[int]]:
        assert self._values is not None
        if self._arrived:
            self._arrived.synchronize()
        values = self._values.tolist()
        return [values[first:end] for first, end in pairwise(self._ends)]


def generate(call: Call, decoding: Decoding, logits: Tensor, chooser: Chooser) -> Any:
    """Decodes from the prompt's logits on, and returns what `_sample` would."""
    config, streamer, new_tokens, steps = call.config, call.streamer, call.new_tokens, 0
    text, stopping, readback = _Text(call.input_ids), Stopping(call), _Readback(call.input_ids.device)

    while True:
        tokens, failed = chooser(text, logits)
        text.append(tokens := stopping.pad(tokens))
        readback.send(tokens, stopping.ask(text, chooser.scores), failed)

        # The next step is queued before anyone knows that it is needed. It draws no random number and
        # runs no code of the caller's, so an unneeded one leaves no trace.
        ahead = decoding.advance(tokens) if steps + 1 < new_tokens and decoding.can_run_ahead() else None
        chosen, verdicts, failures = readback.receive()
        if any(failures):
            raise SamplingError(
                "a row's scores hold NaN or +inf, or are all -inf, so no token can be drawn; look for an "
                "overflow (bfloat16 has more range than float16), or for processors that rule out every token"
            )
        if streamer is not None:
            streamer.put(torch.tensor(chosen, dtype=torch.long, device="cpu"))
        if stopping.update(chosen, verdicts, text.length):
            break
        logits, steps = decoding.advance(tokens) if ahead is None else ahead, steps + 1

    if streamer is not None:
        streamer.end()
    if call.shows_cache:
        decoding.fill_cache(steps)
    if not config.return_dict_in_generate:
        return text()
    cache = {compat.cache_output(): call.cache if call.shows_cache else None}
    return GenerateDecoderOnlyOutput(sequences=text(), scores=chooser.scores, logits=chooser.logits, **cache)
