"""The order of precedence. The first rule that applies, and that nothing stands against, wins."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache

from gemcut.availability import device_table
from gemcut.errors import ArgumentError
from gemcut.routing import methods
from gemcut.routing.crossovers import W4A8_ROWS, W8A16_INPUTS, W8A16_ROWS, decode_rows, expanding_rows
from gemcut.routing.devices import CPU, DENSE_GEMM, Device
from gemcut.routing.methods import Method, Objection, Problem
from gemcut.routing.policy import Policy

MANY_ROWS = max(decode_rows(False), decode_rows(True), W8A16_ROWS) + 1  # too many for the decode kernel
REFUSED = "none"  # the route of a layer that raises when it is called
FP8_ACTIVATIONS = 'activations="fp8"'  # as messages name the argument

_NVFP4_LEVERS = {
    "qkvz": "qkvz",
    "q_proj": "attn_q",
    "k_proj": "attn_kv",
    "v_proj": "attn_kv",
    "o_proj": "attn_o",
    "ssm_out": "ssm_out",
}


@dataclass(frozen=True)
class Route:
    kernel: str
    reason: str
    slow: bool
    passed_over: tuple[tuple[str, str], ...]  # kernel, and what stood against it
    method: Method | None = None  # None where the framework does the work
    options: tuple[tuple[str, bool], ...] = ()  # keyword arguments for the method's call
    unhonoured: tuple[str, ...] = ()  # a message for each lever that asked for something else
    caution: str | None = None  # what makes the best route that there is slow; strict mode accepts it


@dataclass(frozen=True)
class Rule:
    # Whether it applies. Where that is because of a lever, the lever's name.
    condition: Callable[[Problem, Policy], bool | str]
    choices: tuple[Method, ...] | str  # the first that can run is taken; a name if the framework does it
    reason: str
    objections: tuple[Objection, ...] = ()
    slow: bool = False  # a fallback: it warns, and strict mode refuses it

    @property
    def kernel(self) -> str:
        return self.choices if isinstance(self.choices, str) else self.choices[0].name


def row_class(rows: int) -> int:
    """The fewest rows that every rule treats like these."""
    return rows if rows < MANY_ROWS else max(MANY_ROWS, 1 << rows.bit_length() - 1)


def _takes(method: Method, problem: Problem) -> bool:
    return problem.format in method.formats


def wants_nvfp4(problem: Problem, policy: Policy) -> bool | str:
    """Whether the levers ask for this layer's activations in NVFP4."""
    own = _NVFP4_LEVERS.get(policy.role.projection or "", "gemm")
    for lever in (own, "gemm") if own != "ssm_out" else (own,):
        if _takes(methods.CUTLASS_NVFP4[0], problem) and getattr(policy.dispatch, f"cutlass_nvfp4_{lever}"):
            return f"GEMCUT_CUTLASS_NVFP4_{lever.upper()}"
    return False


def _wants_cutlass(problem: Problem, policy: Policy) -> bool | str:
    lever = (policy.dispatch.cutlass_gemm and "GEMCUT_CUTLASS_GEMM") or _invariance(policy)
    return _takes(methods.CUTLASS_DENSE[0], problem) and lever


def _wants_cublaslt_fp8(problem: Problem, policy: Policy) -> bool | str:
    return _takes(methods.CUBLASLT_FP8, problem) and (
        (policy.dispatch.cublas_fp8 and "GEMCUT_CUBLAS_FP8") or _scope(policy)
    )


def _wants_cublaslt(problem: Problem, policy: Policy) -> bool | str:
    return _takes(methods.CUBLASLT_DENSE, problem) and _scope(policy)


def _wants_invariance(problem: Problem, policy: Policy) -> bool | str:
    return _quantized(problem, policy) and _invariance(policy)


def _pins(variant: int) -> Callable[[Problem, Policy], bool | str]:
    return lambda problem, policy: (
        problem.format in methods.FOUR_BIT
        and policy.dispatch.w4a16_variant == variant
        and f"GEMCUT_W4A16_VARIANT=v{variant}"
    )


def _scope(policy: Policy) -> bool | str:
    family = policy.role.family
    return family is not None and getattr(policy.dispatch.cublas, family) and f"GEMCUT_CUBLAS_GEMM={family}"


def _invariance(policy: Policy) -> bool | str:
    return policy.dispatch.batch_invariant and "GEMCUT_BATCH_INVARIANT"


