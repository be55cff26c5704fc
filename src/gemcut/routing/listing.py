"""Every kernel with its requirement, and whether a device runs it."""

from dataclasses import dataclass

from gemcut.availability import Kernel, Rule, device_table, guard_of, kernel_sources, kernels_in
from gemcut.routing.devices import CORE, CPU, Device
from gemcut.routing.methods import DENSE, EXPERT_METHODS, METHODS, Method, Problem
from gemcut.routing.policy import Policy


@dataclass(frozen=True)
class Entry:
    route: str | None  # None for a kernel that only serves others
    kernel: str  # module.function, or the library that has it
    compiled: bool
    requires: str | None  # an instruction kind
    runs: bool
    status: str


def list_kernels(device: Device) -> list[Entry]:
    routes = (*METHODS, *EXPERT_METHODS)
    main = {method.needs.kernels[0] for method in routes if method.needs.kernels}
    found = [
        Kernel(module, name) for module, text in kernel_sources().modules.items() for name in kernels_in(text)
    ]
    others = [kernel for kernel in found if kernel not in main and kernel.function.endswith("_kernel")]
    return [
        *(_entry(method, device) for method in routes),
        *(_entry(Method("", "", Rule((kernel,), (), (CORE,))), device) for kernel in others),
        Entry("cpu", "PyTorch", False, None, True, "runs")
        if device == CPU
        else Entry("eager", "PyTorch", False, None, True, "runs, slowly"),
    ]


def _entry(method: Method, device: Device) -> Entry:
    table, kernel = device_table(), next(iter(method.needs.kernels), None)
    text = kernel_sources().modules.get(kernel.module, "") if kernel else ""
    guard = kernel and guard_of(text, kernel.function, table.guards)
    kind = guard.requires if guard else None
    easiest = Problem(next(iter(method.formats), DENSE), 128, 128, 1, "float16")
    objection = "no GPU" if device == CPU else method.objection(easiest, device, Policy())
    has_no_gpu = kind and not any(gpu.tested and kind in gpu.native for gpu in table.devices)
    if has_no_gpu:
        status = f"{objection or 'runs, after a self-check'}; it has never run on any GPU"
    else:
        status = objection or ("runs" if device.tested else "runs, after a self-check: never run on this GPU")
    name = "cuBLASLt" if kernel is None else ".".join(kernel)
    return Entry(method.name or None, name, kernel is None or bool(text), kind, objection is None, status)
