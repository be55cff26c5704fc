"""Carries out a plan: reads the tensors one step at a time, and packs each layer as it arrives."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from gemcut.checkpoints import Stored, StoredTensor, StoredWeight
from gemcut.errors import ArgumentError, CheckpointError
from gemcut.formats import FORMATS, QuantizedWeight, kind_of, take_rows
from gemcut.formats.base import expect_finite
from gemcut.formats.tiles import row_chunks
from gemcut.formats.window import Window
from gemcut.models.compat import is_conv1d
from gemcut.models.experts import SeparateExperts, pack_experts, restack
from gemcut.models.loading.activations import ScaledActivation
from gemcut.models.loading.naming import convert, moves_whole_rows
from gemcut.models.loading.plan import Step
from gemcut.models.loading.unstacking import StoredExperts
from gemcut.models.parallel.placement import Placement
from gemcut.models.parallel.sharding import Sharding
from gemcut.models.progress import track
from gemcut.models.quantizing.selection import Reason, is_linear, obstacle
from gemcut.models.quantizing.siblings import peak_of
from gemcut.models.quantizing.swap import Recipe, replacement
from gemcut.quantizers import quantize


@dataclass
class Filler:
    model: PreTrainedModel
    placement: Placement
    sharding: Sharding | None
    recipes: Mapping[str, Recipe]  # of the modules to quantise
    may_round: bool
    expanded: dict[str, Reason] = field(default_factory=dict)
    peaks: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.sharding and any(isinstance(module, ScaledActivation) for module in self.model.modules()):
            raise ArgumentError("tp_plan cannot divide AWQ's activation scales; use device_map in its place")
        # Taken now, since a packed layer has no `weight` to ask later.
        state = self.model.state_dict(keep_vars=True)
        self.blanks: dict[str, Tensor] = state
        self.owners = {name: self.model.get_submodule(_layer(name)) for name in state}
        self.obstacles = {name: obstacle(self.model, _layer(name)) for name in state if state[name].dim() > 1}

    def run(self, plan: list[Step]) -> None:
        self.givers = {alias: step for step in plan for names in step.targets.values() for alias in names}
        places = {name: place for place, name in enumerate(self.blanks)}

        def order(step: Step) -> tuple[bool, bool, int]:
            # Biases come before their layers. Plain matrices come last, so that the room they will
            # take serves for the temporaries of packing and the peak is no higher than the end.
            layers = {_layer(name) for names in step.targets.values() for name in names}
            packs = step.quantized or any(layer in self.recipes for layer in layers)
            is_matrix = self.blanks[step.first].dim() > 1 and not step.first.endswith("bias")
            return is_matrix, not packs, places[step.first]

        steps = [part for step in plan for part in self._untied(step)]
        for step in track(sorted(steps, key=order), "Quantising" if self.recipes else "Loading"):
            try:
                self._take(step)
            except ArgumentError as error:
                raise CheckpointError(f"{step.origin}: {error}") from None
        for module in [module for module in self.model.modules() if isinstance(module, SeparateExperts)]:
            restack(module)
        self.placement.finish(self.model)

    def _untied(self, step: Step) -> list[Step]:
        """A head that is tied to a quantised embedding stays packed, unless it may share the expanded one."""
        names = step.targets.get(step.first, [])
        tables = [name for name in names if isinstance(self.owners[name], nn.Embedding)]
        heads = [name for name in names if name not in tables]
        may_share = self.may_round or self.blanks[step.first].dtype == torch.float32
        if may_share or step.rule or not (step.quantized and tables and heads):
            return [step]
        return [replace(step, first=group[0], targets={group[0]: group}) for group in (tables, heads)]

    def _take(self, step: Step) -> None:
        if step.experts:
            return self._take_experts(step.experts)
        layers = [_layer(name) for names in step.targets.values() for name in names]
        sharding = self.sharding if self.blanks[step.first].dim() > 1 else None
        if sharding and (share := sharding.shares.get(layers[0])) and self._is_stored_as_used(step):
            sharding.install(layers[0], self._read_part(step, share.window))
            return
        for first, value in (
            self._read_quantized(step) if step.quantized else self._read_plain(step)
        ).items():
            if isinstance(value, QuantizedWeight):
                for name in step.targets[first]:
                    layer, weight = _layer(name), value.to(self.placement.of(name))
                    self.model.set_submodule(layer, replacement(self.owners[name], weight, layer))
            else:
                self._place(value, step.targets[first])
        if sharding:
            for layer in layers:
                sharding.cut_down(layer)

    def _take_experts(self, block: StoredExperts) -> None:
        stack, device = self.model.get_submodule(block.module), self.placement.of(f"{block.module}.down_proj")

        def read(expert: int) -> Any:
            return [stored.read(device) for stored in block.weights[expert]]

        self.model.set_submodule(block.module, pack_experts(stack, read, block.names, block.module))
        if self.sharding:
            self.sharding.cut_down(block.module)

    def _place(self, values: Tensor, names: list[str]) -> None:
        for name, tensor in self.placement.tied_copies(values, self.blanks[names[0]], names).items():
            owner, (layer, _, part) = self.owners[name], name.rpartition(".")
            if layer in self.recipes and is_linear(owner) and part == "weight":
                self.model.set_submodule(layer, self._recipe_for(layer, tensor).apply(owner, tensor, layer))
                continue
            setattr(owner, part, tensor)
            if layer in self.recipes and not any(p.is_meta for p in owner.parameters()):
                self.model.set_submodule(layer, self.recipes[layer].apply_to_experts(self.model, layer))
                owner.to("meta")  # frees the stack

    def _recipe_for(self, layer: str, weight: Tensor) -> Recipe:
        """The layer's recipe.

        NVFP4 shares a scale among fused siblings, so this may read their weights too.
        """

        def peak(name: str) -> float:
            if name not in self.peaks:
                self.peaks[name] = peak_of(weight if name == layer else self._read_weight(f"{name}.weight"))
            return self.peaks[name]

        return self.recipes[layer].for_layer(layer, self.recipes, peak)

    def _read_weight(self, name: str) -> Tensor:
        if (step := self.givers.get(name)) is None:
            return torch.empty(0, device="meta")
        return self._read_plain(step)[next(first for first, names in step.targets.items() if name in names)]

    def _is_stored_as_used(self, step: Step) -> bool:
        return step.rule is None and not (step.quantized and self._why_not_packed(step))

    def _read_part(self, step: Step, window: Window) -> QuantizedWeight | Tensor:
        stored = step.sources[0][1]
        if isinstance(stored, StoredWeight):
            return stored.read(self.placement.of(step.first), window)
        if _layer(step.first) not in self.recipes:
            return self._read_values(step, stored, window)
        # All that shares a scale with the part is read too, so the values are those of the whole model.
        n, k = stored.shape
        recipe = self.recipes[_layer(step.first)].for_shards(n, k)
        wide = window.widened(kind_of(recipe.format).scale_extent(n, k, recipe.group_size), stored.shape)
        values = self._read_values(step, stored, wide)
        peak = self._recipe_for(_layer(step.first), values).shared_peak
        whole = quantize(values, recipe.format, recipe.group_size, recipe.symmetric, peak)
        return whole.cut(window.within(wide))

    def _read_plain(self, step: Step) -> dict[str, Tensor]:
        inputs = [(pattern, self._read_values(step, stored)) for pattern, stored in step.sources]
        if step.rule is None:
            return {step.first: inputs[0][1]}
        return convert(self.model, step.rule, step.first, inputs)

    def _read_values(self, step: Step, stored: Stored, part: tuple[slice, ...] = ()) -> Tensor:
        assert isinstance(stored, StoredTensor)
        dtype = self.blanks[step.first].dtype
        values = stored.read(self.placement.of(step.first), dtype, part=part)
        narrowed = dtype == torch.float16 != stored.dtype and values.numel()
        if (
            narrowed
            and _is_infinite(values)
            and not _is_infinite(stored.read(dtype=torch.float32, part=part))
        ):
            raise ArgumentError("its values are too large for float16; load with dtype=torch.bfloat16")
        return values

    def _read_quantized(self, step: Step) -> dict[str, QuantizedWeight | Tensor]:
        cause, device = self._why_not_packed(step), self.placement.of(step.first)
        parts = [
            stored.read(device) if isinstance(stored, StoredWeight) else stored.read(device, torch.float32)
            for _, stored in step.sources
        ]
        weights = [part for part in parts if isinstance(part, QuantizedWeight)]
        if cause is None and step.rule is None:
            return {step.first: weights[0]}  # the layer validates it
        for weight in weights:
            weight.validate()
        if cause is None and (packed := self._rearrange(step, weights)):
            return packed

        cause = cause or "the architecture joins or reorders outputs whose scales do not go together"
        exact = [part.dequantize() if isinstance(part, QuantizedWeight) else part for part in parts]
        inputs = [(pattern, part) for (pattern, _), part in zip(step.sources, exact, strict=True)]
        results = convert(self.model, step.rule, step.first, inputs) if step.rule else {step.first: exact[0]}
        return {name: self._expand(step, name, values, cause) for name, values in results.items()}

    def _why_not_packed(self, step: Step) -> str | None:
        for _, stored in step.sources:
            if not isinstance(stored, StoredWeight):
                return "the architecture joins it with a plain weight"
            if stored.format not in FORMATS:
                return f"gemcut has no kernel for {stored.format}"
        causes = (self.obstacles[name] for names in step.targets.values() for name in names)
        if cause := next(filter(None, causes), None):
            return cause
        if step.rule is not None and not moves_whole_rows(step.rule):
            return "the architecture rearranges its inputs"
        return None

    def _rearrange(self, step: Step, parts: list[QuantizedWeight]) -> dict[str, QuantizedWeight | Tensor]:
        """Applies a converter to quantised weights, by running it on row numbers to see where each row goes.

        Returns nothing if the rows' scales cannot follow them.
        """
        sizes = [part.shape[0] for part in parts]
        numbers = torch.arange(sum(sizes), device="cpu")[:, None].split(sizes)
        inputs = [(pattern, rows) for (pattern, _), rows in zip(step.sources, numbers, strict=True)]
        results: dict[str, QuantizedWeight | Tensor] = {}
        for name, rows in convert(self.model, step.rule, step.first, inputs).items():
            if (weight := take_rows(parts, rows[:, 0])) is None:
                return {}
            results[name] = weight
        return results

    def _expand(self, step: Step, name: str, exact: Tensor, cause: str) -> Tensor:
        """Dequantises a weight that cannot stay packed. It refuses to round unless that is allowed."""
        values = exact.to(self.blanks[name].dtype)
        # A look-up's result is rounded to the model's dtype in any case, so rounding its table loses nothing.
        may_round = self.may_round or all(
            isinstance(self.owners[n], nn.Embedding) for n in step.targets[name]
        )
        if not may_round and not all(torch.equal(values[r].float(), exact[r]) for r in row_chunks(exact)):
            raise CheckpointError(
                f"{step.origin} cannot stay packed ({cause}), and expanding it to {values.dtype} would round "
                "its values; allow that with `expand=True` (--expand), or load with dtype=torch.float32"
            )
        expect_finite(f"weight as {values.dtype}", values)
        self.expanded[_layer(name)] = Reason(
            f"it was expanded to {values.dtype}, since {cause}", expected=False
        )
        return values.T if is_conv1d(self.owners[name]) else values


def _layer(name: str) -> str:
    return name.rpartition(".")[0]


def _is_infinite(values: Tensor) -> bool:
    return any(bool(bound.isinf()) for bound in torch.aminmax(values))