def _wants_single_scale(problem: Problem, policy: Policy) -> bool | str:
    return _fp8_prefill(problem, policy) and (
        not policy.dispatch.fp8_blockscaled_prefill and "GEMCUT_FP8_SINGLE_SCALE"
    )


def _wants_w4a8(problem: Problem, policy: Policy) -> bool | str:
    is_large = problem.rows >= W4A8_ROWS and problem.k > W8A16_INPUTS
    return policy.activations == "fp8" and _takes(methods.W4A8, problem) and is_large and FP8_ACTIVATIONS


def _fp8_prefill(problem: Problem, policy: Policy) -> bool:
    return _takes(methods.W8A8, problem) and problem.rows > W8A16_ROWS


def _quantized(problem: Problem, policy: Policy) -> bool:
    return problem.format != methods.DENSE


def _varies(problem: Problem, device: Device, policy: Policy) -> str | None:
    return "batch-invariant mode leaves it out" if policy.dispatch.batch_invariant else None


def _few_rows(problem: Problem, device: Device, policy: Policy) -> str | None:
    limit = decode_rows(hopper=methods.WGMMA.unavailable(device, policy.absent) is None)
    return None if problem.rows <= limit else f"there are more than {limit} rows"


def _too_few_to_expand(problem: Problem, device: Device, policy: Policy) -> str | None:
    assert device.capability is not None
    if lack := device.why_not(DENSE_GEMM):
        return lack
    if (rates := device_table().with_capability(device.capability).rates) is None:
        return "this GPU's rates are not known"
    rows = expanding_rows(rates)
    return None if problem.rows >= rows else f"by such a GPU's published rates it pays from {rows:,} rows"


def _few_inputs(problem: Problem, device: Device, policy: Policy) -> str | None:
    return (
        f"with {W8A16_INPUTS} inputs or fewer it saves too little time" if problem.k <= W8A16_INPUTS else None
    )


_FP8_INPUTS = f"more than {W8A16_ROWS} rows, so activations become FP8"
_EXPANDS_FOR_MANY = "so many rows that expanding the weights for one call costs less than a dense GEMM saves"
_DECODE, _TILED, _WGMMA, _W8A8 = (methods.DECODE,), (methods.TILED,), (methods.WGMMA,), (methods.W8A8,)

LEVER_RULES = (
    Rule(wants_nvfp4, methods.CUTLASS_NVFP4, "activations become NVFP4 too (W4A4)", (_varies,)),
    Rule(_wants_cutlass, methods.CUTLASS_DENSE, "CUTLASS's 16-bit GEMM"),
    Rule(_wants_cublaslt_fp8, (methods.CUBLASLT_FP8,), "cuBLASLt, with activations in FP8 too", (_varies,)),
    Rule(_wants_cublaslt, (methods.CUBLASLT_DENSE,), "cuBLASLt's 16-bit GEMM", (_varies,)),
    Rule(_pins(1), _DECODE, "pinned at every row count", (_varies,)),
    Rule(_pins(2), _TILED, "pinned at every row count"),
    Rule(_pins(3), _WGMMA, "pinned at every row count"),
    Rule(_wants_invariance, _WGMMA + _TILED, "a row's bits do not depend on the other rows"),
    Rule(_wants_single_scale, _W8A8, f"{_FP8_INPUTS}, with one scale a row", (_varies,)),
)
TORCH = Rule(
    lambda problem, policy: problem.format == methods.DENSE, "torch", "no lever moves it off PyTorch's GEMM"
)
# It is no lever, since the engine and the experts keep their own kernels under it.
_W4A8 = Rule(
    _wants_w4a8, (methods.W4A8,), f"{W4A8_ROWS} rows or more, so activations become FP8, with one scale a row"
)
CPU_RULES = (
    TORCH,
    _W4A8,
    Rule(_quantized, "cpu", "no GPU kernel runs here, so an expanded copy is kept for PyTorch's GEMM"),
)
GPU_RULES = (
    TORCH,
    _W4A8,
    Rule(_fp8_prefill, _W8A8, f"{_FP8_INPUTS}, with a scale per 128", (_varies, _few_inputs)),
    Rule(_quantized, _DECODE, "few rows, so reading the packed weights is the whole cost", (_few_rows,)),
    Rule(_quantized, _WGMMA, "unpacks each weight once for many rows, on its way into Hopper's tensor cores"),
    Rule(_quantized, (methods.DEQUANTIZE,), _EXPANDS_FOR_MANY, (_too_few_to_expand,)),
    Rule(_quantized, _TILED, "unpacks each weight once for many rows, on its way into the tensor cores"),
    Rule(_quantized, (methods.DEQUANTIZE,), "expands the weights for one call, then a dense GEMM"),
    Rule(_quantized, _DECODE, "reads the weights again for every 16 rows", slow=True),
    Rule(_quantized, "eager", "expands the weights to float32 in PyTorch on every call", slow=True),
)


