"""`quant_method: fp8`, as DeepSeek, Qwen, Mistral and GPTQModel write it, and Meta's `fbgemm_fp8`."""

from gemcut.checkpoints.layouts import describe_fp8
from gemcut.checkpoints.reader import Reader, StoredLayer, StoredWeight
from gemcut.checkpoints.settings import Settings
from gemcut.formats.fp8 import BLOCK

# Despite its name, `weight_scale_inv` multiplies, except in GPTQModel's checkpoints.
SCALES = ("weight_scale_inv", "weight_scale", "scale", "qscale_weight")
_E4M3 = ("e4m3", "float8_e4m3fn", "fp8")
_KEYS = (
    "bits", "checkpoint_format", "desc_act", "dynamic", "expert_dtype", "fmt", "format", "group_size",
    "pack_dtype", "scale_fmt", "store_dtype", "sym", "weight_block_size", "weight_scale_method",
    "weight_scale_semantics",
)  # fmt: skip


class BlockFp8Reader(Reader):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.block = _block(settings)
        self.overrides = {
            pattern: _block(entry, self.block) for pattern, entry in settings.sections("dynamic").items()
        }
        # Only GPTQModel writes these two keys, and it knows no other semantics.
        self.divides = any(settings.get(f"weight_scale_{key}", str, None) for key in ("method", "semantics"))

    def is_quantized(self, layer: StoredLayer) -> bool:
        return "weight_scale_inv" in layer or layer.holds_bytes()

    def describe(self, layer: StoredLayer) -> StoredWeight:
        scale = next((name for name in SCALES if name in layer), SCALES[0])

        def describe(layer: StoredLayer, block: tuple[int, int] | str) -> StoredWeight:
            return describe_fp8(layer, scale, block, self.divides)

        named = [self.overrides[key] for key in self.settings.dynamic_keys(layer.name)]
        others = ["tensor", "channel", *self.overrides.values()]
        # transformers assumes these blocks where a config names none.
        assumed = [(BLOCK, BLOCK)] if isinstance(self.block, str) else []
        return layer.describe_by_fit(describe, [*named, self.block], [*others, *assumed])


def _block(settings: Settings, default: tuple[int, int] | str = "tensor") -> tuple[int, int] | str:
    settings.refuse_other_keys(_KEYS)
    settings.choice("bits", (8,), 8)
    for key in ("fmt", "format", "checkpoint_format", "expert_dtype", "store_dtype"):
        settings.choice(key, _E4M3, _E4M3[0])
    settings.choice("scale_fmt", ("float", "ue8m0"), "float")
    settings.choice("weight_scale_semantics", ("inverse",), "inverse")
    method = settings.choice("weight_scale_method", ("tensor", "row", "block"), "block")
    if method != "block":
        return "channel" if method == "row" else method
    has_blocks = settings.get("weight_block_size", list, None) is not None
    return settings.block("weight_block_size") if has_blocks else default
