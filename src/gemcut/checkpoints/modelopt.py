"""NVIDIA ModelOpt's FP8 and NVFP4."""

import torch

from gemcut.checkpoints.layouts import describe_fp8, describe_nvfp4
from gemcut.checkpoints.reader import Reader, StoredLayer, StoredWeight
from gemcut.checkpoints.settings import Settings
from gemcut.formats.fp8 import BLOCK
from gemcut.formats.nvfp4 import GROUP

# What shares a scale under each FP8 algorithm.
FP8_BLOCKS: dict[str, tuple[int, int] | str] = {
    "fp8": "tensor",
    "fp8_per_channel_per_token": "channel",
    "fp8_pb_wo": (BLOCK, BLOCK),
    "fp8_block_scales": (BLOCK, BLOCK),
}
ALGORITHMS = (*FP8_BLOCKS, "nvfp4", "w4a16_nvfp4")
# `config_groups` repeats `quant_algo` for readers of compressed-tensors.
_KEYS = ("quant_algo", "group_size", "quantized_layers", "config_groups")


class ModelOptReader(Reader):
    """`exclude_modules` is not consulted: an excluded layer has a 16-bit `weight` and no scale."""

    def __init__(self, settings: Settings) -> None:
        if settings.get("quantization", dict, None) is not None:
            settings.refuse_other_keys(("quantization", *_KEYS))
            settings = settings.section("quantization")
        super().__init__(settings)
        mixed = settings.choice("quant_algo", (*ALGORITHMS, "mixed_precision")) == "mixed_precision"
        settings.refuse_other_keys(_KEYS)
        for part in settings.sections("quantized_layers").values() if mixed else [settings]:
            algorithm = part.choice("quant_algo", ALGORITHMS)
            part.refuse_other_keys(_KEYS)
            if "nvfp4" in algorithm:
                part.choice("group_size", (GROUP,), GROUP)
            elif not isinstance(FP8_BLOCKS[algorithm], str):
                part.choice("group_size", (BLOCK,), BLOCK)

    def is_quantized(self, layer: StoredLayer) -> bool:
        return "weight_scale" in layer or layer.holds_bytes()

    def describe(self, layer: StoredLayer) -> StoredWeight:
        codes = layer.peek("weight")
        if "weight_scale_2" in layer or (codes and codes.dtype == torch.uint8):
            return describe_nvfp4(layer, "weight", "weight_scale_2", divides=False)
        scale = "weight_scale_inv" if "weight_scale_inv" in layer else "weight_scale"
        return layer.describe_by_fit(
            lambda layer, block: describe_fp8(layer, scale, block), FP8_BLOCKS.values(), ()
        )
