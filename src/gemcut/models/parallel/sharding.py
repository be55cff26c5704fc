"""Tensor parallelism: which part of each layer this rank holds, by the architecture's own plan.

A sharded layer is an ordinary, smaller layer, with hooks for the collectives. Column-parallel layers (cut by
outputs) feed row-parallel ones (cut by inputs) directly, with one all-reduce at the end; such layers are
"paired". Where that cannot be, as when the heads do not divide among the ranks, each layer takes a whole
input and returns a whole output.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Container
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import pad

from gemcut.backend.torch.linear import Linear
from gemcut.errors import ArgumentError
from gemcut.formats import QuantizedWeight
from gemcut.formats.window import Window, length
from gemcut.models import compat
from gemcut.models.experts import PackedExperts, SeparateExperts, holds_experts
from gemcut.models.parallel import experts as stacks
from gemcut.models.parallel import ranks
from gemcut.models.quantizing.selection import obstacle
from gemcut.models.quantizing.swap import replacement

OUTPUTS, INPUTS = 0, 1
# transformers' styles: the axis that is cut, and whether the neighbouring layer is cut to match.
_STYLES = {
    "colwise": (OUTPUTS, True),
    "rowwise": (INPUTS, True),
    "unit_colwise": (OUTPUTS, True),
    "unit_rowwise": (INPUTS, True),
    "colwise_gather_output": (OUTPUTS, False),
    "colwise_rep": (OUTPUTS, False),
    "rowwise_split_input": (INPUTS, False),
    "rowwise_rep": (INPUTS, False),
}
_SEES_OWN_HEADS = "replicated_with_grad_allreduce"  # such as a norm over each head
_RANKS = "_gemcut_ranks"


def rank_count(model: nn.Module) -> int:
    """How many processes hold the model between them."""
    return vars(model).get(_RANKS, 1)


def refuse_saving(*args: object, **kwargs: object) -> NoReturn:
    raise ArgumentError("this process holds only its part of each layer; save a model loaded without tp_plan")


@dataclass(frozen=True, eq=False)
class Share:
    """This rank's part of one layer. The layer may start earlier than `span`; see `QuantizedWeight.cut`."""

    name: str
    parent: nn.Module
    shape: tuple[int, int]  # of the whole weight
    axis: int
    paired: bool

    @property
    def span(self) -> slice:
        return ranks.span_of(dist.get_rank(), self.shape[self.axis])

    @property
    def window(self) -> Window:
        whole = Window.whole(*self.shape)
        return whole._replace(rows=self.span) if self.axis == OUTPUTS else whole._replace(columns=self.span)

    def before(self, layer: Any, args: tuple[Tensor]) -> Tensor:
        if layer not in self.parent.children():
            raise ArgumentError(
                f"{self.name} is sharded, and an adapter around it would see only this rank's part; "
                "load the model with device_map in place of tp_plan"
            )
        (x,), span = args, self.span
        if x.requires_grad and not (self.axis == INPUTS and self.paired):
            x = ranks.Shared.apply(x)
        if self.axis == OUTPUTS:
            return x
        x = x if self.paired else x[..., span]
        return pad(x, (lead, 0)) if (lead := layer.in_features - length(span)) else x

    def after(self, layer: Any, args: tuple[Tensor], y: Tensor) -> Tensor:
        if self.axis == INPUTS:
            return ranks.Sum.apply(y)
        y = y[..., -length(self.span) :].contiguous()
        return y if self.paired else ranks.Gather.apply(y, self.shape[OUTPUTS])


