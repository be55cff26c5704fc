"""The scales that a quantised checkpoint has calibrated for an FP8 KV cache."""

import math
import re
from typing import Any

import torch

from gemcut.checkpoints import Checkpoint, StoredTensor
from gemcut.engine.network import Network
from gemcut.engine.parts import Attention
from gemcut.errors import CheckpointError
from gemcut.models.source import source_of

# compressed-tensors puts them on the attention module and ModelOpt on its projections. AutoFP8 has one, "kv".
_NAME = re.compile(r"(?:(?:language_model|model)\.)*layers\.(\d+)\.\w+\.(?:\w+_proj\.)?(k|v|kv)_scale")


def stored_scales(model: Any) -> dict[tuple[int, str], float]:
    """The scales by layer number and "k" or "v".

    The kernels take one for a layer, so of per-head scales this keeps the greatest.
    """
    if (source := source_of(model)) is None:
        return {}
    try:
        checkpoint = Checkpoint.of(source)
        contents = checkpoint.contents() if checkpoint.reader else {}
    except CheckpointError as error:
        raise CheckpointError(
            f"the FP8 cache takes its scales from the checkpoint, which can no longer be read ({error})"
        ) from error
    scales: dict[tuple[int, str], float] = {}
    for name, stored in contents.items():
        if (match := _NAME.fullmatch(name)) and isinstance(stored, StoredTensor):
            values = stored.read(torch.device("cpu"), torch.float32)
            if not (values.numel() and 0 < float(values.min()) <= float(values.max()) < math.inf):
                raise CheckpointError(
                    f"{stored.file}: {name} is not positive and finite; leave out kv_cache, or quantise again"
                )
            scales |= {(int(match[1]), half): float(values.max()) for half in match[2]}
    return scales


def apply_scales(network: Network, scales: dict[tuple[int, str], float]) -> None:
    """Call it after binding the network and before recording any graph. A layer without scales keeps 1."""
    for attention in network.find(Attention):
        attention.scale_cache(*(scales.get((attention.layer, half), 1.0) for half in "kv"))
