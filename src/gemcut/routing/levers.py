"""The levers that choose kernels, as a value and as environment variables."""

import logging
import os
import string
from dataclasses import astuple, dataclass, fields
from typing import ClassVar

from gemcut.errors import ArgumentError

_log = logging.getLogger("gemcut.routing")

_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
_EVERY_FAMILY, _NO_FAMILY = ("all", "1", "true"), ("", "off", "0", "false")
_VARIANTS = {"v1": 1, "v2": 2, "v3": 3}


@dataclass(frozen=True)
class CublasScope:
    """The families of layers that go to cuBLASLt."""

    ffn: bool = False
    attn: bool = False
    ssm: bool = False
    head: bool = False

    OFF: ClassVar["CublasScope"]
    ALL: ClassVar["CublasScope"]

    def __post_init__(self) -> None:
        _check_types(self)

    def any(self) -> bool:
        return any(astuple(self))


def _check_types(levers: "CublasScope | GemmDispatch") -> None:
    for field in fields(levers):
        value, kind = getattr(levers, field.name), type(field.default)
        if type(value) is not kind:
            raise ArgumentError(f"`{field.name}` must be of type {kind.__name__}, not {value!r:.80}")


CublasScope.OFF, CublasScope.ALL = CublasScope(), CublasScope(True, True, True, True)
FAMILIES = tuple(field.name for field in fields(CublasScope))


def parse_cublas_scope(raw: str | None) -> tuple[CublasScope, list[str]]:
    """The union of a comma-separated list, and the tokens that mean nothing."""
    if not isinstance(raw, str | None):
        raise ArgumentError(f"a cuBLAS scope is text such as 'ffn,attn', or None, not {raw!r:.80}")
    tokens = [token.strip().translate(_LOWER) for token in (raw or "").split(",")]
    everything = any(token in _EVERY_FAMILY for token in tokens)
    unknown = [token for token in tokens if token not in (*FAMILIES, *_EVERY_FAMILY, *_NO_FAMILY)]
    return CublasScope(*(everything or family in tokens for family in FAMILIES)), unknown


@dataclass(frozen=True, kw_only=True)
class GemmDispatch:
    """Every lever. A model resolves it once, and its layers carry it. See docs/reference/environment.md."""

    fp8_blockscaled_prefill: bool = True
    cublas: CublasScope = CublasScope.OFF
    cublas_fp8: bool = False
    cutlass_gemm: bool = False
    cutlass_nvfp4_gemm: bool = False
    cutlass_nvfp4_qkvz: bool = False
    cutlass_nvfp4_attn_q: bool = False
    cutlass_nvfp4_attn_kv: bool = False
    cutlass_nvfp4_attn_o: bool = False
    cutlass_nvfp4_ssm_out: bool = False
    w4a16_variant: int = 0
    batch_invariant: bool = False

    def __post_init__(self) -> None:
        _check_types(self)
        if self.w4a16_variant not in (0, *_VARIANTS.values()):
            raise ArgumentError(f"`w4a16_variant` is 1, 2, 3 or 0 for automatic, not {self.w4a16_variant}")

    @classmethod
    def defaults(cls) -> "GemmDispatch":
        return cls()

    @classmethod
    def from_env(cls) -> "GemmDispatch":
        """Reads the `GEMCUT_*` variables as they are now."""

        def on(name: str) -> bool:
            return os.environ.get(f"GEMCUT_{name}") == "1"

        nvfp4 = on("CUTLASS_NVFP4_GEMM")
        return cls(
            fp8_blockscaled_prefill=not on("FP8_SINGLE_SCALE"),
            cublas=_scope_from_env(),
            cublas_fp8=on("CUBLAS_FP8"),
            cutlass_gemm=on("CUTLASS_GEMM"),
            cutlass_nvfp4_gemm=nvfp4,
            cutlass_nvfp4_qkvz=nvfp4 or on("CUTLASS_NVFP4_QKVZ"),
            cutlass_nvfp4_attn_q=nvfp4 or on("CUTLASS_NVFP4_ATTN_Q"),
            cutlass_nvfp4_attn_kv=nvfp4 or on("CUTLASS_NVFP4_ATTN_KV"),
            cutlass_nvfp4_attn_o=nvfp4 or on("CUTLASS_NVFP4_ATTN_O"),
            cutlass_nvfp4_ssm_out=on("CUTLASS_NVFP4_SSM_OUT"),
            w4a16_variant=_VARIANTS.get(os.environ.get("GEMCUT_W4A16_VARIANT", ""), 0),
            batch_invariant=on("BATCH_INVARIANT"),
        )

    def cutlass_nvfp4_attn_qkv(self, label: str) -> bool:
        if label == "q_proj":
            return self.cutlass_nvfp4_attn_q
        return self.cutlass_nvfp4_attn_kv if label in ("k_proj", "v_proj") else self.cutlass_nvfp4_gemm


def _scope_from_env() -> CublasScope:
    raw = os.environ.get("GEMCUT_CUBLAS_GEMM")
    scope, unknown = parse_cublas_scope(raw)
    if unknown:
        _log.warning(
            "GEMCUT_CUBLAS_GEMM=%r has the unknown tokens %s, which are ignored; it takes a comma-separated "
            "list of ffn, attn, ssm and head, or all (1, true), or off (0, false)",
            raw,
            unknown,
        )
    if raw is not None:
        arms = " ".join(f"{family}={getattr(scope, family)}" for family in FAMILIES)
        _log.info("GEMCUT_CUBLAS_GEMM=%r: %s%s", raw, arms, "" if scope.any() else " (no arm enabled)")
    return scope
