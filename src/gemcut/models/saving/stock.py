"""What the compressed-tensors format can state, but stock transformers does not load faithfully."""

from torch import nn

from gemcut.checkpoints.writer import is_per_channel
from gemcut.formats import Fp8Weight, Int4Weight, Nvfp4Weight, QuantizedWeight
from gemcut.formats.nvfp4 import GROUP
from gemcut.models.experts import Experts

_EXPERTS = "it refuses or misreads experts unless all layers share one symmetric int4 or per-row FP8 scheme"


def why_stock_fails(model: nn.Module, name: str, weight: QuantizedWeight) -> str | None:
    k, replaced = weight.shape[1], vars(model.get_submodule(name)).get("replaces")
    if replaced in ("Conv1D", "FalconLinear"):
        return f"{name} is a {replaced}, which compressed-tensors does not run"
    if isinstance(weight, Int4Weight) and weight.group_index is not None:
        return f"{name} has act-order, which compressed-tensors 0.21 no longer reads"
    size = GROUP if isinstance(weight, Nvfp4Weight) else 1
    if isinstance(weight, Int4Weight) and not is_per_channel(weight):
        size = weight.group_size
    if k % size:
        return f"{name} has {k} inputs, which are not a whole number of groups of {size}"

    symmetric_int4 = isinstance(weight, Int4Weight) and weight.zeros is None
    fp8_by_row = isinstance(weight, Fp8Weight) and weight.block_rows == 1
    is_expert = isinstance(model.get_submodule(name.rsplit(".", 2)[0]), Experts)
    return _EXPERTS if is_expert and not (symmetric_int4 or fp8_by_row) else None


def why_stock_fails_on_mixed_formats(model: nn.Module) -> str | None:
    return _EXPERTS if any(isinstance(module, Experts) for module in model.modules()) else None
