"""Runs a model on a few tokens, to learn what it computes before anything is captured."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import DynamicCache, DynamicLayer
from transformers.cache_utils import DynamicSlidingWindowLayer

from gemcut.models.generation.forward import cache_argument
from gemcut.models.generation.fused import FusedModel, FusedStep
from gemcut.models.generation.session import State, Unsupported

LENGTH = 12
_LAYER_TYPES = {"full_attention", "sliding_attention"}
# Of each stage, started from the stock module's own input. Rounding costs under 1%.
TOLERANCE = 0.04
# All the element-wise arithmetic in a Llama. Anything else, such as a cap or a clamp, may change only
# values larger than the probe's, so comparing numbers would not show it.
_ARITHMETIC = {"add", "clone", "cos", "masked_fill", "mul", "neg", "pow", "rsqrt", "silu", "sin", "where"}


class Probe:
    """A short prompt's stock cache, and the same as a `State` that is ready for the next token."""

    def __init__(self, model: Any) -> None:
        self._model = model
        vocabulary = model.get_input_embeddings().weight.shape[0]
        self._ids = (torch.arange(1, LENGTH + 2, device=model.device) * 37 % vocabulary)[None]
        self._cache = DynamicCache(config=model.config.get_text_config(decoder=True))
        if any(type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer) for layer in self._cache.layers):
            raise Unsupported("it keeps state other than keys and values")
        self._forward(self._ids[:, :-1], self._cache)
        layers = deepcopy(self._cache).layers
        if not layers or any(layer.keys is None or layer.get_seq_length() != LENGTH for layer in layers):
            raise Unsupported("not every block caches one key and value for each token")
        self.state = State(layers, 2 * LENGTH)
        self.state.take(layers, LENGTH, torch.zeros_like(self.state.starts))
        self.state.tokens.copy_(self._ids[:, -1])

    def check(self, fused: FusedModel) -> None:
        """Raises `Unsupported` unless each fusion gives what the stock modules give."""
        model, stock = self._model, deepcopy(self._cache)
        windows = [getattr(layer, "sliding_window", None) for layer in stock.layers]
        kinds = set(getattr(model.config, "layer_types", None) or ())
        if windows != [block.attention.window for block in fused.llama.blocks] or kinds - _LAYER_TYPES:
            raise Unsupported("its attention is neither full nor a sliding window")

        with _recording(model) as seen, _Arithmetic() as arithmetic:
            logits = self._forward(self._ids[:, -1:], stock)
        if others := arithmetic.names - _ARITHMETIC:
            raise Unsupported(f"it computes {', '.join(sorted(others))}, which Llama does not")
        if seen["output", fused.llama.rotary].shape[-1] != fused.llama.head_size:
            raise Unsupported("it rotates only a part of each head")

        names = {module: name for name, module in model.named_modules()}
        excesses: list[tuple[str, Tensor]] = []

        def compare(ours: Tensor, theirs: Tensor, what: str, base: Tensor | float = 0.0) -> None:
            theirs = theirs.float()
            allowed = TOLERANCE * (theirs - base).norm() + torch.finfo(ours.dtype).eps * theirs.norm()
            excesses.append((what, (ours - theirs).norm() - allowed))

        def watch(
            ours: Tensor, side: str, modules: tuple[nn.Module, ...], added_to: nn.Module | None
        ) -> None:
            theirs = torch.cat([seen[side, module] for module in modules], -1).view_as(ours)
            # The residual stream is judged by what was added to it, which may be small beside it.
            base = 0.0 if added_to is None else seen["input", added_to].view_as(ours)
            compare(ours, theirs, f"the {side} of {names[modules[0]]}", base)
            ours.copy_(theirs)

        for chained in (False, True):
            step = FusedStep(fused, self.state, chained)
            step.prepare(model, LENGTH + 2)
            compare(step(model, watch), logits, "the logits")
            for index, (keys, layer) in enumerate(zip(self.state.keys, stock.layers, strict=True)):
                compare(keys[:, :, LENGTH], layer.keys[:, :, -1], f"the key of block {index}")
        stages, amounts = zip(*excesses, strict=True)
        for what, agrees in zip(stages, (torch.stack(amounts) <= 0).tolist(), strict=True):
            if not agrees:
                raise Unsupported(f"{what} is not what the fused kernels compute")

    def _forward(self, ids: Tensor, cache: DynamicCache) -> Tensor:
        arguments = {cache_argument(self._model): cache}
        return self._model(input_ids=ids, use_cache=True, return_dict=True, **arguments).logits[:, -1]


@contextmanager
def _recording(model: nn.Module) -> Iterator[dict[tuple[str, nn.Module], Tensor]]:
    """Each module's first input and first output."""
    seen: dict[tuple[str, nn.Module], Tensor] = {}

    def record(module: nn.Module, inputs: tuple, outputs: Any) -> None:
        for side, values in (("input", inputs), ("output", outputs)):
            first = values[0] if isinstance(values, tuple) and values else values
            if isinstance(first, Tensor):
                seen[side, module] = first

    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_hook(record))
        yield seen


class _Arithmetic(TorchDispatchMode):
    """Collects the names of the element-wise operations that give floats."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it would import it, which takes seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if torch.Tag.pointwise in op.tags and isinstance(result, Tensor) and result.is_floating_point():
            self.names.add(op.overloadpacket.__name__.removesuffix("_"))
        return result
