"""Puts the fast loop into a transformers model, and takes it out.

transformers looks its loops up on the model's class. So the model gets a subclass of the same name,
whose `_sample` is reached with everything prepared as usual. No other model is touched.
"""

import warnings
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin

from gemcut.engine.parts import Unsupported
from gemcut.errors import ArgumentError
from gemcut.models import compat
from gemcut.models.generation import speculation
from gemcut.models.generation.call import Call
from gemcut.models.generation.choice import Loop
from gemcut.models.generation.decoder import ATTRIBUTE, BUSY, Decoder
from gemcut.models.quantizing.selection import is_peft
from gemcut.models.recovery import freeing_on_failure
from gemcut.routing.devices import Device


def set_fast_generate(model: nn.Module, enabled: bool = True) -> None:
    """Makes `model.generate` decode through CUDA graphs where it can, or always take the stock loop."""
    model = unwrapped(model)
    if not isinstance(model, GenerationMixin):
        raise ArgumentError(f"{type(model).__name__} has no `generate`; pass a transformers language model")
    if decoder := vars(model).pop(ATTRIBUTE, None):
        model.__class__ = decoder.stock_class
    if enabled:
        stock: Any = type(model)
        vars(model)[ATTRIBUTE], model.__class__ = Decoder(stock), _fast_class(stock)
        # Prepared now, so that the first answer does not wait. Preparing also joins layers and so moves their
        # weights, which must happen before the user captures their addresses in a CUDA graph.
        if model.device.type == "cuda":
            loops(model, None)


def release_cache(model: nn.Module) -> None:
    """Frees the CUDA graphs, and any key-value cache, that `generate` keeps for the next call."""
    if not isinstance(model, nn.Module):
        # No error, since release 0.2.0 accepted any object.
        message = f"release_cache takes a model, and frees nothing of a {type(model).__name__}"
        warnings.warn(f"{message}; pass a pipeline's `model`, or call an Engine's `close`", stacklevel=2)
        return
    for module in model.modules():  # it may be inside a wrapper, such as PEFT's or DistributedDataParallel
        if decoder := vars(module).get(ATTRIBUTE):
            decoder.drop_stale(module)
            decoder.release()
            torch.cuda.empty_cache()


def drop_stale(model: nn.Module) -> None:
    """Call it after replacing layers, or the fast loop keeps their old weights alive until its next call."""
    if decoder := vars(model).get(ATTRIBUTE):
        decoder.drop_stale(model)


def loops(model: nn.Module, elsewhere: Device | None) -> tuple[Loop | None, Loop | None]:
    """How `generate` would decode a plain batch, and how the latest call did."""
    model = unwrapped(model)
    if not isinstance(model, GenerationMixin):
        return None, None
    if not (decoder := vars(model).get(ATTRIBUTE)):
        return Loop("stock", "the fast loop is off; gemcut.set_fast_generate(model) turns it on"), None
    if elsewhere:
        return decoder.predict(model, elsewhere), decoder.last
    with decoder.claim() as free:
        return decoder.choose(model) if free else BUSY, decoder.last


def unwrapped(model: Any) -> Any:
    """The model inside a `PeftModel`, whose `generate` is the one that runs."""
    return model.get_base_model() if is_peft(model) and hasattr(model, "get_base_model") else model


@cache
def _fast_class(stock: Any) -> type:
    def sample(
        self: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **inputs: Any,
    ) -> Any:
        call = Call(
            input_ids, logits_processor, stopping_criteria, generation_config, synced_gpus, streamer, inputs
        )
        decoder = vars(self).get(ATTRIBUTE)
        if decoder and (result := decoder.serve(self, call)) is not None:
            return result
        return getattr(stock, compat.SAMPLE)(self, *call[:-1], **inputs)

    @wraps(stock_assisted := getattr(stock, compat.ASSISTED_DECODING))  # transformers reads the signature
    def assisted(
        self: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **inputs: Any,
    ) -> Any:
        extras = {name: inputs.pop(name) for name in speculation.ARGUMENTS if name in inputs}
        call = Call(
            input_ids, logits_processor, stopping_criteria, generation_config, synced_gpus, streamer, inputs
        )
        if decoder := vars(self).get(ATTRIBUTE):
            try:
                if stock_assisted is not getattr(GenerationMixin, compat.ASSISTED_DECODING):
                    raise Unsupported("it has generation code of its own")
                drafting = speculation.read_drafting(call, extras)
            except Unsupported as reason:
                decoder.decline(self, str(reason))
            else:
                drafting = drafting._replace(assistant=unwrapped(drafting.assistant))
                if (result := decoder.serve(self, call, drafting)) is not None:
                    return result
        return stock_assisted(self, *call[:-1], **extras, **inputs)

    @wraps(stock_beam_search := getattr(stock, compat.BEAM_SEARCH))
    def beam_search(self: Any, *args: Any, **kwargs: Any) -> Any:
        if decoder := vars(self).get(ATTRIBUTE):
            decoder.decline(self, "it is a beam search")
        return stock_beam_search(self, *args, **kwargs)

    def _apply(self: Any, *args: Any, **kwargs: Any) -> Any:
        stock._apply(self, *args, **kwargs)
        drop_stale(self)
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
        compat.SAMPLE: sample,
        compat.BEAM_SEARCH: beam_search,
        compat.ASSISTED_DECODING: assisted,
    }
    return type(stock.__name__, (stock,), members)


def _blank_model(stock: type) -> Any:
    """For pickle and deepcopy, which cannot find the subclass by its name."""
    return object.__new__(_fast_class(stock))
