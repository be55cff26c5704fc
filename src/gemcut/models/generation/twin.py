"""Builds the twin that the probe runs: a cheap float32 copy of a model on the CPU.

It has the model's own classes and settings. Its weights are random and of low rank, its vocabulary is tiny,
its latent attention has few heads, and its attention windows are short enough for a few tokens to cross them.
"""

from copy import copy, deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from gemcut.backend.torch.experts import Experts
from gemcut.engine.parts.projection import linear_layer
from gemcut.models import compat
from gemcut.models.experts import SeparateExperts, can_unstack

VOCABULARY = 32
_RANK = 16
_LATENT_HEADS = 8
_WINDOWS = ("sliding_window", "attention_chunk_size", "floor_scale")  # settings that count tokens
_CPU = torch.device("cpu")


def make_twin(model: Any, stock_class: type, seed: int) -> Any:
    """The model is only read, and may be on the meta device."""
    return _TwinBuilder(model, seed).twin_of(model, stock_class)


class _TwinBuilder:
    def __init__(self, model: Any, seed: int) -> None:
        self._generator = torch.Generator().manual_seed(seed)
        self._embedding, self._head = model.get_input_embeddings(), model.get_output_embeddings()
        config = model.config.get_text_config(decoder=True)
        self._hidden_size = config.hidden_size
        self._experts_input = getattr(config, "moe_latent_size", None) or config.hidden_size
        self._layer_vocabulary = getattr(config, "vocab_size_per_layer_input", None)
        self._routers = {
            module for name, module in model.named_modules() if name.endswith((".router", ".router.proj"))
        }
        self._factors, self._layers = self._random(_RANK, 0), 0
        self._windows: dict[int, int] = {}
        self._configs: dict[int, Any] = {}
        self._copies: dict[int, Any] = {}  # deepcopy's memo, so that shared sub-configs stay shared

    def twin_of(self, module: nn.Module, kind: type | None = None) -> nn.Module:
        """Copies a module. Embeddings, linear layers and experts get cheap stand-ins."""
        if module is self._embedding:
            return nn.Embedding.from_pretrained(self._random(VOCABULARY, self._hidden_size))
        if isinstance(module, nn.Embedding) and module.num_embeddings == self._layer_vocabulary:
            return nn.Embedding.from_pretrained(self._random(VOCABULARY, module.embedding_dim))
        if (layer := linear_layer(module)) and module not in self._routers:
            outputs = VOCABULARY if module is self._head else layer.out_features
            return _LowRank(self._factor(layer.in_features), self._factor(outputs))
        if isinstance(module, Experts | SeparateExperts) or can_unstack(module):
            count = len(
                module if isinstance(module, Experts | SeparateExperts) else module.get_parameter("down_proj")
            )
            factors = self._factor(self._experts_input), self._factor(self._experts_input)
            return _LowRankExperts(*factors, self._random(count, _RANK))
        twin: Any = object.__new__(kind or type(module))
        vars(twin).update(
            {name: copy(value) if type(value) is dict else value for name, value in vars(module).items()}
        )
        vars(twin).pop("forward", None)  # a trainer's wrapper
        twin.training, twin._forward_hooks, twin._forward_pre_hooks = False, {}, {}
        twin._modules = {name: child and self.twin_of(child) for name, child in module._modules.items()}
        twin._parameters = {name: self._parameter(value) for name, value in module._parameters.items()}
        twin._buffers = {name: self._buffer(value) for name, value in module._buffers.items()}
        if hasattr(config := vars(module).get("config"), "get_text_config"):
            twin.config = self._config(config)
        self._shorten_windows(twin)
        _adjust_for_probe(twin)
        return twin

    def _config(self, config: Any) -> Any:
        if id(config) not in self._configs:
            twin = self._configs[id(config)] = deepcopy(config, self._copies)
            self._shorten_windows(twin)
            if compat.attention_name(twin) != "sdpa":  # the others may need a GPU
                compat.set_attention_name(twin, "eager")
        return self._configs[id(config)]

    def _shorten_windows(self, holder: Any) -> None:
        for name in _WINDOWS:
            if type(window := vars(holder).get(name)) is int and window > 1:
                setattr(holder, name, self._windows.setdefault(window, 5 + 2 * len(self._windows)))

    def _factor(self, width: int) -> Tensor:
        """A different part of one random matrix for each layer."""
        self._layers += 1
        if self._factors.shape[1] < self._layers + width:
            self._factors = self._random(_RANK, 2 * (self._layers + width))
        return self._factors[:, self._layers : self._layers + width]

    def _parameter(self, value: Tensor | None) -> Tensor | None:
        if value is not None and value.dim() == 2:  # a router's, whose logits must not saturate
            if len(value) > _RANK:  # drawing every value would take seconds for a large mixture
                return _LowRank(self._factor(value.shape[1]), self._factor(len(value))).weight
            return self._random(*value.shape) * value.shape[1] ** -0.5
        return None if value is None else 1 + self._random(*value.shape) / 4

    def _buffer(self, value: Tensor | None) -> Tensor | None:
        if value is None:
            return None
        if value.is_meta:  # the same for each of a module's buffers, as a rotary embedding's two must be
            return torch.linspace(1, 0.01, value.numel(), dtype=torch.float32, device=_CPU).view(value.shape)
        return value.to(_CPU, torch.float32 if value.is_floating_point() else value.dtype, copy=True)

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32, device=_CPU)


