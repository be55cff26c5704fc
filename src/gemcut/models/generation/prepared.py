"""Binds the engine's network to a model's weights, for both `generate` and `Engine`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gemcut.engine import architectures, selfcheck
from gemcut.engine.network import Network
from gemcut.engine.parts import Binding
from gemcut.models.generation import changes, choice
from gemcut.models.quantizing.policies import policy_of
from gemcut.routing import methods
from gemcut.routing.devices import Device


@dataclass
class Prepared:
    """A model's bound network, or why it has none. It is valid while the model's fingerprint is unchanged."""

    fingerprint: list
    modes: tuple  # autocast, determinism and the attention function, which a graph also depends on
    storages: list[Tensor]  # keeps the weights' addresses from being reused
    network: Network | None
    unfused: str | None  # why there is no network
    has_sampler: bool
    is_capturable: bool = False  # whether a trial has captured the model's own forward
    uncaptured: str | None = None  # why that trial failed

    def fits(self, model: Any, modes: tuple) -> bool:
        return modes == self.modes and changes.fingerprint(model) == self.fingerprint


@torch.inference_mode(False)
@torch.no_grad()
def prepare(
    model: Any,
    stock_class: type,
    modes: tuple,
    autocast: torch.dtype | None,
    device: Device,
    obstacle: str | None = None,
) -> Prepared:
    """Binds the engine's network to the model, unless it is not fused or an `obstacle` is known already."""
    place, dtype, network = model.device, autocast or model.dtype, None
    policy = policy_of(model)
    has_sampler = methods.SAMPLE.unavailable(device, policy.absent) is None
    if has_sampler and not device.tested:
        selfcheck.check_sampler(place)
    if (unfused := obstacle or choice.why_not_fused(model, stock_class, dtype, device)) is None:
        network = architectures.read(model)
        if not device.tested:
            selfcheck.check_network(network, place, dtype)
        network.bind(Binding(dtype, place, policy, autocast is not None))
    # After binding, which joins layers such as Q, K and V and so moves their weights.
    fingerprint, storages = changes.fingerprint(model), changes.storages(model)
    return Prepared(fingerprint, modes, storages, network, unfused, has_sampler)
