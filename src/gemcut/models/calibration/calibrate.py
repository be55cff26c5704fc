"""From a plain model and its data to each layer's quantised weights. The model is only read."""

import gc
import random
import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from gemcut.backend.torch.linear import Linear
from gemcut.checkpoints import Source
from gemcut.errors import ArgumentError, CalibrationWarning
from gemcut.models import slow_paths
from gemcut.models.arguments import is_causal_lm
from gemcut.models.calibration import kernel
from gemcut.models.calibration.blockwise import Outcome, Pass
from gemcut.models.calibration.chain import Chain
from gemcut.models.calibration.settings import Calibration, work_device
from gemcut.models.calibration.writing import write
from gemcut.models.corpus.tokenizer import tokenizer_of
from gemcut.models.corpus.windows import Reader, windows
from gemcut.models.experts import pack_experts
from gemcut.models.quantizing.selection import is_linear
from gemcut.models.quantizing.siblings import peak_of
from gemcut.models.quantizing.swap import Recipe, expert_names, replacement
from gemcut.models.shadow import free_bytes
from gemcut.quantizers.grids import GRIDS, Rounded
from gemcut.routing.policy import Policy

CPU_TOKENS, GPU_WRITTEN_TOKENS, GPU_TOKENS = 1 << 14, 1 << 17, 1 << 18
WINDOW = 2048
FEW_TOKENS = 4096  # under which the user is warned
OPENINGS = 512
_CPU_BATCH_TOKENS, _GPU_BATCH_TOKENS = 2048, 16384
_STACKLEVEL = 6  # past this module, `load` or `quantize`, and the decorators


@dataclass(frozen=True)
class Calibrated(Recipe):
    """A recipe that carries its finished weights, so that applying it only packs them."""

    parts: list[Rounded] = field(default_factory=list, compare=False)

    def apply(self, layer: nn.Module, weight: Tensor, name: str) -> Linear:
        return replacement(layer, self.parts[0].to(weight.device).weight(0), name)

    def apply_to_experts(self, root: nn.Module, name: str) -> nn.Module:
        stack = root.get_submodule(name)
        parts = [part.to(next(stack.parameters()).device) for part in self.parts]
        return pack_experts(stack, lambda e: [part.weight(e) for part in parts], expert_names(root), name)


