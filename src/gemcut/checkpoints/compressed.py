"""compressed-tensors, as llm-compressor and `gemcut.save` write it. storage.py has each format's tensors."""

from gemcut.checkpoints.reader import Reader, StoredLayer, StoredWeight
from gemcut.checkpoints.settings import Settings
from gemcut.checkpoints.storage import STORAGE, Scheme
from gemcut.formats import kind_of
from gemcut.formats.base import WHOLE_ROW

_LAYER_CLASSES = ("Linear", "Conv1D")
_KEYS = (
    "config_groups", "format", "global_compression_ratio", "quantization_status", "sparsity_config",
    "transform_config", "version",
)  # fmt: skip
_GROUP_KEYS = ("format", "input_activations", "output_activations", "targets", "weights")
_WEIGHT_KEYS = (
    "actorder", "block_structure", "group_size", "num_bits", "observer", "observer_kwargs", "strategy",
    "symmetric", "type", "zp_dtype",
)  # fmt: skip


class CompressedTensorsReader(Reader):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        settings.refuse_other_keys(_KEYS)
        settings.section("sparsity_config", {}).choice("format", ("dense",), "dense")
        for transform in settings.section("transform_config", {}).sections("config_groups").values():
            for use in transform.get("apply", list, []):
                # A rotation of the weights is folded into them. One of the activations is not.
                where = Settings({"apply": use}, settings.file, transform.path).section("apply")
                where.choice("location", ("weight_input", "weight_output"))
        self.ignore = settings.names("ignore")
        groups = settings.sections("config_groups").values()
        self.targets: dict[str, list[Scheme]] = {}
        self.schemes: list[Scheme] = []
        for group in groups:
            if group.get("weights", dict, None) is not None:
                self.schemes.append(scheme := _scheme(group, settings))
                for target in group.names("targets"):
                    self.targets.setdefault(target, []).insert(0, scheme)
        self.patterns = [target for target in self.targets if target.startswith("re:")]

    def is_quantized(self, layer: StoredLayer) -> bool:
        return "weight_packed" in layer or "weight_scale" in layer or layer.holds_bytes()

    def describe(self, layer: StoredLayer) -> StoredWeight:
        return layer.describe_by_fit(_describe, self.schemes_for(layer.name), self.schemes)

    def schemes_for(self, name: str) -> list[Scheme]:
        """Those that target a layer, the most specific first: by a name, a pattern, and then a class."""
        classes = ("Embedding", *_LAYER_CLASSES) if "embed_tokens" in name else _LAYER_CLASSES
        targets = (name, *sorted(self._matching("targets", self.patterns, name)), *classes)
        return [scheme for target in targets for scheme in self.targets.get(target, ())]

    def ignores(self, name: str) -> bool:
        return name in self.ignore or bool(self._matching("ignore", self.ignore, name))

    def _matching(self, key: str, entries: list[str], name: str) -> list[str]:
        patterns = (entry for entry in entries if entry.startswith("re:"))
        return [entry for entry in patterns if self.settings.matches(key, entry[3:], name)]


def _describe(layer: StoredLayer, scheme: Scheme) -> StoredWeight:
    return STORAGE[scheme.format].describe(layer, scheme)


def _format(weights: Settings) -> str:
    """By the type and bits of a group's `weights`, and by its group size where those leave several."""
    kind, bits = weights.choice("type", ("int", "float"), "int"), weights.choice("num_bits", (4, 8))
    by_group = {
        storage.group_size: format
        for format, storage in STORAGE.items()
        if storage.type == kind and kind_of(format).code_bits == bits
    }
    fixed = [size for size in by_group if size]
    if None in by_group and not (fixed and weights.get("group_size", int, None) in fixed):
        return by_group[None]
    return by_group[weights.choice("group_size", fixed, fixed[0])]


def _scheme(group: Settings, config: Settings) -> Scheme:
    weights = group.section("weights")
    group.refuse_other_keys(_GROUP_KEYS)
    weights.refuse_other_keys(_WEIGHT_KEYS)
    format = _format(weights)
    storage = STORAGE[format]
    owner, names = group if group.get("format", str, None) else config, storage.names
    owner.choice("format", names if owner is group else [*names, "mixed-precision"], names[0])

    symmetric = weights.get("symmetric", bool, True)
    if storage.type == "int":
        implied = "group" if weights.group_size(WHOLE_ROW) > 0 else "channel"
        strategy = weights.choice("strategy", ("group", "channel", "tensor"), implied)
        order = next((value for key, value in weights.values.items() if key.lower() == "actorder"), None)
        act_order = str(order).lower() in ("group", "dynamic", "true")
        size = weights.group_size() if strategy == "group" else WHOLE_ROW
        return Scheme(format, size, symmetric, act_order, "tensor" if strategy == "tensor" else "channel")
    if not symmetric:
        raise weights.error("symmetric", f"is false, but {format} has no zero points; use another checkpoint")
    if storage.group_size:
        return Scheme(format)
    strategy = weights.choice("strategy", ("tensor", "channel", "block"), "tensor")
    return Scheme(format, block=weights.block("block_structure") if strategy == "block" else strategy)
