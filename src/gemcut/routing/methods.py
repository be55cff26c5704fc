"""Each way to multiply on a GPU: the kernels that it launches, and what it cannot take.

Nothing here says which GPUs a kernel runs on. That is read from its source.
"""

from collections.abc import Callable
from dataclasses import dataclass

from gemcut import availability
from gemcut.availability import Kernel, Pattern
from gemcut.routing.devices import (
    CORE,
    CUBLASLT,
    CUBLASLT_BLOCK_SCALES,
    CUTLASS,
    Device,
    kernels_on,
    why_absent,
)
from gemcut.routing.policy import Policy

DENSE = "dense"  # as a format: a plain weight
FOUR_BIT = ("int4", "nvfp4", "mxfp4", "nf4")
PACKED = (*FOUR_BIT, "fp8", "int8")  # the formats in kernels/formats/all.cuh


@dataclass(frozen=True)
class Problem:
    format: str  # "dense" for a plain weight
    n: int
    k: int
    rows: int
    dtype: str  # of the activations
    fits_float16: bool = True  # whether a float16 copy would keep the weights
    block_scales: bool = False  # whether the weight's scales change along K
    scales_fold_exactly: bool = False  # whether code times scale is exact in 16 bits
    needs_float16_range: bool = False  # whether the format's float16 kernels need `fits_float16`


Objection = Callable[[Problem, Device, Policy], str | None]


@dataclass(frozen=True)
class Method:
    name: str  # as users see it. Several methods share one if they do the same on different GPUs
    call: str  # what a backend calls it
    needs: availability.Rule
    limits: tuple[Objection, ...] = ()
    formats: tuple[str, ...] = ()  # of the weights that it multiplies by, if it is a matmul

    def unavailable(self, device: Device, absent: tuple[tuple[Kernel, str], ...] = ()) -> str | None:
        """Why it cannot run on this device, whatever the layer."""
        if device.capability is None:
            return f"{device.name} is not a CUDA GPU"
        found = kernels_on(device, self.needs, absent)
        reasons = [why_absent(absence, device) for absence in found.absent.values()]
        return next(filter(None, [*reasons, *map(device.why_not, found.caps)]), None)

    def objection(self, problem: Problem, device: Device, policy: Policy) -> str | None:
        if policy.impl == "eager":
            return 'impl="eager" was asked for'
        if self.formats and problem.format not in self.formats:
            return f"it has no kernel for {problem.format}"
        if device.capability and problem.dtype not in ("bfloat16", "float16"):
            return f"the kernels take bfloat16 or float16 activations, not {problem.dtype}; cast the model"
        limits = (limit(problem, device, policy) for limit in self.limits)
        return self.unavailable(device, policy.absent) or next(filter(None, limits), None)


def _expandable(problem: Problem, device: Device, policy: Policy) -> str | None:
    if problem.dtype == "float16" and not problem.fits_float16:
        return "some weights lie outside float16's range; use bfloat16"
    return None


def _in_range(problem: Problem, device: Device, policy: Policy) -> str | None:
    return _expandable(problem, device, policy) if problem.needs_float16_range else None


def _unpacks_to_float16(problem: Problem, device: Device, policy: Policy) -> str | None:
    """W4A8 makes its E4M3 weights by way of float16, whatever the activations' type."""
    too_wide = problem.needs_float16_range and not problem.fits_float16
    return "some weights lie outside float16's range" if too_wide else None


def _aligned(problem: Problem, device: Device, policy: Policy) -> str | None:
    return "it needs inputs and outputs in multiples of 8" if problem.n % 8 or problem.k % 8 else None


def _cublaslt_dense(problem: Problem, device: Device, policy: Policy) -> str | None:
    assert device.capability is not None
    too_old = problem.dtype == "bfloat16" and device.capability < (8, 0)
    return "cuBLASLt needs sm_80 or later for bfloat16" if too_old else None


def _cublaslt_fp8(problem: Problem, device: Device, policy: Policy) -> str | None:
    assert device.capability is not None
    if device.capability < (8, 9):
        return "cuBLASLt needs sm_89 or later for FP8"
    if problem.block_scales and device.capability != (9, 0):
        return "cuBLASLt takes FP8 block scales on sm_90 only"
    return device.why_not(CUBLASLT_BLOCK_SCALES) if problem.block_scales else None


def _method(
    name: str,
    call: str,
    formats: tuple[str, ...],
    kernels: str,
    *limits: Objection,
    caps: tuple[str, ...] = (CORE,),
    x: str = "16-bit",
) -> Method:
    """`kernels` lists module.function, the main one first. `x` is what the activations are multiplied as."""
    listed = tuple(Kernel(*kernel.split(".")) for kernel in kernels.split())
    return Method(name, call, availability.Rule(listed, (Pattern("linear", input=x),), caps), limits, formats)


_QUANTIZE_ROWS = "quantize_rows.quantize_rows_kernel"
_NVFP4_OPERANDS = "nvfp4_operands.nvfp4_quantize_kernel nvfp4_operands.nvfp4_rows_kernel"

