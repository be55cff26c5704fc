"""The nine settings: typed, by ID, and all at once."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields
from enum import IntEnum
from numbers import Integral
from typing import Any

import numpy as np

from gemcut.controls.pytorch import asking_torch, find_torch
from gemcut.controls.switches import SWITCHES
from gemcut.errors import ControlError


class Float32Precision(IntEnum):
    """`ieee` forbids TF32 for float32 inputs. `tf32` allows it, without forcing it."""

    ieee = 0
    tf32 = 1


class SDPBackend(IntEnum):
    """A backend of `scaled_dot_product_attention`. Its value is its setting's ID."""

    flash = 4
    efficient = 5
    math = 6
    cudnn = 7


@dataclass(frozen=True)
class Settings:
    """All nine, in the order of their IDs. The names are `override`'s keywords."""

    matmul_precision: Float32Precision
    conv_precision: Float32Precision
    deterministic: bool
    cudnn_benchmark: bool
    sdp_flash: bool
    sdp_efficient: bool
    sdp_math: bool
    sdp_cudnn: bool
    cudnn_enabled: bool


_NAMES = tuple(field.name for field in fields(Settings))
_MATMUL, _CONV, _DETERMINISTIC, _BENCHMARK, *_, _CUDNN = range(len(_NAMES))


def get_setting(id: int) -> int:
    """The setting with this ID, 0 to 8, as 0 or 1."""
    switch, torch = SWITCHES[_checked_id(id)], find_torch()
    return int(torch is not None and switch.read(torch))


def set_setting(id: int, value: int) -> None:
    """Sets the setting with this ID, 0 to 8, to 0 or 1, and checks that it took."""
    name, on = _NAMES[_checked_id(id)], _checked_value(id, value)
    with asking_torch(f"set {name}") as torch:
        if id == _BENCHMARK and on and get_deterministic():
            raise ControlError("cudnn_benchmark picks kernels by timing them; turn deterministic off first")
        SWITCHES[id].write(torch, on)
    if get_setting(id) != on:
        raise ControlError(
            f"{name} was set to {int(on)}, but PyTorch {torch.__version__} reads {int(not on)}"
        )
    if id == _DETERMINISTIC and on and get_cudnn_benchmark():
        raise ControlError(
            f"deterministic is on, but PyTorch {torch.__version__} has kept cudnn_benchmark on"
        )


def get_matmul_precision() -> Float32Precision:
    return Float32Precision(get_setting(_MATMUL))


def set_matmul_precision(precision: Float32Precision | str) -> None:
    """For PyTorch's float32 matmuls on the GPU, and for `gemcut.blas`."""
    set_setting(_MATMUL, _typed_value(_MATMUL, precision))


def get_conv_precision() -> Float32Precision:
    return Float32Precision(get_setting(_CONV))


def set_conv_precision(precision: Float32Precision | str) -> None:
    """For cuDNN's convolutions, and for its RNNs, which PyTorch needs to be alike."""
    set_setting(_CONV, _typed_value(_CONV, precision))


def get_deterministic() -> bool:
    """True in strict mode only, never in warn-only mode."""
    return bool(get_setting(_DETERMINISTIC))


def set_deterministic(enabled: bool) -> None:
    """While on, an operation with no deterministic form raises. Turning it on clears `cudnn_benchmark`."""
    set_setting(_DETERMINISTIC, enabled)


def get_cudnn_benchmark() -> bool:
    return bool(get_setting(_BENCHMARK))


def set_cudnn_benchmark(enabled: bool) -> None:
    """Cannot be turned on in deterministic mode."""
    set_setting(_BENCHMARK, enabled)


def get_sdp_enabled(backend: SDPBackend | str) -> bool:
    return bool(get_setting(_backend_id(backend)))


def set_sdp_enabled(backend: SDPBackend | str, enabled: bool) -> None:
    """Allows a backend, which may still not take a given call. With all off, attention is what fails."""
    set_setting(_backend_id(backend), enabled)


def get_cudnn_enabled() -> bool:
    return bool(get_setting(_CUDNN))


def set_cudnn_enabled(enabled: bool) -> None:
    set_setting(_CUDNN, enabled)


def snapshot() -> Settings:
    switches = (bool(get_setting(id)) for id in range(_DETERMINISTIC, len(_NAMES)))
    return Settings(get_matmul_precision(), get_conv_precision(), *switches)


@contextmanager
def override(**settings: Float32Precision | str | bool) -> Iterator[Settings]:
    """Sets fields of `Settings` for a `with` block, and restores them when it ends or one is refused."""
    if unknown := sorted(settings.keys() - _NAMES):
        raise ControlError(f"there is no setting called {unknown[0]!r}; choose from {', '.join(_NAMES)}")
    # By ID, so that deterministic mode has changed before cudnn_benchmark asks about it.
    values = {id: _typed_value(id, settings[name]) for id, name in enumerate(_NAMES) if name in settings}
    with ExitStack() as undo:
        for id, value in values.items():
            with asking_torch(f"set {_NAMES[id]}") as torch:
                undo.callback(SWITCHES[id].undo(torch))
            set_setting(id, value)
        yield snapshot()


def _checked_id(id: Any) -> int:
    if isinstance(id, bool) or not isinstance(id, Integral) or not 0 <= int(id) < len(_NAMES):
        raise ControlError(f"a setting's ID is an integer from 0 to {len(_NAMES) - 1}, not {id!r}")
    return int(id)


def _checked_value(id: int, value: Any) -> bool:
    if not isinstance(value, Integral | np.bool_) or value not in (0, 1):
        raise ControlError(f"{_NAMES[id]} takes 0 or 1 (False or True), not {value!r}")
    return bool(value)


def _typed_value(id: int, value: Any) -> bool:
    if id not in (_MATMUL, _CONV):
        return _checked_value(id, value)
    # Not a bool: nothing says whether True is the precise one or the fast one.
    return bool(_member(Float32Precision, value, _NAMES[id]))


def _backend_id(backend: Any) -> int:
    return _member(SDPBackend, backend, "the attention backend")


def _member(kind: type[IntEnum], value: Any, what: str) -> int:
    if isinstance(value, kind):
        return value
    if isinstance(value, str) and value in kind.__members__:
        return kind[value]
    names = ", ".join(map(repr, kind.__members__))
    raise ControlError(f"{what} is a gemcut.controls.{kind.__name__} or its name ({names}), not {value!r}")
