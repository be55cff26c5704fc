"""Which kernel each layer of a model runs, and why."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import nn

from gemcut.backend.torch.dense import Routed
from gemcut.backend.torch.dispatch import device_for
from gemcut.backend.torch.experts import Experts
from gemcut.backend.torch.linear import Linear
from gemcut.backend.torch.matmul import Matmul, expanded_dtype
from gemcut.backend.torch.ops import experts as expert_ops
from gemcut.errors import ArgumentError, CoreError, SlowPathError
from gemcut.formats import kind_of
from gemcut.formats.base import dtype_name
from gemcut.models.experts import SeparateExperts
from gemcut.models.experts.adapters import adapter_note
from gemcut.models.explaining.report import Explanation, LayerReport
from gemcut.models.quantizing.selection import Reason, recorded
from gemcut.routing.crossovers import FUSED_ROWS
from gemcut.routing.devices import CPU, Device, named_gpu
from gemcut.routing.fp4 import lacking_fp4
from gemcut.routing.levers import GemmDispatch
from gemcut.routing.policy import Policy
from gemcut.routing.roles import role_of
from gemcut.routing.rules import MANY_ROWS, REFUSED, Route, is_levered

if TYPE_CHECKING:
    from gemcut.models.generation.choice import Loop

__all__ = ["Explanation", "LayerReport", "explain"]

USUAL_TOP_K = 8
SEPARATE = "separate"  # in the place of a kernel, for experts that cannot be stacked


def explain(model: nn.Module, rows: int = 1, gpu: str | None = None) -> Explanation:
    """Says what each layer does with `rows` tokens at once, where it is now or on a GPU such as "a100"."""
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"explain takes a module, not {type(model).__name__}; get one from gemcut.load")
    if not isinstance(rows, int) or rows < 1:
        raise ArgumentError(f"rows is the number of tokens in a call, at least 1, not {rows!r}")
    return explain_on(model, rows, None if gpu is None else named_gpu(gpu))


def explain_on(model: nn.Module, rows: int, elsewhere: Device | None) -> Explanation:
    routed = {name: layer for name, layer in _named(model) if isinstance(layer, Linear | Experts | Routed)}
    places = {name: elsewhere or _device(layer) for name, layer in routed.items()}
    devices = [elsewhere] if elsewhere else list(dict.fromkeys(places.values()))
    layers = tuple(_layers(model, rows, elsewhere))
    asked = {name: (layer.format, layer.policy, places[name]) for name, layer in routed.items()}
    lacking = lacking_fp4(asked)
    notes = tuple(
        _notes(model, devices, {(layer.format, layer.policy) for layer in routed.values()}, lacking)
    )
    loop, last_loop = _loops(model, elsewhere)

    return Explanation(
        " and ".join(device.name for device in devices) or "No quantised layers",
        rows,
        layers,
        sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())),
        (*notes, *_engine_notes(model, loop)),
        loop,
        last_loop,
        memory_bytes=devices[0].memory if len(devices) == 1 else (),
        without_fp4_kernel=lacking,
    )


def require_fast(model: nn.Module, strict: bool = True) -> None:
    """Raises if, at any number of rows, a layer could not run or, when `strict`, would be slow."""
    for rows in (1, MANY_ROWS):
        slow = refused_by_strict(_layers(model, rows, None))
        if refused := next((layer for layer in slow if layer.kernel == REFUSED), None):
            raise CoreError(f"{refused.name} cannot run: {refused.reason}")
        if slow and strict:
            raise SlowPathError(f"{slowness(slow)}. Pass strict=False to accept that")


def refused_by_strict(layers: Iterable[LayerReport]) -> list[LayerReport]:
    """Separate experts pass: each of their layers is packed and has its kernel, and is judged by itself."""
    return [layer for layer in layers if layer.slow and layer.kernel != SEPARATE]


def slowness(slow: list[LayerReport]) -> str:
    others = f" (and {len(slow) - 1} more layers)" if len(slow) > 1 else ""
    return f"{slow[0].name}{others} would be slow: {slow[0].reason}"


def _notes(
    model: nn.Module, devices: list[Device], kinds: set[tuple[str, Policy]], lacking: tuple[str, ...]
) -> Iterator[str]:
    for device in devices:
        if not device.tested:
            yield f"The kernels have never run on {device.name}. Each checks itself before its first use."
    if note := adapter_note(model):
        yield note
    blocks = [module for module in model.modules() if isinstance(module, Experts)]
    gpus = [device for device in devices if device != CPU]
    causes = (expert_ops.why_no_kernel(block.weights, block.dtype, gpu) for gpu in gpus for block in blocks)
    if cause := next(filter(None, causes), None):
        yield f"Experts run one by one, and each block waits for its router, because {cause}."
    if lacking:
        yield f"W4A4 has no FP4 kernel here, so 16-bit inputs are kept in {len(lacking)} of the layers."
    levers = {policy.dispatch for _, policy in kinds} - {GemmDispatch()}
    if levers and not any(is_levered(*kind) for kind in kinds):
        yield "Levers are set, but none of them applies to a layer of this model."
    if any(dispatch.batch_invariant for dispatch in levers):
        yield "Batch-invariant mode covers gemcut's kernels, not attention or the layers that torch runs."


def _engine_notes(model: nn.Module, loop: "Loop | None") -> Iterator[str]:
    if not loop or loop.kind != "fused":
        return
    from gemcut.engine import architectures
    from gemcut.engine.parts import Projection
    from gemcut.models.generation.switch import unwrapped

    if any(
        projection.has_plain_layers for projection in architectures.read(unwrapped(model)).find(Projection)
    ):
        yield f"In the fused loop, plain layers in blocks take decode-plain up to {FUSED_ROWS} rows."


def _loops(model: nn.Module, elsewhere: Device | None) -> "tuple[Loop | None, Loop | None]":
    if not hasattr(model, "generation_config"):  # so that a plain module never waits for transformers
        return None, None
    from gemcut.models.generation.switch import loops

    return loops(model, None if elsewhere == CPU else elsewhere)


def _named(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    return ((name or type(module).__name__, module) for name, module in model.named_modules())


def _device(layer: Linear | Experts | Routed) -> Device:
    if isinstance(layer, Experts):
        return device_for(layer.device, layer.policy)
    return device_for((layer.codes if isinstance(layer, Linear) else layer.weight).device, layer.policy)


def _layers(model: nn.Module, rows: int, elsewhere: Device | None) -> Iterator[LayerReport]:
    for name, module in _named(model):
        if isinstance(module, Linear):
            yield _quantized(name, module.matmul, module.dtype, rows, elsewhere or _device(module))
        elif isinstance(module, Experts):
            yield from _stacked(name, module, rows, _top_k(model), elsewhere or _device(module))
        elif isinstance(module, SeparateExperts):
            reason = f"the experts cannot be stacked, since {module.why_not_stacked()}"
            yield LayerReport(name, "experts", 0, SEPARATE, reason, slow=True, family=role_of(name).family)
        elif isinstance(module, Routed):
            yield _dense(name, module, rows, elsewhere or _device(module))
        elif recorded(module) or isinstance(module, nn.Linear):
            yield _left_alone(name, module)


def _top_k(model: nn.Module) -> int:
    """How many experts a token takes. A bare `Experts` learns that only from a call."""
    config = model.config.get_text_config() if hasattr(model, "config") else None  # type: ignore[operator,union-attr]
    counts = (
        getattr(config, name, None) for name in ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")
    )
    return next((count for count in counts if isinstance(count, int) and count > 0), USUAL_TOP_K)


def _stacked(name: str, experts: Experts, rows: int, top_k: int, device: Device) -> Iterator[LayerReport]:
    """A report for each projection of each expert. With no kernel for the block, they run as dense layers."""
    reports = [_quantized(name, stack.matmul(0), experts.dtype, rows, device) for stack in experts.stacks]
    if (route := expert_ops.route_of(experts.weights, rows, top_k, experts.dtype, device)).method:
        reports = [_routed(name, one.format, one.bytes, route, 0, one.family) for one in reports]
    for expert in range(len(experts)):
        for part, report in zip(experts.names, reports, strict=True):
            yield replace(report, name=f"{name}.{expert}.{part}")


def _quantized(name: str, matmul: Matmul, dtype: torch.dtype, rows: int, device: Device) -> LayerReport:
    packed, layout, route = matmul.packed, matmul.packed.layout, matmul.route(rows, dtype, device)
    copy = layout.n * layout.k * expanded_dtype(layout, dtype).itemsize if route.kernel == "cpu" else 0
    format = kind_of(layout.format).describe(packed)
    return _routed(name, format, packed.nbytes, route, copy, matmul.policy.role.family)


def _dense(name: str, layer: Routed, rows: int, device: Device) -> LayerReport:
    plain, route = _left_alone(name, layer), layer.route(rows, layer.weight.dtype, device)
    report = _routed(name, plain.format, plain.bytes, route, 0, layer.policy.role.family)
    # A weight that should have been packed is slow on any route.
    return replace(report, slow=True, reason=f"{report.reason}; {plain.reason}") if plain.slow else report


def _routed(name: str, format: str, size: int, route: Route, copy: int, family: str | None) -> LayerReport:
    launches = tuple(kernel.function for kernel in route.method.needs.kernels) if route.method else ()
    return LayerReport(
        name, format, size, route.kernel, route.reason, route.slow, route.passed_over, copy, family, launches
    )


def _left_alone(name: str, module: nn.Module) -> LayerReport:
    reason = recorded(module) or Reason("it is not quantised")
    weights = list(module.parameters())
    dtype = dtype_name(weights[0].dtype if weights else torch.get_default_dtype())
    size = sum(weight.nbytes for weight in weights)
    return LayerReport(
        name, dtype, size, "torch", reason.text, not reason.expected, family=role_of(name).family
    )
