"""A layer's routing settings: what its user asked for, and its role in the model."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from gemcut.availability import Kernel
from gemcut.errors import ArgumentError
from gemcut.routing.levers import CublasScope, GemmDispatch
from gemcut.routing.roles import Role, role_of

IMPLEMENTATIONS = ("auto", "c", "eager")


@dataclass(frozen=True)
class Policy:
    dispatch: GemmDispatch = field(default_factory=GemmDispatch)
    impl: str = "auto"
    strict: bool = False
    absent: tuple[tuple[Kernel, str], ...] = ()  # what the model's MODEL.toml declares
    role: Role = field(default_factory=Role)
    activations: str | None = None  # "fp8" asks for W4A8

    @classmethod
    def make(
        cls,
        dispatch: GemmDispatch | None = None,
        impl: str = "auto",
        strict: bool = False,
        activations: str | None = None,
    ) -> "Policy":
        """From a user's arguments. Without `dispatch`, the levers are the environment's."""
        if not isinstance(dispatch, GemmDispatch | None):
            raise ArgumentError(f"`dispatch` must be a gemcut.routing.GemmDispatch, not {dispatch!r:.80}")
        if not isinstance(impl, str) or impl not in IMPLEMENTATIONS:
            raise ArgumentError(f"`impl` must be one of {', '.join(IMPLEMENTATIONS)}, not {impl!r:.80}")
        if not isinstance(activations, str | None) or activations not in (None, "fp8"):
            raise ArgumentError(f'`activations` must be "fp8" or None, not {activations!r:.80}')
        return cls(dispatch or GemmDispatch.from_env(), impl, bool(strict), activations=activations)

    def for_layer(self, name: str) -> "Policy":
        return replace(self, role=role_of(name))

    def as_dict(self) -> dict[str, Any]:
        """Plain values, which is how pickles and exported graphs hold it."""
        return asdict(self) | {"absent": [[*kernel, reason] for kernel, reason in self.absent]}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Policy":
        dispatch = GemmDispatch(
            **values["dispatch"] | {"cublas": CublasScope(**values["dispatch"]["cublas"])}
        )
        absent = tuple((Kernel(module, function), reason) for module, function, reason in values["absent"])
        role, activations = Role(**values["role"]), values.get("activations")  # 0.2.0 saved no such key
        return cls(dispatch, values["impl"], values["strict"], absent, role, activations)
