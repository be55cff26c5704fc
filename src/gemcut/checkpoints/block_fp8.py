"""`quant_method: fp8`: DeepSeek's and Qwen's blocks, or one scale per tensor where no block is named."""

from gemcut.checkpoints.layouts import describe_fp8
from gemcut.checkpoints.reader import Reader, StoredLayer, StoredWeight
from gemcut.checkpoints.settings import Settings


class BlockFp8Reader(Reader):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        settings.choice("fmt", ("e4m3", "float8_e4m3fn"), "e4m3")
        has_blocks = settings.get("weight_block_size", list, None) is not None
        self.block: tuple[int, int] | str = settings.block("weight_block_size") if has_blocks else "tensor"

    def is_quantized(self, layer: StoredLayer) -> bool:
        return "weight_scale_inv" in layer or layer.holds_bytes()

    def describe(self, layer: StoredLayer) -> StoredWeight:
        # Despite its name, weight_scale_inv multiplies.
        return describe_fp8(
            layer, "weight_scale" if "weight_scale" in layer else "weight_scale_inv", self.block
        )
