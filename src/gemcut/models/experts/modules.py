"""The modules that replace transformers' experts: packed stacks, or separate layers if those cannot be."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gemcut.backend.torch import experts as backend
from gemcut.backend.torch.linear import Linear
from gemcut.backend.torch.ops.experts import by_expert
from gemcut.backend.torch.ops.experts.stacking import Read, Unstackable, check_alike, pack_stacks
from gemcut.errors import ArgumentError, SlowPathWarning
from gemcut.formats.tiles import Packed
from gemcut.models.experts import adapters
from gemcut.models.experts.plain import PlainStack

EXPERT_LAYERS = ".*[.]experts[.].*"
UNKNOWN_ACTIVATION = "their activation is none that gemcut has"


class PackedExperts(backend.Experts):
    """`Experts` that take the arguments of the module that they replace, and can become it again."""

    original: Any  # that module without its weights; not a submodule

    @classmethod
    def replacing(
        cls, stacked: Any, pack: Callable[[], Sequence[Packed]], names: Sequence[str], name: str
    ) -> "PackedExperts":
        """The replacement for transformers' module.

        Raises `Unstackable`, where possible before calling `pack`.
        """
        plain = PlainStack(stacked)
        if (activation := plain.activation()) is None:
            raise Unstackable(UNKNOWN_ACTIVATION)
        biases = plain.split_biases(plain.stored_biases())
        experts = cls(pack(), activation, biases, names=names, dtype=stacked.down_proj.dtype, name=name)
        vars(experts)["original"] = plain.emptied()
        return experts.train(stacked.training)

    def forward(self, hidden_states: Tensor, top_k_index: Any = None, top_k_weights: Any = None) -> Tensor:
        if top_k_index is None:
            return super().forward(*_as_llama4_routes(hidden_states, len(self)))
        return super().forward(hidden_states, top_k_index, top_k_weights)

    def set_packed(self, stacks: Sequence[Packed]) -> None:
        adapters.watch()
        super().set_packed(stacks)

    def stored_biases(self) -> dict[str, Tensor]:
        """The biases under the names and in the layout of transformers' module."""
        plain = PlainStack(self.original)
        return plain.joined(plain.bias_keys, self.biases[-len(self.names) :])

    def expanded(self, with_values: bool = True) -> nn.Module:
        """transformers' module with the weights dequantised, or without `with_values` on the meta device."""
        plain = PlainStack(self.original)
        shapes = [(len(self), stack.packed.layout.n, stack.packed.layout.k) for stack in self.stacks]
        blanks = [torch.empty(shape, dtype=self.dtype, device="meta") for shape in shapes]
        weights = plain.joined(plain.keys, self.dequantized(self.dtype) if with_values else blanks)
        module = plain.emptied()
        for key, tensor in (weights | self.stored_biases()).items():
            module.register_parameter(key, nn.Parameter(tensor.detach()))
        return module.train(self.training)

    def separate(self, read: Read | None = None) -> "SeparateExperts":
        """The same experts, each with layers of its own."""
        made = SeparateExperts.of(self.expanded(False), read or self.quantized, self.names, self.name)
        for layer in (layer for layer in made.modules() if isinstance(layer, Linear)):
            layer.set_policy(self.policy)
        return made

    def _load_from_state_dict(self, given: dict, prefix: str, *rest: Any) -> None:
        if not all(prefix + key in given for key in PlainStack(self.original).keys):
            return super()._load_from_state_dict(given, prefix, *rest)
        # Release 0.2.0 left the experts of gpt-oss and Llama 4 plain, and its state_dicts hold them so.
        warnings.warn(
            "the state_dict holds unquantised experts, so the model's become plain too; "
            "gemcut.quantize packs them",
            SlowPathWarning,
            stacklevel=2,
        )
        become(self, self.expanded())
        self._load_from_state_dict(given, prefix, *rest)

    def _load_unstackable(self, cause: Unstackable, given: dict, prefix: str, *rest: Any) -> None:
        warnings.warn(slowness(self.name, str(cause)), SlowPathWarning, stacklevel=2)
        become(self, self.separate())
        self._load_from_state_dict(given, prefix, *rest)  # torch then goes on to the new layers