DECODE = _method("decode", "decode", PACKED, "decode.decode_kernel", _in_range)
TILED = _method("tiled", "tiled", PACKED, "tiled.tiled_kernel tiled.add_up_kernel", _in_range)
WGMMA = _method("wgmma", "wgmma", PACKED, "wgmma.wgmma_kernel", _in_range)
W8A8 = _method("w8a8", "w8a8", ("fp8",), f"w8a8.w8a8_kernel {_QUANTIZE_ROWS}", x="fp8")
W4A8 = _method("w4a8", "w4a8", FOUR_BIT, f"w4a8.w4a8_kernel {_QUANTIZE_ROWS}", _unpacks_to_float16, x="fp8")
DEQUANTIZE = _method(
    "dequantize+cublas", "dequantize_and_multiply", PACKED, "dequantize.dequantize_kernel", _expandable
)
CUBLASLT_DENSE = _method("cublaslt", "cublaslt", (DENSE,), "", _cublaslt_dense, caps=(CUBLASLT,))
CUBLASLT_FP8 = _method(
    "cublaslt-fp8",
    "cublaslt_fp8",
    ("fp8",),
    f"fp8_rows.fp8_rows_kernel {_QUANTIZE_ROWS}",
    _cublaslt_fp8,
    caps=(CORE, CUBLASLT),
    x="fp8",
)
CUTLASS_DENSE = tuple(
    _method(
        "cutlass",
        f"cutlass_{sm}",
        (DENSE,),
        f"dense_{sm}.cutlass_dense_{sm}_kernel",
        _aligned,
        caps=(CORE, CUTLASS),
    )
    for sm in ("sm90", "sm80")
)
CUTLASS_NVFP4 = tuple(
    _method(
        "cutlass-nvfp4",
        f"cutlass_nvfp4_{sm}",
        ("nvfp4",),
        f"nvfp4_{sm}.cutlass_nvfp4_{sm}_kernel {_NVFP4_OPERANDS}",
        caps=(CORE, CUTLASS),
        x="nvfp4",
    )
    for sm in ("sm100", "sm120")
)
CORE_MATMULS = DECODE, TILED, WGMMA, W8A8, W4A8  # they launch nothing of torch's or of a vendor's
METHODS = (*CORE_MATMULS, DEQUANTIZE, CUBLASLT_DENSE, CUBLASLT_FP8, *CUTLASS_DENSE, *CUTLASS_NVFP4)
# What the engine launches beside the matmuls.
FUSED_STEP = _method(
    "attention",
    "attend",
    (),
    "attention.attention_kernel append.append_kernel prefill.prefill_kernel "
    "between.add_and_normalize_kernel between.gate_kernel lora.lora_down_kernel lora.lora_up_kernel",
)
DECODE_PLAIN = _method("decode-plain", "decode_plain", (DENSE,), "plain.plain_kernel")
PREFILL = _method("prefill", "prefill", (), "prefill.prefill_kernel")
PREFILL_WGMMA = _method("prefill_wgmma", "prefill_wgmma", (), "prefill_wgmma.prefill_wgmma_kernel")
SAMPLE = _method("sample", "sample", (), "sample.sample_kernel")
# For the architectures that have such layers.
_STEPS = "step", "convolve", "couple", "scan", "norm"
RECURRENT = _method(
    "recurrent",
    "recurrent_step",
    (),
    " ".join(f"recurrent_{step}.recurrent_{step}_kernel" for step in _STEPS),
)
LATENT = _method(
    "latent",
    "latent_attend",
    (),
    "latent_attend.latent_attend_kernel latent_attend.latent_merge_kernel latent_append.latent_append_kernel "
    "latent_project.latent_absorb_kernel latent_project.latent_expand_kernel",
)
JUNCTION = _method("junction", "join", (), "junction.junction_kernel")
SQUARED_RELU = _method("squared-relu", "squared_relu", (), "between.squared_relu_kernel")
# For a mixture of experts.
_SORTING = "sort.sort_kernel combine.combine_kernel"
BY_TOKEN = _method("by-token", "by_token", PACKED, "by_token.by_token_kernel", _in_range)
GROUPED = _method("grouped", "grouped", PACKED, f"grouped.grouped_kernel {_SORTING}", _in_range)
GROUPED_WGMMA = _method(
    "grouped-wgmma", "grouped_wgmma", PACKED, f"grouped_wgmma.grouped_wgmma_kernel {_SORTING}", _in_range
)
GROUPED_W8A8 = _method(
    "grouped-w8a8",
    "grouped_w8a8",
    ("fp8",),
    f"grouped_w8a8.grouped_w8a8_kernel {_SORTING} {_QUANTIZE_ROWS}",
    x="fp8",
)
GROUPED_W4A8 = _method(
    "grouped-w4a8",
    "grouped_w4a8",
    FOUR_BIT,
    f"grouped_w4a8.grouped_w4a8_kernel {_SORTING} {_QUANTIZE_ROWS}",
    _unpacks_to_float16,
    x="fp8",
)
EXPERT_METHODS = BY_TOKEN, GROUPED_W8A8, GROUPED_W4A8, GROUPED_WGMMA, GROUPED
ROUTER = _method("router", "route", (), "router.logits_kernel router.choose_kernel")
