"""What vLLM refuses or misreads in a compressed-tensors folder, going by the source of its release 0.35."""

from collections.abc import Collection, Iterator

from gemcut.checkpoints.writer import Written, is_expert
from gemcut.formats.fp8 import BLOCK
from gemcut.models.quantizing.siblings import fused_with

_BY_ROW = 'quantise to "fp8" with group_size=-1'


def why_vllm_fails(
    layers: dict[str, Written], plain: Collection[str], conv1d: Collection[str]
) -> Iterator[tuple[str, str]]:
    """Pairs of a cause and its remedy. `plain` and `conv1d` are stored names, as are the keys of `layers`."""
    known = {*layers, *plain}
    for name, layer in layers.items():
        (n, k), (rows, columns) = layer.shape, layer.block
        if layer.act_order:
            yield f"{name} has act-order, which it does not read", "quantise the original model"
        if layer.strategy == "block":
            if (rows, columns) != (BLOCK, BLOCK):
                yield f"{name} has blocks of {rows} x {columns}", "quantise the original model"
            elif k % columns or (is_expert(name) and n % rows):
                yield f"{name} is {n} x {k}, which is no whole number of blocks", _BY_ROW
        elif k % columns:
            yield f"{name} has {k} inputs, which is no whole number of groups of {columns}", _BY_ROW
        if name in conv1d and layer.format == "fp8":
            yield f"it would transpose {name}, which is a Conv1D", 'quantise to "int4"'

        group = fused_with(name, known)
        if is_expert(name):  # all three projections go through one kernel
            expert = name.rpartition(".")[0]
            if any(
                f"{expert}.{down}" in known and _differ(layer, layers.get(f"{expert}.{down}"))
                for down in ("down_proj", "w2")
            ):
                yield f"the projections of {expert} are not quantised alike", "quantise them in one call"
        for sibling in group:
            if _differ(layer, layers.get(sibling)):
                yield f"it fuses {name} with {sibling}, which is not quantised alike", "skip both or neither"
            elif layer.layer_scale != layers[sibling].layer_scale:
                yield (
                    f"it fuses {name} with {sibling} under one NVFP4 layer scale, and theirs differ",
                    "quantise the original model again, in one call",
                )
        if layer.strategy == "block" and name != group[-1] and n % rows:
            yield f"it fuses {name} with {group[-1]}, and its {n} outputs end within a block", _BY_ROW


def _differ(layer: Written, other: Written | None) -> bool:
    return other is None or other.settings != layer.settings