@lru_cache(4096)
def route(problem: Problem, device: Device, policy: Policy = Policy()) -> Route:  # noqa: B008 (immutable)
    passed_over: dict[str, str] = {}
    unhonoured = []
    for rule in LEVER_RULES + (CPU_RULES if device == CPU else GPU_RULES):
        if not (lever := rule.condition(problem, policy)):
            continue
        method, objections = _choose(rule, problem, device, policy)
        for name, objection in objections.items():
            passed_over.setdefault(name, objection)
        if method or isinstance(rule.choices, str):
            break
        if isinstance(lever, str):
            unhonoured.append(f"{lever} is not honoured on {device.name}: {[*objections.values()][-1]}")

    kernel, reason, slow = method.name if method else rule.kernel, rule.reason, rule.slow
    passed_over.pop(kernel, None)
    cause = passed_over.get(methods.DEQUANTIZE.name, "the layer is on the CPU")
    if isinstance(lever, str):
        reason += f", as {lever} asks"
    elif policy.impl == "c" and kernel in ("cpu", "eager"):
        kernel, reason, slow = (
            REFUSED,
            f'impl="c" was asked for, but {cause}; mend that, or use impl="auto"',
            True,
        )
    elif slow:
        reason += f", because {cause}"
    unroundable = problem.dtype == "float16" and not problem.fits_float16 and not problem.scales_fold_exactly
    if method is methods.WGMMA and unroundable:
        reason += "; some weights lie outside float16's range, so its tiles are small and bfloat16 is faster"
    caution = None
    if method and problem.dtype == "bfloat16" and (device.capability or (8, 0)) < (8, 0):
        caution = f"{device.name} has no tensor cores for bfloat16, and is several times faster in float16"
        reason += f"; {caution}"
    options = _options(method, policy)
    return Route(
        kernel, reason, slow, tuple(passed_over.items()), method, options, tuple(unhonoured), caution
    )


def is_levered(format: str, policy: Policy) -> bool:
    """Whether a lever asks for something else than the automatic route, for a layer of this format."""
    problem = Problem(format, 1, 1, MANY_ROWS, "bfloat16")
    return any(rule.condition(problem, policy) for rule in LEVER_RULES)


def check_activations(policy: Policy, formats: Iterable[str]) -> None:
    """Refuses FP8 activations where no weight could meet them."""
    if policy.activations and not {*methods.W4A8.formats, *methods.W8A8.formats}.intersection(formats):
        raise ArgumentError(
            f"{FP8_ACTIVATIONS} is for 4-bit weights, and there are none; leave it out, or choose one of "
            f"{', '.join(methods.W4A8.formats)} as the format"
        )


def _choose(
    rule: Rule, problem: Problem, device: Device, policy: Policy
) -> tuple[Method | None, dict[str, str]]:
    """The rule's first method that can run, and what stands against those before it."""
    found: dict[str, list[str]] = {}
    for method in () if isinstance(rule.choices, str) else rule.choices:
        own = (objects(problem, device, policy) for objects in rule.objections)
        objection = method.objection(problem, device, policy) or next(filter(None, own), None)
        if objection is None:
            return method, _joined(found)
        found.setdefault(method.name, []).append(objection)
    return None, _joined(found)


def _joined(found: dict[str, list[str]]) -> dict[str, str]:
    return {name: ", or ".join(dict.fromkeys(objections)) for name, objections in found.items()}


def _options(method: Method | None, policy: Policy) -> tuple[tuple[str, bool], ...]:
    if method is methods.W8A8 and not policy.dispatch.fp8_blockscaled_prefill:
        return (("row_scale", True),)
    if method in (methods.TILED, methods.WGMMA) and policy.dispatch.batch_invariant:
        return (("invariant", True),)
    return ()
