"""Leaving the process usable when memory runs out, or Ctrl-C is pressed."""

import gc
import traceback
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def freeing_on_failure(remedy: str, *also: type[BaseException]) -> Callable[[Function], Function]:
    """A decorator that frees a call's tensors when it runs out of GPU memory, or raises one of `also`.

    A traceback keeps its frames' variables alive, and a notebook keeps its last traceback. So the traceback
    is dropped, and its text goes into a note on the exception, with the `remedy`.
    """

    faults: tuple[type[BaseException], ...] = (torch.OutOfMemoryError, *also)

    def decorate(function: Any) -> Any:
        @wraps(function)
        def freeing(*args: Any, **kwargs: Any) -> Any:
            try:
                return function(*args, **kwargs)
            except faults as error:
                frames = "".join(traceback.format_tb(error.__traceback__))
                advice = remedy if isinstance(error, torch.OutOfMemoryError) else ""
                error.add_note(f"It came from:\n{frames}gemcut has freed what this call took. {advice}")
                error.__traceback__ = error.__context__ = None
                gc.collect()
                torch.cuda.empty_cache()
                raise

        return freeing

    return decorate
