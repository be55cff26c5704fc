"""Puts the fast loop into a transformers model, and takes it out.

transformers looks its loops up on the model's class. So the model gets a subclass of the same name,
whose `_sample` is reached with everything prepared as usual. No other model is touched.
"""

from contextlib import suppress
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin

from gemcut.backend.torch.ops import fused
from gemcut.errors import ArgumentError
from gemcut.models.generation import llama
from gemcut.models.generation.decoder import BUSY, Decoder, Loop, on_gpu
from gemcut.models.generation.loop import Request
from gemcut.models.generation.session import Session, Unsupported
from gemcut.models.quantizing.selection import is_peft
from gemcut.models.recovery import freeing_on_failure
from gemcut.routing.devices import Device

_DECODER = "_gemcut_decoder"


def set_fast_generate(model: nn.Module, enabled: bool = True) -> None:
    """Makes `model.generate` decode through CUDA graphs where it can, or always take the stock loop."""
    model = _unwrapped(model)
    if not isinstance(model, GenerationMixin):
        raise ArgumentError(f"{type(model).__name__} has no `generate`; pass a transformers language model")
    if decoder := vars(model).pop(_DECODER, None):
        model.__class__ = decoder.stock_class
    if enabled:
        stock: Any = type(model)
        vars(model)[_DECODER], model.__class__ = Decoder(stock), _fast_class(stock)
        if on_gpu(model) and len({buffer.device for buffer in model.buffers()}) <= 1:
            _join_layers(model)
            loops(model, 1, None)  # checks the model now, so that the first answer does not wait for that


def release_cache(model: nn.Module) -> None:
    """Frees the key-value cache and the graph that `generate` keeps for the next call."""
    if decoder := vars(_unwrapped(model)).get(_DECODER):
        decoder.session = Session()  # a call that is under way keeps its own
        torch.cuda.empty_cache()


def loops(model: nn.Module, rows: int, elsewhere: Device | None) -> tuple[Loop | None, Loop | None]:
    """How `generate` would decode a plain batch of `rows`, and how the latest call did."""
    model = _unwrapped(model)
    if not isinstance(model, GenerationMixin):
        return None, None
    if not (decoder := vars(model).get(_DECODER)):
        return Loop("stock", "the fast loop is off; gemcut.set_fast_generate(model) turns it on"), None
    with decoder.claim() as free:
        return decoder.choose(model, rows, elsewhere)[0] if free else BUSY, decoder.last


def _unwrapped(model: Any) -> Any:
    """The model inside a `PeftModel`, whose `generate` is the one that runs."""
    return model.get_base_model() if is_peft(model) and hasattr(model, "get_base_model") else model


def _join_layers(model: Any) -> None:
    """Now rather than at the first call, when someone's own graph may know where the weights were."""
    with suppress(Unsupported):
        for block in llama.read(model).blocks:
            fused.join(block.qkv), fused.join(block.gate_up)
            torch.cuda.empty_cache()  # the freed parts are too small to hold the next whole


@cache
def _fast_class(stock: Any) -> type:
    def _sample(
        self: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **inputs: Any,
    ) -> Any:
        request = Request(
            input_ids, logits_processor, stopping_criteria, generation_config, synced_gpus, streamer, inputs
        )
        decoder = vars(self).get(_DECODER)
        if decoder and (result := decoder.serve(self, request)) is not None:
            return result
        return stock._sample(self, *request[:-1], **inputs)

    def stock_only(name: str, reason: str) -> Any:
        @wraps(getattr(stock, name))  # transformers reads the signature
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            if decoder := vars(self).get(_DECODER):
                decoder.decline(self, reason)
            return getattr(stock, name)(self, *args, **kwargs)

        return method

    def _apply(self: Any, *args: Any, **kwargs: Any) -> Any:
        stock._apply(self, *args, **kwargs)
        if decoder := vars(self).get(_DECODER):
            decoder.notice_changes(self)  # or it would keep moved weights alive
        return self

    def __reduce_ex__(self: Any, protocol: int) -> tuple:
        return _blank_model, (stock,), self.__getstate__()

    members = {
        "__module__": stock.__module__,
        "__qualname__": stock.__qualname__,
        "__doc__": stock.__doc__,
        "__reduce_ex__": __reduce_ex__,
        "generate": freeing_on_failure("Try a smaller batch or fewer tokens.")(stock.generate),
        "_apply": _apply,
        "_sample": _sample,
        "_beam_search": stock_only("_beam_search", "it is a beam search"),
        "_assisted_decoding": stock_only("_assisted_decoding", "it is assisted decoding"),
    }
    return type(stock.__name__, (stock,), members)


def _blank_model(stock: type) -> Any:
    """For pickle and deepcopy, which cannot find the subclass by its name."""
    return object.__new__(_fast_class(stock))