@dataclass(frozen=True)
class Job:
    """A calibration that has been checked and has its data ready, before any weights are read."""

    settings: Calibration
    reader: Reader
    device: torch.device
    tokens: int
    windows: list[list[int]] | None  # None while the model has yet to write them

    @classmethod
    def make(
        cls,
        settings: Calibration,
        model: Any,
        place: torch.device,
        source: Source | None,
        trust_remote_code: bool = False,
    ) -> "Job":
        """`model` may be on the meta device. `place` is its final device, and `source` has its tokenizer."""
        if not is_causal_lm(model):
            raise ArgumentError(
                f"calibration needs a causal language model of transformers, not {type(model).__name__}; "
                "pass the model with its head and without adapters, or leave calibration out"
            )
        own = partial(tokenizer_of, source or model.name_or_path, model.config, trust_remote_code)
        reader = Reader.of(model.config, own if settings.tokenizer is None else lambda: settings.tokenizer)
        device, documents = work_device(settings, place), settings._documents
        on_gpu = GPU_TOKENS if documents else GPU_WRITTEN_TOKENS
        tokens = settings.tokens or (on_gpu if device.type == "cuda" else CPU_TOKENS)
        if documents is None:
            reader.start  # noqa: B018 (it fetches the tokenizer)
            return cls(settings, reader, device, tokens, None)
        found = windows(documents, reader, tokens, WINDOW, settings.seed)
        if (count := sum(map(len, found))) < min(FEW_TOKENS, tokens // 2):
            warnings.warn(
                f'the data has only {count:,} tokens, too few to gain much; give more, or use "self"',
                CalibrationWarning,
                stacklevel=4,
            )
        return cls(settings, reader, device, tokens, found)

    def run(self, model: Any, recipes: Mapping[str, Recipe], policy: Policy) -> tuple[dict[str, Recipe], str]:
        """The recipes with their weights, and a sentence for the model card."""
        try:
            with (
                torch.inference_mode(False),
                torch.no_grad(),
                torch.autocast(self.device.type, enabled=False),
            ):
                layers, note = self._calibrate(model, _with_shared_peaks(model, recipes), policy)
        finally:
            self._free_shadows()
        made = {name: Calibrated(**vars(recipes[name]), parts=parts) for name, parts in layers.items()}
        return {**recipes, **made}, note

    def _calibrate(
        self, model: Any, recipes: Mapping[str, Recipe], policy: Policy
    ) -> tuple[dict[str, list[Rounded]], str]:
        settings, device = self.settings, self.device
        rounder = kernel.choose(device, policy)
        slow_paths.report(rounder.slowness, policy.strict, _STACKLEVEL - 1)
        sample = torch.arange(min(4, self.reader.vocabulary), device="cpu")[None]
        chain = Chain(model, device, sample)
        texts = self.windows or write(model, self.reader, self.tokens, settings.seed, device)
        self._free_shadows()

        batch_tokens = _GPU_BATCH_TOKENS if device.type == "cuda" else _CPU_BATCH_TOKENS
        batches, count = _batched(texts + _openings(texts, settings.seed), batch_tokens), sum(map(len, texts))
        outcome = Pass(chain, recipes, rounder.round_block, self._store(model, recipes, count)).run(batches)
        _report(outcome, model)
        source = "that the model wrote itself" if self.windows is None else "of given data"
        return outcome.layers, f"They were calibrated by GPTQ on {count:,} tokens {source}."

    def _free_shadows(self) -> None:
        """Shadows form reference cycles, and on a GPU they may hold a copy of the model."""
        if self.device.type == "cuda":
            gc.collect()

    def _store(self, model: Any, recipes: Mapping[str, Recipe], tokens: int) -> torch.device:
        """Where to keep hidden states and quantised weights: on the GPU if they take under half of it."""
        config = model.config.get_text_config(decoder=True)
        states = 5 * tokens * config.hidden_size * model.dtype.itemsize  # with copies for the experts
        levels = sum(one.numel() for name in recipes for one in model.get_submodule(name).parameters())
        fits = self.device.type == "cuda" and states + levels < free_bytes(self.device) // 2
        return self.device if fits else torch.device("cpu")


def _with_shared_peaks(model: nn.Module, recipes: Mapping[str, Recipe]) -> dict[str, Recipe]:
    """The recipes that GPTQ supports, which a head's may not be, with one NVFP4 scale for fused siblings."""
    linear = {name for name in recipes if is_linear(model.get_submodule(name))}
    peak = cache(lambda name: peak_of(model.get_submodule(name).get_parameter("weight")))
    return {name: one.for_layer(name, linear, peak) for name, one in recipes.items() if one.format in GRIDS}


def _openings(texts: list[list[int]], seed: int) -> list[list[int]]:
    """Extra texts of one token each.

    A text's first token is an attention sink, whose activations are unlike any other's. With a chat template
    it is always the same token, and the weights would be fitted to that one alone.
    """
    vocabulary = sorted({token for text in texts for token in text})
    count = min(OPENINGS, len(vocabulary), sum(map(len, texts)) // 16)
    return [[token] for token in random.Random(seed).sample(vocabulary, count)]


def _batched(texts: list[list[int]], tokens: int) -> list[Tensor]:
    runs = (torch.tensor(list(run), device="cpu") for _, run in groupby(texts, len))
    return [batch for run in runs for batch in run.split(max(1, tokens // run.shape[1]))]


def _report(outcome: Outcome, model: nn.Module) -> None:
    for trouble, counts in outcome.troubles.items():
        kinds: Counter[str] = Counter()
        for name, count in counts.items():
            kinds["layers" if is_linear(model.get_submodule(name)) else "experts"] += count
        things = " and ".join(f"{count} of the {kind}" for kind, count in kinds.items())
        places = ", ".join(list(counts)[:3]) + (", ..." if len(counts) > 3 else "")
        warnings.warn(f"{things} {trouble.value} ({places})", CalibrationWarning, stacklevel=_STACKLEVEL)
