"""A device as the router sees it: its compute capability, its core and its libraries."""

from dataclasses import dataclass, replace
from functools import cache

from gemcut import availability
from gemcut.availability import Absence, Kernel, device_table, kernel_class, kernel_sources

# What a kernel may need besides the GPU's instructions.
CORE, CUTLASS, CUBLASLT, CUBLASLT_BLOCK_SCALES = "core", "cutlass", "cublaslt", "cublaslt-block-scales"
DENSE_GEMM = "dense-gemm"  # the framework's own, on a weight that the core has expanded


@dataclass(frozen=True)
class Device:
    name: str
    capability: tuple[int, int] | None = None  # None if it is no CUDA GPU
    no_core: str | None = None  # why the core cannot run on this GPU
    tested: bool = True
    cls: str | None = None  # of the code that it runs, if that may not be a release core's
    lacks: tuple[tuple[str, str], ...] = ()  # a library, and why
    memory: tuple[int, ...] = ()  # bytes, of each size that it comes in

    def why_not(self, need: str) -> str | None:
        return self.no_core if need == CORE else dict(self.lacks).get(need)


CPU = Device("CPU")


def named_gpu(name: str) -> Device:
    """A GPU that need not be here, such as "a100", "RTX 4090" or "8.7", with a release core."""
    gpu = device_table().device(name)
    memory = tuple(size * 10**9 for size in gpu.memory_gb)
    return Device(gpu.name, gpu.compute_capability, tested=gpu.tested, memory=memory)


def present_gpu(
    name: str, capability: tuple[int, int], code: int | str, archs: tuple[str, ...] = ()
) -> Device:
    """A GPU that is here.

    Args:
        code: The architecture of the code that the core runs on it, such as 90, or why there is no core.
        archs: The core's machine code, such as "100f", where its manifest is known.
    """
    gpu = device_table().with_capability(capability)
    if isinstance(code, str):
        return Device(name, capability, no_core=code, tested=gpu.tested)
    # The driver's number does not tell sm_90a from PTX for compute_90, which later GPUs run.
    same_generation = code // 10 == capability[0]
    fitting = [f"{code}a"] * (divmod(code, 10) == capability) + [f"{code}f"] * same_generation
    arch = next((arch for arch in fitting if arch in (archs or ("90a",))), code)
    return Device(name, capability, tested=gpu.tested, cls=f"sm_{arch}")


@cache
def kernels_on(
    device: Device, rule: availability.Rule, absent: tuple[tuple[Kernel, str], ...] = ()
) -> availability.Availability:
    """Which of a rule's kernels this GPU can run, given what a model declares absent."""
    assert device.capability is not None
    table = device_table()
    gpu = table.with_capability(device.capability)
    sources = replace(kernel_sources(), expected_absent=dict(absent))
    return availability.availability(gpu, kernel_class(device.cls or gpu.cls), sources, [rule], table.guards)


def why_absent(absence: Absence, device: Device) -> str:
    """In terms of GPUs, where the cause is an instruction."""
    if not isinstance(absence, availability.CompiledOut | availability.NotNative):
        return absence.describe()
    table = device_table()
    if device.capability and absence.requires in table.with_capability(device.capability).native:
        return f"the core runs {device.cls} code here, in which {absence.describe()}; build it for this GPU"
    return f"it needs {absence.requires} ({table.holders(absence.requires)})"
