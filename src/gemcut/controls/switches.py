"""Where PyTorch keeps each setting: how to read it, write it, and put it back exactly.

TF32 has an old switch (`allow_tf32`) and a new one (`fp32_precision`), and the old getters raise
while the two disagree. Libraries read both, so the writes here keep them in step.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Undo = Callable[[], None]


@dataclass(frozen=True)
class Switch:
    """Each function is given the torch module."""

    read: Callable[[Any], bool]
    write: Callable[[Any, bool], None]
    save: Callable[[Any], Undo] | None = None  # for state that `read` does not show in full

    def undo(self, torch: Any) -> Undo:
        """A function that brings back the present state."""
        if self.save:
            return self.save(torch)
        value = self.read(torch)
        return lambda: self.write(torch, value)


def _old(getter: Callable[[], Any], otherwise: Any) -> Any:
    """Calls one of the old TF32 getters, which raise while the old and the new switch disagree."""
    try:
        return getter()
    except RuntimeError:
        return otherwise


def _own_precision(node: Any, *parents: Any) -> str:
    """The precision that is set on `node` itself, or "none".

    Its getter also shows inherited values, so this flips the parent's and sees whether the node follows.
    """
    value = node.fp32_precision
    if not parents:
        return value
    parent, saved = parents[0], _own_precision(*parents)
    parent.fp32_precision = "tf32" if value == "ieee" else "ieee"
    follows = node.fp32_precision != value
    parent.fp32_precision = saved
    return "none" if follows else value


def _save_precision(node: Any, *parents: Any) -> Undo:
    own, shown = _own_precision(node, *parents), node.fp32_precision

    def undo() -> None:
        node.fp32_precision = own
        if node.fp32_precision == "none":  # cuDNN starts as "inherit, or else tf32", which cannot be written
            node.fp32_precision = shown

    return undo


def _read_matmul(torch: Any) -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def _write_matmul(torch: Any, on: bool) -> None:
    level = _old(torch.get_float32_matmul_precision, None)
    torch.backends.cuda.matmul.allow_tf32 = on
    # That getter raises unless the CPU's matmuls agree, which they do not if its setter has been used.
    if level and not _old(torch.get_float32_matmul_precision, None):
        torch.set_float32_matmul_precision(level if on else "highest")


def _save_matmul(torch: Any) -> Undo:
    backends = torch.backends
    allowed = _old(lambda: backends.cuda.matmul.allow_tf32, not _read_matmul(torch))
    level = _old(torch.get_float32_matmul_precision, "high" if allowed else "highest")
    undo_gpu = _save_precision(backends.cuda.matmul, backends.cudnn, backends)
    undo_cpu = _save_precision(backends.mkldnn.matmul, backends)

    def undo() -> None:
        torch.set_float32_matmul_precision(level)
        undo_gpu()
        undo_cpu()

    return undo


def _read_conv(torch: Any) -> bool:
    return torch.backends.cudnn.conv.fp32_precision == "tf32"


def _write_conv(torch: Any, on: bool) -> None:
    cudnn = torch.backends.cudnn
    cudnn.allow_tf32 = on  # False only means "inherit"
    cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "tf32" if on else "ieee"


def _save_conv(torch: Any) -> Undo:
    cudnn = torch.backends.cudnn
    allowed = _old(lambda: cudnn.allow_tf32, not _read_conv(torch))
    undo_conv, undo_rnn = (_save_precision(node, cudnn, torch.backends) for node in (cudnn.conv, cudnn.rnn))

    def undo() -> None:
        cudnn.allow_tf32 = allowed
        undo_conv()
        undo_rnn()

    return undo


def _read_deterministic(torch: Any) -> bool:
    return (
        torch.are_deterministic_algorithms_enabled()
        and not torch.is_deterministic_algorithms_warn_only_enabled()
    )


def _write_deterministic(torch: Any, on: bool) -> None:
    torch.use_deterministic_algorithms(on, warn_only=False)
    if on:
        torch.backends.cudnn.benchmark = False


def _save_deterministic(torch: Any) -> Undo:
    mode, benchmark = torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()

    def undo() -> None:
        torch.use_deterministic_algorithms(mode, warn_only=warn_only)
        torch.backends.cudnn.benchmark = benchmark

    return undo


def _cudnn(name: str) -> Switch:
    return Switch(
        lambda torch: getattr(torch.backends.cudnn, name),
        lambda torch, on: setattr(torch.backends.cudnn, name, on),
    )


def _attention(name: str) -> Switch:
    return Switch(
        lambda torch: getattr(torch.backends.cuda, f"{name}_sdp_enabled")(),
        lambda torch, on: getattr(torch.backends.cuda, f"enable_{name}_sdp")(on),
    )


SWITCHES = (  # by ID
    Switch(_read_matmul, _write_matmul, _save_matmul),
    Switch(_read_conv, _write_conv, _save_conv),
    Switch(_read_deterministic, _write_deterministic, _save_deterministic),
    _cudnn("benchmark"),
    *map(_attention, ("flash", "mem_efficient", "math", "cudnn")),
    _cudnn("enabled"),
)