class _LowRank(nn.Linear):
    """Stands for a linear layer of any size at almost no cost."""

    def __init__(self, down: Tensor, up: Tensor) -> None:
        nn.Module.__init__(self)
        self.register_parameter("bias", None)
        self.down, self.up, self.in_features, self.out_features = down, up, down.shape[1], up.shape[1]

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self.up.T @ self.down * (self.in_features * _RANK) ** -0.5

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.down.T @ self.up * (self.in_features * _RANK) ** -0.5


class _LowRankExperts(nn.Module):
    """Stands for a block's experts. Their activation was already checked when they were packed."""

    def __init__(self, down: Tensor, up: Tensor, gains: Tensor) -> None:
        super().__init__()
        self.down, self.up, self.gains = down, up, gains  # each expert has a row of the gains

    def forward(self, x: Tensor, ids: Tensor | None = None, weights: Tensor | None = None) -> Tensor:
        if ids is None or weights is None:  # Llama 4 passes every token once for each expert
            gains = self.gains.repeat_interleave(len(x) // len(self.gains), 0)
        else:
            gains = (self.gains[ids] * weights[..., None]).sum(-2)
        # Not linear, so that it shows whether a weight is applied to the input or the result.
        return (silu(x @ self.down.T * x.shape[-1] ** -0.5) * gains) @ self.up * _RANK**-0.5


def _adjust_for_probe(twin: Any) -> None:
    """Adjusts the modules for which plain random weights would make the probe slow or unreliable."""
    if twin._parameters.get("A_log") is not None:
        twin.A_log.sub_(4)  # so that a recurrent state outlasts the probe's tokens
        twin.chunk_size = 8  # Mamba's scan in torch takes the square of this
        kind = type(twin)
        twin.__class__ = type(kind.__name__, (kind,), {"forward": compat.forward_in_torch(kind)})
    # Gemma 4 has no 1/sqrt(d) on its scores, and relies on its Q norm's gain. Large scores magnify rounding.
    if vars(twin).get("scaling") == 1 and "q_norm" in twin._modules:
        twin.q_norm.weight.mul_(len(twin.q_norm.weight) ** -0.5)
    if "kv_b_proj" in twin._modules and twin.num_heads > _LATENT_HEADS:
        _drop_heads(twin)


def _drop_heads(attention: Any) -> None:
    """Keeps latent attention's first heads. The engine expands its up-projection, 64 MB in DeepSeek-V3."""
    heads, attention.num_heads = attention.num_heads, _LATENT_HEADS

    def first(factor: Tensor) -> Tensor:
        return factor[:, : factor.shape[1] // heads * _LATENT_HEADS]

    for name in ("q_proj", "q_b_proj", "kv_b_proj"):
        if layer := attention._modules.get(name):
            setattr(attention, name, _LowRank(layer.down, first(layer.up)))
    attention.o_proj = _LowRank(first(attention.o_proj.down), attention.o_proj.up)
