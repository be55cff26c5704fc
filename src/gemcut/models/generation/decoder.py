"""One model's choice of loop, and what it keeps between calls."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from gemcut.backend.routes import warn_once
from gemcut.models.generation import llama, obstacles
from gemcut.models.generation.forward import ForwardStep, check_capturable
from gemcut.models.generation.fused import FusedModel
from gemcut.models.generation.loop import Request, sample
from gemcut.models.generation.probe import Probe
from gemcut.models.generation.session import MakeStep, Session, Unsupported
from gemcut.models.parallel.sharding import rank_count
from gemcut.models.quantizing.selection import is_peft
from gemcut.routing.crossovers import FUSED_ROWS
from gemcut.routing.devices import Device

_SCALARS = (bool, int, float, str, type(None))
_ADAPTER_SETTINGS = ("_active_adapter", "merged_adapters", "scaling")
_OUTPUT_CACHE = next(
    name for name in obstacles.CACHE_NAMES if name in GenerateDecoderOnlyOutput.__dataclass_fields__
)


@dataclass(frozen=True)
class Loop:
    """How `generate` decodes: "fused" (a graph of fused kernels), "graph" (of the forward) or "stock"."""

    kind: str
    reason: str


FUSED = Loop(
    "fused", "one CUDA graph a token, with five kernels to a block: attention, and `decode` four times"
)
CHAINED = Loop(
    "fused", "one CUDA graph a token, with attention, four matmuls and three small kernels to a block"
)
BUSY = Loop("stock", "another call is using the fast loop")


class Decoder:
    def __init__(self, stock_class: type) -> None:
        self.stock_class = stock_class
        self.last: Loop | None = None  # of the latest call
        self.session = Session()
        self._lock = threading.Lock()
        self._fingerprint: list | None = None
        self._verdicts: dict[str, MakeStep | str] = {}

    def __reduce__(self) -> tuple:
        return Decoder, (self.stock_class,)  # a copy of the model starts afresh

    @contextmanager
    def claim(self) -> Iterator[bool]:
        """Whether the caller now has the decoder to itself. Nobody waits: the other may be its own caller."""
        free = self._lock.acquire(blocking=False)
        try:
            yield free
        finally:
            if free:
                self._lock.release()

    def choose(self, model: Any, rows: int, elsewhere: Device | None = None) -> tuple[Loop, MakeStep | None]:
        """The loop for a plain request. For a GPU that is not here, nothing can be run to confirm it."""
        places = {tensor.device for tensor in (*model.parameters(), *model.buffers())}
        if rank_count(model) > 1:
            return Loop("stock", f"it is sharded over {rank_count(model)} processes"), None
        if elsewhere is None and (len(places) > 1 or not on_gpu(model)):
            return Loop("stock", "the model is not on one GPU"), None
        if obstacle := obstacles.in_model(model, self.stock_class):
            return Loop("stock", obstacle), None

        uncaptured, unfused = obstacles.in_routes(model, rows, model.dtype, elsewhere)
        if uncaptured:
            return Loop("stock", uncaptured), None
        if elsewhere is None:
            self.notice_changes(model)

        fused: MakeStep | str | None = unfused
        if fused is None:
            fused = self._verdict("fused", _fuse, model) if elsewhere is None else _unfusable(model)
        if not isinstance(fused, str):
            return FUSED if rows <= FUSED_ROWS else CHAINED, fused
        forward = self._verdict("forward", _forward, model) if elsewhere is None else None
        if isinstance(forward, str):
            return Loop("stock", forward), None
        return Loop("graph", f"one CUDA graph a token, not fused because {fused}"), forward

    def serve(self, model: Any, request: Request) -> Any:
        """What `_sample` returns, or None if this is a request for the stock loop."""
        with self.claim() as free:
            chosen, make = self.choose(model, len(request.input_ids)) if free else (BUSY, None)
            if make is None:
                return self.decline(model, chosen.reason)
            if obstacle := obstacles.in_request(model, request):
                return self.decline(model, obstacle)
            if (starts := obstacles.left_padding(request)) is None:
                return self.decline(model, "the batch is not padded on the left, or has its own position ids")
            self.last = chosen
            try:
                with _on_device(model):
                    return self._generate(model, request, make, starts)
            except BaseException:
                self.session = Session()  # it may be half built, or be what exhausted the memory
                raise
            finally:
                if starts.is_cuda:  # a step may still be running, and the next call's stream may differ
                    torch.cuda.current_stream(starts.device).synchronize()

    def decline(self, model: Any, reason: str) -> None:
        self.last = Loop("stock", reason)
        if on_gpu(model):
            warn_once(f"generate() takes the stock loop, which is several times slower: {reason}")

    def _generate(self, model: Any, request: Request, make: MakeStep, starts: Tensor) -> Any:
        session, config, (rows, length) = self.session, request.config, request.input_ids.shape
        session.drop_unless_it_fits(make, rows, length, request.limit)
        outputs = model._prefill(request.input_ids, config, request.inputs, is_first_iteration=True)
        session.begin(model, outputs[_OUTPUT_CACHE].layers, starts, length, request.limit)
        result = sample(request, outputs.logits[:, -1], lambda tokens: session.advance(model, tokens))
        if not config.return_dict_in_generate:
            return result["sequences"]
        assert session.state is not None
        text_config = model.config.get_text_config(decoder=True)
        result[_OUTPUT_CACHE] = session.state.stock_cache(text_config, result["sequences"].shape[1] - 1)
        return GenerateDecoderOnlyOutput(**result)

    def _verdict(self, kind: str, check: Callable[[Any], MakeStep], model: Any) -> MakeStep | str:
        if kind not in self._verdicts:
            try:
                with (
                    torch.inference_mode(False),
                    torch.no_grad(),
                    torch.autocast(model.device.type, enabled=False),
                    _on_device(model),
                ):
                    self._verdicts[kind] = check(model)
            except Unsupported as reason:
                self._verdicts[kind] = str(reason)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # an architecture may want other inputs; the stock loop will know
                self._verdicts[kind] = f"a trial run on a few tokens failed ({error!r:.150})"
            self._fingerprint = _fingerprint(model)  # joining layers moves their weights
        return self._verdicts[kind]

    def notice_changes(self, model: Any) -> None:
        if self._verdicts and _fingerprint(model) != self._fingerprint:
            self.session, self._verdicts = Session(), {}


def on_gpu(model: Any) -> bool:
    return model.device.type == "cuda"


def _on_device(model: Any) -> torch.cuda.device:
    return torch.cuda.device(model.device if model.device.type == "cuda" else -1)


def _fingerprint(model: Any) -> list:
    """All that a graph has frozen: which modules there are, their settings, and where their tensors are."""
    found: list = [repr(vars(model.config))]
    for module in model.modules():
        tensors = (*module._parameters.values(), *module._buffers.values())
        found.append((id(module), type(module).forward, id(vars(module).get("matmul"))))
        found.append([(tensor.data_ptr(), tensor.dtype) for tensor in tensors if tensor is not None])
        found.append([value for value in vars(module).values() if type(value) in _SCALARS])
        if is_peft(module):  # which adapters are on, and how strongly
            found.append([repr(vars(module).get(name)) for name in _ADAPTER_SETTINGS])
    return found


def _unfusable(model: Any) -> str | None:
    try:
        llama.read(model)
    except Unsupported as reason:
        return str(reason)
    return None


def _fuse(model: Any) -> MakeStep:
    fused = FusedModel(llama.read(model))
    Probe(model).check(fused)
    return fused


def _forward(model: Any) -> MakeStep:
    check_capturable(model, Probe(model).state)
    return ForwardStep
