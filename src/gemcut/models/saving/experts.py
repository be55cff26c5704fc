"""Experts in the form that other readers need, with no value changed."""

from collections.abc import Iterable
from dataclasses import replace

from torch import Tensor, nn

from gemcut.backend.torch.linear import Linear
from gemcut.formats import QuantizedWeight, kind_of
from gemcut.formats.integer import GROUP_SIZES, IntegerWeight
from gemcut.formats.tiles import ceil_div
from gemcut.models.experts import COMMON_NAMES, is_llama4_stack


def common_group_size(experts: Iterable[Linear]) -> int | None:
    """The group size to write all experts in, or None if they need no regrouping.

    transformers and vLLM read all projections by one scheme, but gemcut's default group depends on K.
    """
    packs = [layer.packed for layer in experts]
    if not all(issubclass(kind_of(one.layout.format), IntegerWeight) and one.order is None for one in packs):
        return None
    sizes = {one.layout.block[1] for one in packs}
    return min(sizes) if len(sizes) > 1 and sizes <= set(GROUP_SIZES) else None


def regrouped(weight: QuantizedWeight, size: int) -> IntegerWeight:
    """The same weight in smaller groups, which repeat the scales of the larger."""
    assert isinstance(weight, IntegerWeight)
    copies, groups = weight.group_size // size, ceil_div(weight.in_features, size)

    def repeated(values: Tensor) -> Tensor:
        return values.repeat_interleave(copies, 1)[:, :groups]

    zeros = None if weight.zeros is None else repeated(weight.zeros)
    return replace(weight, scales=repeated(weight.scales), zeros=zeros, group_size=size)


def split_llama4_stacks(model: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """In a quantised folder, transformers expects even Llama 4's plain experts one by one."""
    if not any(map(is_llama4_stack, model.modules())):
        return tensors
    for key in [key for key in tensors if key.endswith(".experts.gate_up_proj")]:
        block = key.removesuffix(".gate_up_proj")
        stacks = (*tensors.pop(key).chunk(2, 2), tensors.pop(f"{block}.down_proj"))
        for name, stack in zip(COMMON_NAMES, stacks, strict=True):
            tensors |= {f"{block}.{expert}.{name}.weight": weight.T for expert, weight in enumerate(stack)}
    return tensors
