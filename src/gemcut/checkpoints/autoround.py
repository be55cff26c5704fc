"""Intel AutoRound's own export, which holds integers in GPTQ's or AWQ's layout."""

from gemcut.checkpoints.awq import describe_awq
from gemcut.checkpoints.gptq import GptqScheme, describe_gptq
from gemcut.checkpoints.layouts import INTEGERS
from gemcut.checkpoints.reader import Reader, StoredLayer, StoredWeight
from gemcut.checkpoints.settings import Settings

PACKINGS = {
    "auto_round:auto_gptq": "gptq",
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_awq": "awq",
}
_LAYER_KEYS = ("bits", "group_size", "sym", "data_type")


class AutoRoundReader(Reader):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        settings.refuse_other_keys((*_LAYER_KEYS, "packing_format", "extra_config"))
        # Early releases called the packing `backend`. Now that names a kernel, or is "auto".
        is_early = settings.get("packing_format", str, None) is None
        key = "backend" if is_early and ":" in settings.get("backend", str, "") else "packing_format"
        self.packing = PACKINGS[settings.choice(key, PACKINGS, "auto_round:auto_gptq")]
        bits = settings.choice("bits", INTEGERS)
        self.scheme = self._scheme(
            settings, GptqScheme(bits, settings.group_size(), True, False, self.packing)
        )
        self.overrides: dict[str, GptqScheme | None] = {}  # None leaves the layer plain
        for name, entry in settings.sections("extra_config").items():
            entry.refuse_other_keys(_LAYER_KEYS)
            is_plain = entry.get("bits", int, 4) >= 16
            self.overrides[name] = None if is_plain else self._scheme(entry, self.scheme)
        self.patterns = [name for name in self.overrides if any(sign in name for sign in "*+?^$|([\\")]
        self.other_schemes = {scheme for scheme in self.overrides.values() if scheme}

    def _scheme(self, settings: Settings, base: GptqScheme) -> GptqScheme:
        settings.choice("data_type", ("int", "int_sym", "int_asym"), "int")
        if self.packing == "awq":
            settings.choice("bits", (4,), 4)
        return base.overridden_by(settings)

    def is_quantized(self, layer: StoredLayer) -> bool:
        return "qweight" in layer or "qzeros" in layer

    def describe(self, layer: StoredLayer) -> StoredWeight:
        named = [*filter(None, self.entries(layer.name)), self.scheme]
        return layer.describe_by_fit(_describe, named, self.other_schemes)

    def entries(self, name: str) -> list[GptqScheme | None]:
        """What `extra_config` says of a layer: under its full name, and then by each pattern."""
        keys = [key for key in self.patterns if self.settings.matches("extra_config", f".*?(?:{key})", name)]
        return [self.overrides[key] for key in (name, *keys) if key in self.overrides]


def _describe(layer: StoredLayer, scheme: GptqScheme) -> StoredWeight:
    if scheme.version == "awq":
        return describe_awq(layer, scheme.group_size, has_zeros=True)
    return describe_gptq(layer, scheme)
