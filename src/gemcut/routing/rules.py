"""The table of rules. The first one that nothing stands against wins."""

from collections.abc import Callable
from dataclasses import dataclass

from gemcut.routing.devices import CPU, Device

# The decode kernel reads the weights again for every 16 rows. Up to here that beats expanding them.
DECODE_ROWS = {"int4": 96, "nvfp4": 96, "fp8": 64}
MANY_ROWS = max(DECODE_ROWS.values()) + 1  # no rule tells larger counts apart


@dataclass(frozen=True)
class Problem:
    format: str
    n: int
    k: int
    rows: int
    dtype: str  # of the activations
    fits_float16: bool = True  # whether a float16 copy would keep the weights


@dataclass(frozen=True)
class Route:
    kernel: str
    reason: str
    slow: bool
    passed_over: tuple[tuple[str, str], ...]  # kernel, and what stood against it


Objection = Callable[[Problem, Device], str | None]


@dataclass(frozen=True)
class Rule:
    kernel: str
    reason: str
    objections: tuple[Objection, ...]
    slow: bool = False  # a fallback: it warns, and strict mode refuses it


def _on_cpu(problem: Problem, device: Device) -> str | None:
    return None if device == CPU else "the layer is not on the CPU"


def _native(problem: Problem, device: Device) -> str | None:
    if device.capability is None:
        return f"{device.name} is not a CUDA GPU"
    if problem.dtype == "float32":
        return "the kernels take bfloat16 or float16, and the activations are float32; cast the model"
    return device.no_core


def _ampere(problem: Problem, device: Device) -> str | None:
    return None if device.capability and device.capability >= (8, 0) else "it needs sm_80 or later"


def _few_rows(problem: Problem, device: Device) -> str | None:
    limit = DECODE_ROWS[problem.format]
    return None if problem.rows <= limit else f"there are more than {limit} rows"


def _expandable(problem: Problem, device: Device) -> str | None:
    if problem.dtype == "float16" and not problem.fits_float16:
        return "some weights lie outside float16's range; use bfloat16"
    return None


RULES = (
    Rule("cpu", "no GPU kernel runs here, so an expanded copy is kept for PyTorch's GEMM", (_on_cpu,)),
    Rule(
        "decode", "few rows, so reading the packed weights is the whole cost", (_native, _ampere, _few_rows)
    ),
    Rule("dequantize+cublas", "expands the weights for one call, then a dense GEMM", (_native, _expandable)),
    Rule("decode", "reads the weights again for every 16 rows", (_native, _ampere), slow=True),
    Rule("eager", "expands the weights to float32 in PyTorch on every call", (), slow=True),
)


def route(problem: Problem, device: Device) -> Route:
    passed_over: dict[str, str] = {}
    for rule in RULES:
        objection = next(filter(None, (objects(problem, device) for objects in rule.objections)), None)
        if objection is None:
            reason = rule.reason
            if rule.slow:
                reason += f", because {list(passed_over.values())[-1]}"
            passed_over.pop(rule.kernel, None)
            return Route(rule.kernel, reason, rule.slow, tuple(passed_over.items()))
        if rule.kernel != "cpu":
            passed_over.setdefault(rule.kernel, objection)
    raise AssertionError("the last rule has no objections")
