"""Quantised experts that are stored stacked, presented as the tensors of one layer for each expert."""

import re
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from gemcut.checkpoints.shards import StoredTensor

# Such as `experts.down_proj`, `experts.down_proj_scale_inv` and `experts.down_proj.weight_packed`.
_STACKED = re.compile(r"(.*\bexperts)\.(gate_up_proj|down_proj)(?:[._](\w+))?")
_GRANITE = {".input_linear.": ".experts.gate_up_proj.", ".output_linear.": ".experts.down_proj."}
_CODES = ("weight", "weight_packed")
_CODES_PER_ELEMENT = {torch.float8_e4m3fn: 1, torch.int8: 1, torch.uint8: 2, torch.int32: 8}
_SHORT_NAMES = ("scale", "scale_inv", "scale_2", "global_scale", "zero_point", "packed", "shape")
MAX_EXPERTS = 1 << 13  # bounds the memory that a corrupt header can take, before shapes are checked

Parts = dict[str, StoredTensor]


def unstacked(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Each quantised stack becomes `<block>.<expert>.gate_up_proj.*` and `.down_proj.*`."""
    blocks: dict[str, dict[str, Parts]] = defaultdict(lambda: defaultdict(dict))
    for name, tensor in tensors.items():
        for theirs, usual in _GRANITE.items():
            name = name.replace(theirs, usual)
        if match := _STACKED.fullmatch(name):
            part = match[3] or "weight"
            blocks[match[1]][match[2]][f"weight_{part}" if part in _SHORT_NAMES else part] = tensor
    result = dict(tensors)
    for block, stacks in blocks.items():
        gate_up, down = (_codes(stacks[name]) for name in ("gate_up_proj", "down_proj"))
        if gate_up is None or down is None or not 0 < gate_up.shape[0] == down.shape[0] <= MAX_EXPERTS:
            continue
        # Either stack may be square, but not both, so their shapes tell whether the inputs come first.
        per_element = _CODES_PER_ELEMENT[down.dtype]
        transposed = gate_up.shape[1:] != (2 * down.shape[2] * per_element, down.shape[1] // per_element)
        for stack, parts in stacks.items():
            for part, tensor in parts.items():
                del result[tensor.name]
                for expert in range(down.shape[0]):
                    pick = _picker(part, tensor.shape, expert, down.shape[0], transposed)
                    result[f"{block}.{expert}.{stack}.{part}"] = tensor.view(pick)
    return result


def _codes(parts: Parts) -> StoredTensor | None:
    codes = next((parts[name] for name in _CODES if name in parts), None)
    return codes if codes and len(codes.shape) == 3 and codes.dtype in _CODES_PER_ELEMENT else None


def _picker(
    part: str, shape: tuple[int, ...], expert: int, count: int, transposed: bool
) -> Callable[[Tensor], Tensor]:
    if shape[:1] != (count,) or (part == "weight_shape" and len(shape) == 1):
        return lambda shared: shared
    if transposed and len(shape) == 3:
        return lambda stack: stack[expert].T
    return lambda stack: stack[expert]
