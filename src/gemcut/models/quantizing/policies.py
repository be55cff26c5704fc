"""Gives each layer of a model its routing policy: the levers, `impl`, strict mode and MODEL.toml."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from torch import nn

from gemcut.availability import TableError, kernel_sources, kernels_in, parse_model
from gemcut.backend.torch.dense import DENSE, DenseLinear, Routed
from gemcut.backend.torch.experts import Experts
from gemcut.backend.torch.linear import Linear
from gemcut.models.compat import is_conv1d
from gemcut.models.quantizing.selection import is_linear, replaceable
from gemcut.routing.policy import Policy
from gemcut.routing.rules import is_levered

DECLARATIONS = "MODEL.toml"
MAX_DECLARATION_BYTES = 1 << 20
_POLICY = "_gemcut_policy"  # of a model; users' pickles hold it, as plain values


def with_declarations(policy: Policy, file: Path | None) -> Policy:
    """Adds the kernels that a checkpoint's MODEL.toml declares absent."""
    if file is None:
        return policy
    try:
        if file.stat().st_size > MAX_DECLARATION_BYTES:
            raise TableError(f"{file} is over the limit of {MAX_DECLARATION_BYTES >> 20} MiB; is it TOML?")
        absent = parse_model(file.read_text("utf-8"), str(file))
    except (OSError, UnicodeError) as error:
        raise TableError(f"cannot read {file} ({error}); save it as UTF-8, or delete it") from error
    for module, function in absent:
        if function not in kernels_in(kernel_sources().modules.get(module, "")):
            raise TableError(
                f"{file} declares {module}.{function} absent, but there is no such kernel; "
                "`gemcut list kernels` names them all"
            )
    return replace(policy, absent=tuple(sorted(absent.items())))


def assign(root: nn.Module, policy: Policy, dense: Iterable[str] = ()) -> None:
    """Gives the policy to every layer of a new model. `dense` is as for `route_plain`."""
    route_packed(root, policy)
    route_plain(root, policy, dense)
    vars(root)[_POLICY] = policy.as_dict()


def policy_of(root: nn.Module) -> Policy:
    """The model's policy, for kernels that belong to no linear layer, such as attention and sampling."""
    for layer in root.modules():
        if isinstance(layer, Linear | Experts | Routed):
            return layer.policy
    return Policy.from_dict(vars(root)[_POLICY]) if _POLICY in vars(root) else Policy()


def route_packed(root: nn.Module, policy: Policy) -> None:
    for module in root.modules():
        if isinstance(module, Linear | Experts):
            module.set_policy(policy.for_layer(module.name))


def route_plain(root: nn.Module, policy: Policy, dense: Iterable[str] = ()) -> None:
    """Makes dense layers, in place, of those named in `dense` and of any other that a lever selects."""
    named = set(dense)
    for name in replaceable(root):
        layer, own = root.get_submodule(name), policy.for_layer(name)
        if not is_linear(layer):
            continue
        if name in named or is_levered(DENSE, own) or isinstance(layer, Routed):
            _make_dense(layer, own)


def _make_dense(layer: nn.Module, policy: Policy) -> None:
    if is_conv1d(layer):
        from gemcut.models.quantizing.conv1d import DenseConv1D  # it imports transformers

        layer.__class__ = DenseConv1D
    else:
        layer.__class__ = DenseLinear
    assert isinstance(layer, Routed)
    layer.set_policy(policy)
