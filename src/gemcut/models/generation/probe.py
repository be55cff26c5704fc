"""Finds out whether the engine computes what a model's own code does.

Both run a small random twin of the model (twin.py) on the CPU in float32. That needs neither the GPU nor the
checkpoint, and is exact enough to notice a multiplier of 1.01.
"""

from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import DynamicCache

from gemcut.engine import architectures
from gemcut.engine.cache import PagedCache, paged
from gemcut.engine.graphs import Graphs
from gemcut.engine.network import Network
from gemcut.engine.parts import Attention, Binding, GatedMlp, LatentAttention, Recurrence, Router, Unsupported
from gemcut.engine.runner import Runner
from gemcut.models import compat
from gemcut.models.generation.twin import VOCABULARY, make_twin

TOKENS = 20  # past a page, and past the twin's windows
TOLERANCE = 2e-4
_CPU = torch.device("cpu")
# The element-wise operations that the engine's parts implement. A model that uses another is not fused: a
# clamp, for example, may affect only values larger than the probe's, so the logits would not show it.
_ARITHMETIC = {
    *("add", "mul", "div", "neg", "clone", "where", "masked_fill"),
    *("pow", "rsqrt", "silu", "gelu", "cos", "sin"),
}
_MIXTURE_SEEDS = 3  # rounding may flip a near tie between two experts, so a mismatch is tried again


class _LogitsDiffer(Unsupported):
    pass


@torch.inference_mode(False)
@torch.no_grad()
def check(model: Any, stock_class: type) -> None:
    """Raises `Unsupported` unless the engine's candidate for this model gives the model's own results."""
    network = architectures.read(model)  # first, since the twin of a model of another kind may be large
    *early, last = range(_MIXTURE_SEEDS if network.find(Router) else 1)

    def compare(seed: int) -> None:
        with torch.autocast("cpu", enabled=False):
            twin = make_twin(model, stock_class, seed)
            _compare(twin, architectures.read(twin))

    try:
        for seed in early:
            with suppress(_LogitsDiffer):
                return compare(seed)
        compare(last)
    except Unsupported:
        raise
    except Exception as error:  # an architecture may want other inputs
        raise Unsupported(f"a trial run on a few tokens failed ({error!r:.150})") from None


def _compare(twin: Any, network: Network) -> None:
    config = twin.config.get_text_config(decoder=True)
    cache = DynamicCache(config=config)
    windows = {index: layer.window for index, layer in paged(network.cached).items()}
    if any(
        getattr(cache.layers[index], "sliding_window", None) != window for index, window in windows.items()
    ):
        raise Unsupported("its cache and its attention differ in their windows")
    # Late positions, where code that depends on the position would show.
    end = min(
        getattr(config, "max_position_embeddings", TOKENS),
        *(r.fixed_length for r in network.rotaries),
        TOKENS if network.padding_counts_from < np.inf else 1 << 16,
    )
    positions = np.arange(int(end) - TOKENS, int(end)).clip(0)
    ids = torch.arange(TOKENS, device=_CPU) * 7 % VOCABULARY

    def theirs(rows: slice) -> Tensor:
        inputs = {"input_ids": ids[None, rows], "position_ids": torch.from_numpy(positions[None, rows])}
        return twin(
            **inputs, use_cache=True, return_dict=True, **{compat.cache_argument(twin): cache}
        ).logits[0]

    prompt, last = slice(0, TOKENS - 1), slice(TOKENS - 1, TOKENS)
    expected = [theirs(prompt)]
    with _Arithmetic() as arithmetic:
        expected.append(theirs(last))
    if others := arithmetic.names - _arithmetic_of(network):
        raise Unsupported(f"it computes {', '.join(sorted(others))}, which the fused kernels do not")

    network.bind(Binding(torch.float32, _CPU))
    network.refresh()
    pages = PagedCache(network.cached, torch.float32, _CPU)
    hidden = Runner(network, Graphs(_CPU)).run(pages, [(pages.open(), TOKENS)], ids, positions)
    exact = torch.cat(expected)
    error = ((network.logits(hidden) - exact).norm(dim=1) / exact.norm(dim=1)).max()
    if not error <= TOLERANCE:
        raise _LogitsDiffer(f"its logits differ by {error:.2%} from what the fused kernels would compute")


def _arithmetic_of(network: Network) -> set[str]:
    """The element-wise operations that this network's parts account for."""
    more = {
        "sigmoid sub": network.find(Router),  # and of shared experts' gates, and the softmax beside sinks
        "sigmoid sub exp softplus": network.find(Recurrence),
        "sub": network.find(LatentAttention),  # of its rotation
        "relu": any(mlp.activation is None for mlp in network.find(GatedMlp)),
        "floor log log1p": any(attention.variant.sharpening for attention in network.find(Attention)),
        "tanh": network.logit_cap,
    }
    return _ARITHMETIC.union(*(names.split() for names, applies in more.items() if applies))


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
