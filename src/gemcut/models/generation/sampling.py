"""A call's logits processors. The usual ones are fused with the draw, and the others run as they are."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from gemcut.backend.torch.ops.sampling import Sampling
from gemcut.engine.sampler import Sampler
from gemcut.models.generation.call import Call

# The processors that the sampling kernel replaces, in its order, with the attribute that holds each setting.
_FUSED = {
    RepetitionPenaltyLogitsProcessor: "penalty",
    TemperatureLogitsWarper: "temperature",
    TopKLogitsWarper: "top_k",
    TopPLogitsWarper: "top_p",
    MinPLogitsWarper: "min_p",
}


class Chooser:
    """Gives each step's tokens, and collects the scores and logits if the caller wants them."""

    def __init__(self, call: Call, use_kernel: bool) -> None:
        config = call.config
        self.scores: Any = () if config.return_dict_in_generate and config.output_scores else None
        self.logits: Any = () if config.return_dict_in_generate and config.output_logits else None
        self._draws, self._use_kernel = bool(config.do_sample), use_kernel
        self._unfused = LogitsProcessorList(call.processors)
        # The kernel writes no scores, so where those are wanted it only draws.
        self._fused = {} if self.scores is not None else _take_fusable(self._unfused, call.input_ids.shape[1])
        self._sampler: Sampler | None = None

    def __call__(self, input_ids: Callable[[], Tensor], logits: Tensor) -> tuple[Tensor, Tensor | None]:
        """Returns the tokens and, when sampling, a flag that is 1 if some row had no valid distribution."""
        if self._unfused or self.scores is not None or self.logits is not None:
            logits = logits.to(torch.float32, copy=True)
            if self.logits is not None:
                self.logits += (logits,)
            if self._unfused:
                logits = self._unfused(input_ids(), logits)
            if self.scores is not None:
                self.scores += (logits,)
        if self._sampler is None:
            self._sampler = self._make_sampler(input_ids(), logits)
        use_kernel = self._use_kernel and logits.dtype != torch.float64
        return self._sampler(logits, use_kernel), self._sampler.failed if self._draws else None

    def _make_sampler(self, input_ids: Tensor, logits: Tensor) -> Sampler:
        values = {name: getattr(processor, name) for name, processor in self._fused.items()}
        values["top_k"] = min(values.get("top_k", 0), logits.shape[1])
        seen = None
        if penalty := self._fused.get("penalty"):
            # Releases of transformers differ on whether padding counts as seen, so ask the processor.
            seen = (penalty(input_ids, torch.ones_like(logits, dtype=torch.float32)) != 1).contiguous()
        return Sampler([Sampling(**values)] * len(logits), self._draws, seen, logits.device)


def _take_fusable(processors: list[Any], length: int) -> dict[str, Any]:
    """Pops the trailing processors that the kernel can apply, and returns them by their setting's name."""
    fused = {}
    for kind, name in reversed(_FUSED.items()):
        if processors and type(processors[-1]) is kind and _has_usual_options(processors[-1], length):
            fused[name] = processors.pop()
    return fused


def _has_usual_options(processor: Any, length: int) -> bool:
    options = vars(processor)
    ignored = options.get("prompt_ignore_length")
    return (
        options.get("filter_value", -math.inf) == -math.inf
        and options.get("min_tokens_to_keep", 1) == 1
        and (ignored is None or int(torch.as_tensor(ignored).max()) <= length)
    )
