"""Leaving the process usable when memory runs out, or Ctrl-C is pressed."""

import gc
import signal
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def freeing_on_failure(remedy: str) -> Iterator[None]:
    """Frees what the calls inside were holding, which a notebook would keep with its last traceback."""
    try:
        yield
    except (torch.OutOfMemoryError, KeyboardInterrupt) as error:
        traceback.clear_frames(error.__traceback__)
        gc.collect()
        torch.cuda.empty_cache()
        if isinstance(error, torch.OutOfMemoryError):
            error.add_note(f"gemcut has freed what this call took. {remedy}")
        raise


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds Ctrl-C back until the end of a short block that must not be left half done."""
    if threading.current_thread() is not threading.main_thread() or not callable(
        signal.getsignal(signal.SIGINT)
    ):
        yield
        return
    pressed = []
    handler = signal.signal(signal.SIGINT, lambda *how: pressed.append(how))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if pressed:
            signal.raise_signal(signal.SIGINT)
