"""CUDA graphs through the driver's own API.

torch.cuda.CUDAGraph puts the process's random generator into a capture mode, in which other threads cannot
use it.
"""

import ctypes
import weakref
from collections.abc import Callable
from ctypes import byref, c_char_p, c_ulonglong, c_void_p
from functools import cache

from gemcut.core.abi import Core
from gemcut.errors import CoreError

_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING: other threads' work on the default stream is no part of a capture
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED: no thread is forbidden to allocate or free meanwhile
_INVALIDATED = 901  # CUDA_ERROR_STREAM_CAPTURE_INVALIDATED


class CaptureInvalidatedError(CoreError):
    """Something that CUDA forbids during a stream capture was done, by this thread or by another."""


class Graph:
    """An instantiated graph."""

    def __init__(self, definition: c_void_p) -> None:
        self._handle = c_void_p()
        _check("cuGraphInstantiateWithFlags", byref(self._handle), definition, c_ulonglong(0))
        weakref.finalize(self, _driver().cuGraphExecDestroy, self._handle).atexit = False

    def launch(self, stream: int) -> None:
        _check("cuGraphLaunch", self._handle, c_void_p(stream))


def new_stream() -> int:
    """A private stream in the current context. It is never destroyed."""
    stream = c_void_p()
    _check("cuStreamCreate", byref(stream), _NON_BLOCKING)
    return stream.value or 0


def build(core: Core, work: Callable[[], None]) -> Graph:
    """A graph of the core's launches in `work`, added as nodes with no stream capture.

    `work` must launch nothing else.
    """
    definition = c_void_p()
    _check("cuGraphCreate", byref(definition), 0)
    try:
        core.record(definition)
        work()
        return Graph(definition)
    finally:
        core.record(None)
        _driver().cuGraphDestroy(definition)


def capture(stream: int, work: Callable[[], None]) -> Graph:
    """Stream-captures `work` into a graph. Meanwhile CUDA lets no thread synchronise the whole device."""
    definition, handle, fault = c_void_p(), c_void_p(stream), None
    _check("cuStreamBeginCapture_v2", handle, _RELAXED)
    try:
        try:
            work()
        except Exception as error:
            fault = error
        finally:
            status = _driver().cuStreamEndCapture(handle, byref(definition))
        if status == _INVALIDATED:
            raise CaptureInvalidatedError(str(fault or "another thread synchronised the GPU")) from fault
        if fault:
            raise fault
        _raise_for(status, "cuStreamEndCapture")
        return Graph(definition)
    finally:
        fault = None  # its traceback holds this frame, and with it the work's tensors
        if definition:
            _driver().cuGraphDestroy(definition)


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _check(function: str, *arguments: object) -> None:
    _raise_for(getattr(_driver(), function)(*arguments), function)


def _raise_for(status: int, function: str) -> None:
    if status:
        text = c_char_p()
        _driver().cuGetErrorString(status, byref(text))
        raise CoreError(f"{function} failed: {(text.value or b'unknown error').decode()}")