class SeparateExperts(nn.ModuleList):
    """The slow path. It runs the chosen experts one after another, and reads the choice back from the GPU."""

    original: Any  # as in `PackedExperts`
    cause: str | None = None  # why it is not stacked, if its layers alone would allow it

    def __init__(self, stacked: Any, names: Sequence[str]) -> None:
        """The layers are `nn.Linear` views of the stacked weights, ready to be replaced."""
        plain = PlainStack(stacked)
        self.names = plain.own_names(names)
        super().__init__(
            nn.ModuleDict(dict(zip(self.names, map(_linear, expert), strict=True)))
            for expert in zip(*plain.matrices(), strict=True)
        )
        self.num_experts = len(self)
        for key, bias in plain.stored_biases().items():
            self.register_parameter(key, bias)
        vars(self)["original"] = plain.emptied()

    @classmethod
    def of(cls, stacked: Any, read: Read, names: Sequence[str], name: str) -> "SeparateExperts":
        experts = cls(stacked, names)
        for index, expert in enumerate(experts):
            for part, weight in zip(experts.names, read(index), strict=True):
                layer = Linear(weight, dtype=stacked.down_proj.dtype, name=f"{name}.{index}.{part}")
                expert.add_module(part, layer)
        return experts.train(stacked.training)

    def forward(self, hidden_states: Tensor, top_k_index: Any = None, top_k_weights: Any = None) -> Tensor:
        if top_k_index is None:
            return self.forward(*_as_llama4_routes(hidden_states, len(self)))
        plain, (tokens, top_k) = PlainStack(self.original), top_k_index.shape
        biases = dict(zip(self.names, plain.split_biases(self._parameters), strict=True))

        def project(expert: int, part: str, x: Tensor) -> Tensor:
            layer, bias = self[expert].get_submodule(part), biases[part]
            if hasattr(layer, "base_layer"):
                raise ArgumentError(
                    "PEFT could not load an adapter of these experts again, since it expects them "
                    f"stacked; leave them out with exclude_modules={EXPERT_LAYERS!r}"
                )
            y = layer(x)
            return y if bias is None else y + bias[expert].to(y.dtype)

        outputs = hidden_states.new_zeros(tokens * top_k, hidden_states.shape[-1])
        for expert, places in by_expert(top_k_index, len(self)):
            x = hidden_states[places // top_k]
            inner = plain.activate([project(expert, part, x) for part in self.names[:-1]])
            outputs[places] = project(expert, self.names[-1], inner).to(outputs.dtype)
        weighted = outputs.unflatten(0, (tokens, top_k)) * top_k_weights[..., None]
        return weighted.sum(1).to(hidden_states.dtype)

    def layers(self) -> list[list[Any]]:
        return [list(expert.children()) for expert in self]

    def why_not_stacked(self) -> str | None:
        layers = self.layers()
        if self.cause:
            return self.cause
        if PlainStack(self.original).activation() is None:
            return UNKNOWN_ACTIVATION
        if not all(isinstance(layer, Linear) for expert in layers for layer in expert):
            return "some of their layers are not packed"
        try:
            check_alike([[layer.packed for layer in expert] for expert in layers])
        except Unstackable as error:
            return str(error)
        return None


class Experts(SeparateExperts):
    """The class that release 0.2.0's pickles name. It becomes one of the two above as it is unpickled."""

    def __setstate__(self, values: dict[str, Any]) -> None:
        super().__setstate__(values)
        self.__class__ = SeparateExperts  # type: ignore[assignment]
        restack(self)


def pack_experts(stacked: Any, read: Read, names: Sequence[str], name: str) -> nn.Module:
    """What replaces transformers' module, given each expert's quantised weights."""
    try:
        return PackedExperts.replacing(
            stacked, lambda: pack_stacks(read, len(stacked.down_proj)), names, name
        )
    except Unstackable:
        pass  # continued below, since this exception's traceback would keep the unfinished stacks alive
    return SeparateExperts.of(stacked, read, names, name)


def restack(experts: SeparateExperts) -> None:
    """Makes it `PackedExperts`, in place, if its layers allow."""
    if experts.why_not_stacked():
        return
    layers, plain = experts.layers(), PlainStack(experts.original)
    first, activation = layers[0][0], plain.activation()
    assert activation is not None
    stacks = pack_stacks(lambda expert: [layer.quantized() for layer in layers[expert]], len(layers))
    name, biases = first.name.rsplit(".", 2)[0], plain.split_biases(experts._parameters)
    packed = PackedExperts(stacks, activation, biases, names=experts.names, dtype=first.dtype, name=name)
    packed.set_policy(first.policy)
    vars(packed)["original"] = experts.original
    become(experts, packed.train(experts.training))


def become(module: nn.Module, other: nn.Module) -> None:
    """Turns `module` into `other` in place, for a caller that lacks its parent. It keeps its hooks."""
    hooks = {name: value for name, value in vars(module).items() if "_hooks" in name}
    module.__class__, module.__dict__ = type(other), vars(other) | hooks


def packed_layers(root: nn.Module) -> Iterator[tuple[str, Linear]]:
    """Every packed layer under each of its names, with views of those that lie in stacks."""
    for name, module in root.named_modules(remove_duplicate=False):
        if isinstance(module, Linear):
            yield name, module
        elif isinstance(module, backend.Experts):
            for index, expert in enumerate(module):
                yield from ((f"{name}.{index}.{part}".lstrip("."), layer) for part, layer in expert.items())  # type: ignore[misc]


def warn_of_separate(modules: Iterable[tuple[str, nn.Module]], stacklevel: int) -> None:
    for name, module in modules:
        if isinstance(module, SeparateExperts):
            warnings.warn(slowness(name, module.why_not_stacked()), SlowPathWarning, stacklevel=stacklevel)
            return


def slowness(name: str, cause: str | None) -> str:
    return f"{name} cannot be stacked, since {cause}; each expert keeps layers of its own, which is slower"


def _as_llama4_routes(hidden_states: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Llama 4 passes every token once for each expert, as zeros where the router did not choose that one."""
    rows = hidden_states.reshape(-1, hidden_states.shape[-1])
    experts = torch.arange(len(rows), device=rows.device) // max(len(rows) // count, 1)
    ids = experts.where(rows.any(1), -1)[:, None]  # an expert has no biases, so it turns zeros into zeros
    return rows, ids, rows.new_ones(ids.shape)


def _linear(weight: Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight.detach())
    return layer
