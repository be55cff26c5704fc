"""Putting quantised layers in the place of plain ones."""

from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from torch import Tensor, nn

from gemcut import formats, quantizers
from gemcut.backend.torch.dense import DENSE, refuse_settings
from gemcut.backend.torch.experts import quantize_expert
from gemcut.backend.torch.linear import Linear
from gemcut.errors import ArgumentError, CheckpointError
from gemcut.formats import QuantizedWeight
from gemcut.formats.base import FLOATS, WHOLE_ROW
from gemcut.models import compat
from gemcut.models.compat import is_conv1d
from gemcut.models.experts import COMMON_NAMES, MIXTRAL_NAMES, PlainStack, pack_experts
from gemcut.models.quantizing.overrides import _SavePretrained as _SavePretrained  # where moved.py looks
from gemcut.models.quantizing.overrides import override_methods, warn_before_training
from gemcut.models.quantizing.selection import pretrained_models
from gemcut.models.quantizing.siblings import fused_with
from gemcut.models.saving.foreign import guard_foreign_saves


@dataclass(frozen=True)
class Recipe:
    """How plain weights are to be quantised."""

    format: str
    group_size: int | None
    symmetric: bool
    symmetric_experts: bool = True  # by default, since transformers reads no zero points of experts
    shared_peak: float = 0.0

    @classmethod
    def make(cls, format: str, group_size: int | None, symmetric: bool | None) -> "Recipe | None":
        """None for "dense", which leaves the weights as they are."""
        if format == DENSE:
            refuse_settings(group_size, symmetric)
            return None
        kind, symmetric_experts = formats.kind_of(format), symmetric is not False
        if symmetric is None:
            symmetric = not kind.prefers_zero_points
        elif not isinstance(symmetric, bool):
            raise ArgumentError(f"`symmetric` must be True, False or None, not {symmetric!r:.80}")
        kind.check_settings(group_size, symmetric)
        return cls(format, group_size, symmetric, symmetric_experts)

    def for_shards(self, n: int, k: int) -> "Recipe":
        """With the group size that a whole N x K weight gets, since the default depends on K."""
        kind = formats.kind_of(self.format)
        if kind.whole_row_if(self.group_size, k) == WHOLE_ROW:
            return replace(self, group_size=WHOLE_ROW)
        rows, columns = kind.block_for(n, k, self.group_size)
        return replace(self, group_size=columns if rows == 1 else None)

    def for_experts(self) -> "Recipe":
        return replace(self, symmetric=self.symmetric_experts)

    def for_layer(self, name: str, chosen: Container[str], peak: Callable[[str], float]) -> "Recipe":
        """With one layer scale for the layers that vLLM fuses, since it takes one of theirs for all."""
        group = fused_with(name, chosen) if formats.kind_of(self.format).has_layer_scale else ()
        return replace(self, shared_peak=max(map(peak, group))) if group[1:] else self

    def apply(self, layer: nn.Module, weight: Tensor, name: str) -> Linear:
        """The layer that replaces `layer`, if its weight is `weight`."""
        matrix = weight.detach().T.contiguous() if is_conv1d(layer) else weight.detach()
        try:
            if weight.dtype not in FLOATS:
                raise ArgumentError(f"it is {weight.dtype}; cast the module to bfloat16, float16 or float32")
            quantized = quantizers.quantize(
                matrix, self.format, self.group_size, self.symmetric, self.shared_peak
            )
            return replacement(layer, quantized, name)
        except ArgumentError as error:
            raise ArgumentError(f"cannot quantise {name or 'the layer'}: {error}") from None

    def apply_to_experts(self, root: nn.Module, name: str) -> nn.Module:
        """The module that replaces that stack of experts."""
        stack = root.get_submodule(name)
        matrices = PlainStack(stack).matrices()

        def read(expert: int) -> list[QuantizedWeight]:
            own = [matrix[expert] for matrix in matrices]
            try:
                if own[0].dtype not in FLOATS:
                    raise ArgumentError(
                        f"it is {own[0].dtype}; cast the module to bfloat16, float16 or float32"
                    )
                return quantize_expert(own, self.format, self.group_size, self.symmetric_experts)
            except ArgumentError as error:
                raise ArgumentError(f"cannot quantise {name}.{expert}: {error}") from None

        return pack_experts(stack, read, expert_names(root), name)


def replacement(layer: Any, weight: QuantizedWeight, name: str) -> Linear:
    packed = Linear(weight, layer.bias, dtype=layer.weight.dtype, name=name)
    if layer.bias is not None:
        packed.bias = layer.bias  # the same object, which an optimiser or a tied layer may hold
    # `save` warns of those that others do not read.
    vars(packed)["replaces"] = "Conv1D" if is_conv1d(layer) else type(layer).__name__
    return packed.train(layer.training)


def settle(root: nn.Module) -> None:
    """Tells the transformers models within `root` that some of their layers are now packed."""
    guard_foreign_saves(root)
    for model in pretrained_models(root):
        # transformers ties weights again at many points, which would overwrite a head of its own.
        state = dict(model.named_parameters(remove_duplicate=False))
        state.update(model.named_buffers(remove_duplicate=False))
        declared = model.all_tied_weights_keys
        kept = {a: b for a, b in declared.items() if a in state and state[a] is state.get(b)}
        if kept != declared:
            compat.set_tied_weights(model, kept)
        override_methods(model)
    if pretrained_models(root):
        warn_before_training(root)


def _refuse_save_pretrained(*args: object, **kwargs: object) -> NoReturn:  # users' pickles name it
    raise CheckpointError(
        "save_pretrained cannot write this model's quantised layers in a form that anything reads; "
        "call gemcut.save(model, folder) instead"
    )


def expert_names(root: nn.Module) -> tuple[str, ...]:
    """The names that this architecture's checkpoints use, so that a saved model has them too."""
    rules = [
        rule for model in pretrained_models(root)[:1] for rule in compat.get_model_conversion_mapping(model)
    ]
    patterns = (pattern for rule in rules for pattern in rule.source_patterns)
    return (
        MIXTRAL_NAMES if any("*.w1." in pattern.replace("\\", "") for pattern in patterns) else COMMON_NAMES
    )
