"""NVIDIA ModelOpt's FP8 and NVFP4."""

import torch

from gemcut.checkpoints.layouts import describe_fp8, describe_nvfp4
from gemcut.checkpoints.reader import Reader, StoredLayer, StoredWeight
from gemcut.checkpoints.settings import Settings
from gemcut.formats.nvfp4 import GROUP

ALGORITHMS = ("fp8", "fp8_per_channel_per_token", "nvfp4", "w4a16_nvfp4")


class ModelOptReader(Reader):
    """`exclude_modules` is not consulted: an excluded layer has a 16-bit `weight` and no scale."""

    def __init__(self, settings: Settings) -> None:
        if settings.get("quantization", dict, None) is not None:
            settings = settings.section("quantization")
        super().__init__(settings)
        algorithm = settings.choice("quant_algo", (*ALGORITHMS, "mixed_precision"))
        if algorithm == "mixed_precision":
            for layer in settings.sections("quantized_layers").values():
                layer.choice("quant_algo", ALGORITHMS)
        elif "nvfp4" in algorithm:
            settings.choice("group_size", (GROUP,), GROUP)

    def is_quantized(self, layer: StoredLayer) -> bool:
        return "weight_scale" in layer or layer.holds_bytes()

    def describe(self, layer: StoredLayer) -> StoredWeight:
        codes, scales = layer.peek("weight"), layer.peek("weight_scale")
        if "weight_scale_2" in layer or (codes and codes.dtype == torch.uint8):
            return describe_nvfp4(layer, "weight", "weight_scale_2", divides=False)
        per_channel = scales is not None and max(scales.shape, default=1) > 1
        return describe_fp8(layer, "weight_scale", "channel" if per_channel else "tensor")