class Sharding:
    def __init__(self, model: Any, chosen: Container[str]) -> None:
        """Reads the plan of a model that is still whole. The `chosen` modules will be quantised."""
        self.model, self.count = model, ranks.count()
        self.shares: dict[str, Share] = {}
        self._unpaired: list[str] = []  # modules whose layers the plan pairs, but whose sizes do not divide
        self._partial: list[nn.Module] = []  # whole, but with gradients for this rank's heads only
        self._stacks: list[PackedExperts] = []  # which hold a part of every expert's width
        self._uses = Counter(id(tensor) for _, tensor in model.named_parameters(remove_duplicate=False))

        plan, families = compat.tensor_parallel_plan(model), defaultdict[str, dict[str, str]](dict)
        for name, _ in (*model.named_modules(), *model.named_parameters()):
            if style := plan.get(re.sub(r"(?<![^.])\d+(?![^.])", "*", name)):
                families[name.rpartition(".")[0]][name] = style
        cuts_experts = any(  # they need no plan
            isinstance(module, PackedExperts | SeparateExperts) or (name in chosen and holds_experts(module))
            for name, module in model.named_modules()
        )
        if not families.keys() - {""} and not cuts_experts:
            raise ArgumentError(
                f"transformers has no tensor-parallel plan for {type(model).__name__}; "
                'use device_map="auto" in a single process'
            )
        for parent, styles in families.items():
            self._add(parent, styles)
        for name, module in model.named_modules():
            if isinstance(module, SeparateExperts):
                self._add_experts(name, module)

    def slowness(self) -> str | None:
        if not self._unpaired:
            return None
        return (
            f"{self._unpaired[0]} cannot be divided evenly among {self.count} ranks, so they repeat the work "
            "between its layers and exchange more; choose a number that divides the key-value heads"
        )

    def install(self, name: str, part: QuantizedWeight | Tensor) -> None:
        """Gives a layer its share of the weight, and cuts its bias to match."""
        share, layer = self.shares[name], self.model.get_submodule(name)
        if layer.bias is not None and share.axis == OUTPUTS:
            values = layer.bias.detach()[share.span.stop - part.shape[0] : share.span.stop]
            layer.bias = nn.Parameter(values.clone(), layer.bias.requires_grad)
        elif dist.get_rank() > 0:
            layer.bias = None  # the sum must hold it once
        if isinstance(part, QuantizedWeight):
            self.model.set_submodule(name, replacement(layer, part, name))
        else:
            layer.weight = nn.Parameter(part, layer.weight.requires_grad)
            layer.out_features, layer.in_features = part.shape

    def cut_down(self, name: str) -> None:
        """Keeps only this rank's part of a layer, or a stack of experts, that had to be read whole."""
        module = self.model.get_submodule(name)
        if isinstance(module, PackedExperts):
            if stacks.cut_down(module):
                self._stacks.append(module)
            elif not module.stored_biases():
                self.model.set_submodule(name, module.separate())
                self.cut_down(name)
        elif isinstance(module, SeparateExperts):
            for layer in self._add_experts(name, module):
                self.cut_down(layer)
        elif share := self.shares.get(name):
            if isinstance(module, Linear):
                self.install(name, module.quantized().cut(share.window))
            else:
                self.install(name, module.weight.detach()[share.window].clone())

    def connect(self) -> None:
        for name, share in self.shares.items():
            layer = self.model.get_submodule(name)
            layer.register_forward_pre_hook(share.before)
            layer.register_forward_hook(share.after)
        for experts in self._stacks:
            stacks.connect(experts)
        for parameter in (parameter for module in self._partial for parameter in module.parameters()):
            parameter.register_hook(ranks.summed)
        vars(self.model)[_RANKS] = self.count
        self.model.save_pretrained = refuse_saving
        if self.model.can_generate():
            self.model.generate = partial(_generate, self.model)

    def _add(self, parent: str, styles: dict[str, str]) -> None:
        """Shares out those children of one module that are plain linear layers. The rest stay whole."""
        owner = self.model.get_submodule(parent)
        layers = {name: _STYLES[style] for name, style in styles.items() if self._can_cut(owner, name, style)}
        shapes = {name: self.model.get_submodule(name).weight.shape for name in layers}
        others = {name: style for name, style in styles.items() if name not in layers}
        pairs = {name: axis for name, (axis, paired) in layers.items() if paired}
        paired = (
            set(pairs.values()) == {OUTPUTS, INPUTS}
            and set(others.values()) <= {_SEES_OWN_HEADS, "replicate"}
            and self._divides(owner, [shapes[name][axis] for name, axis in pairs.items()])
        )
        if paired:
            self._partial += [
                self.model.get_submodule(name) for name in others if others[name] == _SEES_OWN_HEADS
            ]
        elif pairs:
            self._unpaired.append(parent)
        for name, (axis, _) in layers.items():
            self.shares[name] = Share(name, owner, tuple(shapes[name]), axis, paired and name in pairs)

    def _add_experts(self, name: str, experts: SeparateExperts) -> list[str]:
        """Each expert is cut like any other feed-forward block. Returns the layers' names."""
        if experts._parameters:  # its biases are whole, so its layers stay so too
            return []
        before, experts.cause = set(self.shares), f"tp_plan cuts their layers apart among {self.count} ranks"
        for number in range(len(experts)):
            styles = {f"{name}.{number}.{part}": "colwise" for part in experts.names}
            self._add(f"{name}.{number}", styles | {f"{name}.{number}.{experts.names[-1]}": "rowwise"})
        return [layer for layer in self.shares if layer not in before]

    def _can_cut(self, owner: nn.Module, name: str, style: str) -> bool:
        layer = owner._modules.get(name.rpartition(".")[2])
        if style not in _STYLES or not isinstance(layer, nn.Linear) or min(layer.weight.shape) < self.count:
            return False
        # A tied head shares the embeddings, which every rank holds whole.
        return isinstance(layer, Linear) or (
            self._uses[id(layer.weight)] <= 1 and not obstacle(self.model, name)
        )

    def _divides(self, owner: nn.Module, sizes: list[int]) -> bool:
        """Whether every rank's outputs are the inputs that it needs next, and in attention whole heads."""
        if not re.search("attention|attn", type(owner).__name__.lower()):
            return len(set(sizes)) == 1 or all(size % self.count == 0 for size in sizes)
        config = getattr(owner, "config", self.model.config.get_text_config())
        heads = [getattr(config, key, None) or 0 for key in ("num_attention_heads", "num_key_value_heads")]
        width = getattr(owner, "head_dim", None) or getattr(owner, "head_size", 1)
        return not any(count % self.count for count in heads) and not any(
            size % (width * self.count) for size in sizes
        )


def _generate(model: Any, *args: Any, **kwargs: Any) -> Any:
    ranks.agree_on_random_state(model.device)
    return type(model).generate(model, *args, **kwargs)
