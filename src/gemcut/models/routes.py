"""Gives a model's layers their policy, and says what their routes mean for the decoding loop."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from gemcut.availability import TableError, kernel_sources, kernels_in, parse_model
from gemcut.backend.torch.dense import DENSE, DenseLinear, Routed
from gemcut.backend.torch.linear import Linear
from gemcut.backend.torch.routes import device_for
from gemcut.models.experts import Experts
from gemcut.models.layers import is_conv1d, is_linear, survey
from gemcut.routing import methods
from gemcut.routing.devices import Device
from gemcut.routing.policy import Policy
from gemcut.routing.rules import FUSED_ROWS, REFUSED, is_levered

DECLARATIONS = "MODEL.toml"
MAX_DECLARATION_BYTES = 1 << 20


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
    """For a model whose layers are all new. `dense` is as for `route_plain`."""
    route_packed(root, policy)
    route_plain(root, policy, dense)


def route_packed(root: nn.Module, policy: Policy) -> None:
    for module in root.modules():
        if isinstance(module, Linear):
            module.set_policy(policy.for_layer(module.name))


def route_plain(root: nn.Module, policy: Policy, dense: Iterable[str] = ()) -> None:
    """Makes dense layers, in place, of those named in `dense` and of any other that a lever selects."""
    named = set(dense)
    for name, reason in survey(root, head=True, skip=()).items():
        layer, own = root.get_submodule(name), policy.for_layer(name)
        if reason or not is_linear(layer):
            continue
        if name in named or is_levered(DENSE, own) or isinstance(layer, Routed):
            _make_dense(layer, own)


def _make_dense(layer: nn.Module, policy: Policy) -> None:
    if is_conv1d(layer):
        from gemcut.models.conv1d import DenseConv1D  # it imports transformers

        layer.__class__ = DenseConv1D
    else:
        layer.__class__ = DenseLinear
    assert isinstance(layer, Routed)
    layer.set_policy(policy)


def loop_obstacles(
    model: nn.Module, rows: int, dtype: torch.dtype, elsewhere: Device | None
) -> tuple[str | None, str | None]:
    """What the routes have against any CUDA graph, and what they have against the fused step.

    That step calls the decode kernel itself, for every layer but the head.
    """
    # On a GPU that is here, a trial run shows this.
    if elsewhere and any(isinstance(module, Experts) for module in model.modules()):
        return "each block reads its router's choice back from the GPU", None
    kinds = {layer.description: layer for layer in model.modules() if isinstance(layer, Linear)}
    unfused = None
    for layer in kinds.values():
        policy = layer.policy
        device = elsewhere or device_for(layer.codes.device, policy)
        if layer.matmul.route(rows, dtype, device).kernel in ("eager", REFUSED):
            return "some layers run on no kernel of gemcut's", None
        if unfused or policy.role.family == "head":
            continue
        # Up to FUSED_ROWS only a lever counts against it, and those show at one row.
        route = layer.matmul.route(1 if rows <= FUSED_ROWS else rows, dtype, device)
        if route.method is not methods.DECODE:
            objection = dict(route.passed_over).get(
                "decode", f"{layer.name} runs {route.kernel}: {route.reason}"
            )
            unfused = f"the decode kernel is passed over ({objection})"
        elif cause := methods.ATTENTION.unavailable(device, policy.absent):
            unfused = f"the attention kernel is passed over ({cause})"
    return None, unfused
