"""What stock transformers needs in order to open a saved folder, and what it cannot open."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from torch import nn
from transformers import GenerationMixin, PreTrainedModel
from transformers.quantizers import HfQuantizer

from gemcut.checkpoints.forecast import OTHER_MODALITIES
from gemcut.checkpoints.writer import Written, is_expert
from gemcut.models import compat
from gemcut.models.experts import can_unstack, is_llama4_stack
from gemcut.models.loading.architecture import can_initialise
from gemcut.models.loading.naming import Naming

# Whether `dequantize` acts while the weights load, as in 5.27. In 5.17 it acts after initialisation.
DEQUANTIZES_EARLY = hasattr(HfQuantizer, "get_load_operations")


@dataclass
class StockReader:
    """Predicts how transformers loads the folder. By default it dequantises at the first `forward`."""

    outline: PreTrainedModel  # as transformers builds it, on the meta device; it is changed here
    layers: dict[str, Written]
    plain: list[str]  # the stored names of the other linear layers

    def __post_init__(self) -> None:
        self.modules = dict(self.outline.named_modules(remove_duplicate=False))
        self.dense = [layer for name, layer in self.layers.items() if not is_expert(name)]

    def should_dequantize(self) -> bool:
        """Whether the config should ask for the weights to be expanded as they load."""
        return self._are_alike() and (self._skips_forward() or self._needs_plain_weight)

    def faults(self) -> Iterator[tuple[str, str]]:
        """Pairs of a cause and its remedy."""
        for name, layer in self.layers.items():
            if compat.is_conv1d(self.modules.get(layer.names[-1])):
                yield f"{name} is a Conv1D, which compressed-tensors does not run", "keep the original model"
            elif layer.act_order:
                yield f"{name} has act-order, which it no longer reads", "quantise the original model"
            elif layer.strategy != "block" and (k := layer.shape[1]) % (size := layer.block[1]):
                cause = f"{name} has {k} inputs, which is no whole number of groups of {size}"
                yield cause, 'skip such layers, or quantise to "fp8"'
        yield from self._expert_faults()

        if self._are_alike():
            # Expanded afterwards, a model also loses the type of its encoder's output within `generate`.
            is_lost = self._needs_plain_weight or (self._has_encoder() and not self._has_own_generate())
            if is_lost and not DEQUANTIZES_EARLY:
                yield "this release expands this architecture's weights too late", "upgrade to 5.27"
        elif self._skips_forward() or self._needs_plain_weight:
            size = min(layer.settings["group_size"] or 128 for layer in self.dense)
            remedy = f"quantise in one call, in int4 with group_size={max(size, 32)}"
            yield "it reads this architecture only if all layers are quantised alike", remedy

    def _expert_faults(self) -> Iterator[tuple[str, str]]:
        stacks = {
            name
            for name, module in self.modules.items()
            if can_unstack(module) and not is_llama4_stack(module)
        }
        experts = {name: w for name, w in self.layers.items() if w.names[-1].rsplit(".", 2)[0] in stacks}
        naming, state = Naming(self.outline), self.outline.state_dict(keep_vars=True)

        def is_merged(stack: str) -> bool:
            """Whether a converter stacks the experts that are stored one by one."""
            return any(naming.resolve(f"{stack}.0.{down}.weight", state)[1] for down in ("down_proj", "w2"))

        packed = {layer.names[-1].rsplit(".", 2)[0] for layer in experts.values()}
        if packed and not is_merged(min(packed)):
            yield "it reads this architecture's experts only stacked and plain", 'pass skip="experts"'
            return
        scheme = next(iter((experts or self.layers).values()))
        if (
            scheme.format != "fp8"
            and any(map(is_expert, self.plain))
            and any(map(is_merged, stacks - packed))
        ):
            yield "it expects all experts to be packed, and some are plain", 'skip no experts, or use "fp8"'
        remedy = 'quantise to "int4" without symmetric=False, or to "fp8" with group_size=-1'
        for layer in experts.values():
            is_one_block = layer.shape[0] <= layer.block[0] and layer.shape[1] <= layer.block[1]
            if (
                layer.format == "nvfp4"
                or not layer.settings["symmetric"]
                or (layer.strategy == "block" and not is_one_block)
            ):
                yield f"it refuses or misreads experts in {layer.description}", remedy
        if any(
            w.settings != scheme.settings for name, w in self.layers.items() if experts and is_expert(name)
        ):
            yield "it reads all experts by one scheme, and these have several", "quantise them in one call"

    def _are_alike(self) -> bool:
        """Whether all layers but the experts have one scheme, which dequantising during the load needs."""
        return all(layer.settings == self.dense[0].settings for layer in self.dense)

    def _skips_forward(self) -> bool:
        """Whether `generate` calls parts of the model before the whole, which would have expanded them."""
        has_packed_tower = any(OTHER_MODALITIES.search(layer.names[-1]) for layer in self.dense)
        return has_packed_tower or self._has_encoder() or self._has_own_generate()

    def _has_encoder(self) -> bool:
        return getattr(self.outline.config, "is_encoder_decoder", False)

    def _has_own_generate(self) -> bool:
        return (
            getattr(type(self.outline), "generate", GenerationMixin.generate) is not GenerationMixin.generate
        )

    @cached_property
    def _needs_plain_weight(self) -> bool:
        """Whether tying or initialising, which both follow loading, looks for a packed layer's `weight`."""
        if any(f"{layer.names[-1]}.weight" in self.outline.all_tied_weights_keys for layer in self.dense):
            return True
        for layer in self.dense:
            module = self.modules.get(layer.names[-1])
            if layer.format != "fp8" and module is not None and not compat.is_conv1d(module):
                module._parameters.pop("weight", None)  # it becomes `weight_packed`
        return not can_initialise(self.outline)


def why_bitsandbytes_fails(outline: PreTrainedModel, layers: dict[str, Written]) -> Iterator[tuple[str, str]]:
    """Pairs of a cause and its remedy, for a folder in NF4."""
    modules = dict(outline.named_modules(remove_duplicate=False))
    kept = tuple(compat.kept_in_float32(outline))
    for name, layer in layers.items():
        own = layer.names[-1]
        if (module := modules.get(own)) is None:
            if not is_llama4_stack(modules.get(own.rsplit(".", 2)[0], outline)):
                yield "it reads no experts in NF4", 'pass skip="experts"'
                continue
        elif type(module) is not nn.Linear and not compat.is_conv1d(module):
            yield f"{name} is a {type(module).__name__}, which it does not replace", 'quantise to "int4"'
        if own.endswith(kept):
            yield f"it leaves {name} plain, whatever the config says", f'pass skip="{own.rpartition(".")[2]}"'
        if (k := layer.shape[1]) % (size := layer.block[1]):
            yield f"{name} has {k} inputs, which is no whole number of blocks of {size}", "skip such layers"
