"""The token loop. It gives what transformers' `_sample` gives, and keeps the GPU a step ahead."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Request(NamedTuple):
    """The arguments of `_sample`, in its order."""

    input_ids: Tensor
    processors: Any
    criteria: Any
    config: Any
    synced_gpus: bool
    streamer: Any
    inputs: dict[str, Any]  # for the model

    @property
    def limit(self) -> int:
        """The length at which it should end. A caller's own criterion takes the place of the config's."""
        return max(self.criteria.max_length or self.config.max_length, self.input_ids.shape[1] + 1)


class _Readback:
    """Brings a step's outcome to the host without waiting for the work queued after it."""

    def __init__(self, rows: int, device: torch.device) -> None:
        self._values = torch.empty(2, rows, dtype=torch.long, device="cpu", pin_memory=device.type == "cuda")
        self._arrived = torch.cuda.Event() if device.type == "cuda" else None

    def send(self, tokens: Tensor, unfinished: Tensor) -> None:
        self._values.copy_(torch.stack((tokens, unfinished)), non_blocking=True)
        if self._arrived:
            self._arrived.record()

    def receive(self) -> tuple[Tensor, bool]:
        if self._arrived:
            self._arrived.synchronize()
        return self._values[0].clone(), bool(self._values[1].any())


def sample(request: Request, logits: Tensor, advance: Callable[[Tensor], Tensor]) -> dict[str, Any]:
    """Goes on from the prompt's logits. Returns the sequences, and the scores and logits if asked for."""
    input_ids, processors, criteria, config, _, streamer, _ = request
    all_scores: Any = () if config.return_dict_in_generate and config.output_scores else None
    all_logits: Any = () if config.return_dict_in_generate and config.output_logits else None
    pads_finished_rows = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
    unfinished = torch.ones(len(input_ids), dtype=torch.bool, device=input_ids.device)
    limit = request.limit
    readback = _Readback(len(input_ids), input_ids.device)

    while True:
        logits = logits.to(torch.float32, copy=True)
        scores = processors(input_ids, logits)
        if all_scores is not None:
            all_scores += (scores,)
        if all_logits is not None:
            all_logits += (logits,)
        tokens = torch.multinomial(scores.softmax(-1), 1)[:, 0] if config.do_sample else scores.argmax(-1)
        if pads_finished_rows and len(tokens) > 1:  # a single row ends the loop when it finishes
            tokens = torch.where(unfinished, tokens, config._pad_token_tensor)
        input_ids = torch.cat((input_ids, tokens[:, None]), 1)
        unfinished = unfinished & ~torch.as_tensor(criteria(input_ids, all_scores), dtype=torch.bool)
        readback.send(tokens, unfinished)

        # The next step is queued before anyone knows that it is needed. It draws no random number and
        # runs no code of the caller's, so an unneeded one leaves no trace.
        ahead = advance(tokens) if input_ids.shape[1] < limit else None
        tokens_on_host, going_on = readback.receive()
        if streamer is not None:
            streamer.put(tokens_on_host)
        if not going_on:
            break
        logits = advance(tokens) if ahead is None else ahead

    if streamer is not None:
        streamer.end()
    return {"sequences": input_ids, "scores": all_scores, "logits": all_logits}
