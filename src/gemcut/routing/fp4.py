"""Which layers a lever sends to W4A4 although their device has no FP4 kernel for them."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial

from gemcut.availability import Kernel, Node, Rule, without_fp4_kernel
from gemcut.routing.devices import Device, kernels_on
from gemcut.routing.methods import METHODS, Problem
from gemcut.routing.policy import Policy
from gemcut.routing.rules import wants_nvfp4


def lacking_fp4(layers: Mapping[str, tuple[str, Policy, Device]]) -> tuple[str, ...]:
    """Takes each layer's format, policy and device by its name, and gives names."""
    circuits: dict[tuple, dict[str, Node]] = defaultdict(dict)
    for name, (format, policy, device) in layers.items():
        x = "nvfp4" if wants_nvfp4(Problem(format, 1, 1, 1, "bfloat16"), policy) else "16-bit"
        circuits[device, policy.absent][name] = Node("linear", format, (x,))
    found: list[str] = []
    for (device, absent), circuit in circuits.items():
        names, nodes = list(circuit), list(circuit.values())
        rules = [method.needs for method in METHODS if not any(map(device.why_not, method.needs.caps))]
        found += [names[i] for i in without_fp4_kernel(nodes, rules, (), partial(_uses_fp4, device, absent))]
    return tuple(found)


def _uses_fp4(device: Device, absent: tuple[tuple[Kernel, str], ...], kernel: Kernel) -> bool | None:
    if device.capability is None or (found := kernels_on(device, Rule((kernel,)), absent)).absent:
        return None
    return found.requires.get(kernel, "").endswith(".fp4_block_scale")
