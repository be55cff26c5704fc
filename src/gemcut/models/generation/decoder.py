"""One model's fast loop, and what it keeps between calls."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from gemcut.backend.routes import warn_once
from gemcut.backend.torch.dispatch import device_for
from gemcut.engine.graphs import Graphs
from gemcut.engine.parts import Unsupported
from gemcut.engine.runner import Runner
from gemcut.models.generation import changes, choice, loop, obstacles
from gemcut.models.generation.call import Call, check_no_restart, read_prompt
from gemcut.models.generation.choice import Loop
from gemcut.models.generation.engine_client import FusedDecoding
from gemcut.models.generation.forward import ForwardDecoding, ForwardRunner, try_capture
from gemcut.models.generation.prepared import Prepared, prepare
from gemcut.models.generation.sampling import Chooser
from gemcut.models.generation.speculation import Drafting, SpeculativeDecoding
from gemcut.models.generation.trainers import Wrapping, unwrap_forward
from gemcut.models.parallel.sharding import rank_count
from gemcut.models.quantizing.policies import policy_of
from gemcut.routing.devices import Device

ATTRIBUTE = "_gemcut_decoder"  # of the model
BUSY = Loop("stock", "another call is using the fast loop")
_NOT_ON_ONE_GPU = Loop("stock", "the model is not on one GPU")


class _Review(NamedTuple):
    """The latest choice of loop, which is reused while the model and torch's modes are unchanged."""

    snapshot: changes.Snapshot
    modes: tuple
    wrapping: Wrapping
    loop: Loop


class Decoder:
    def __init__(self, stock_class: type) -> None:
        self.stock_class = stock_class
        self.last: Loop | None = None  # of the latest call
        self._lock = threading.Lock()
        self._review: _Review | None = None
        self._prepared: Prepared | None = None
        self._graphs: Graphs | None = None
        self._runner: Runner | ForwardRunner | None = None
        self._assistants: WeakKeyDictionary[Any, Decoder] = WeakKeyDictionary()
        self._wants_release = False

    def __reduce__(self) -> tuple:
        return Decoder, (self.stock_class,)  # a copy of the model starts afresh

    @contextmanager
    def claim(self) -> Iterator[bool]:
        """Yields whether the caller got the lock.

        Non-blocking, since a logits processor may call `generate`.
        """
        free = self._lock.acquire(blocking=False)
        try:
            yield free
        finally:
            if free:
                if self._wants_release:
                    self._graphs = self._runner = None
                    self._assistants.clear()
                    self._wants_release = False
                self._lock.release()

    def release(self) -> None:
        """Frees the graphs and their memory, now or when the call under way ends."""
        self._wants_release = True
        with self.claim():
            pass

    def drop_stale(self, model: Any) -> None:
        """Drops references to weights that the model no longer has, without waiting for the next call."""
        with self.claim() as free:
            if free and self._review and not self._review.snapshot.holds(model):
                self._review = None
            if (
                free
                and not self._review
                and self._prepared
                and changes.fingerprint(model) != self._prepared.fingerprint
            ):
                self._prepared, self._wants_release = None, True

    def predict(self, model: Any, device: Device) -> Loop:
        """The loop that the model would take on this device, which need not be present."""
        dtype = choice.autocast_dtype(model) or model.dtype
        return (
            _sharded(model)
            or choice.stock_loop(model, self.stock_class, dtype, device)
            or choice.fast_loop(model, choice.why_not_fused(model, self.stock_class, dtype, device))
        )

    def choose(self, model: Any) -> Loop:
        """Chooses the loop for the model's own device, and prepares it."""
        place = model.device
        autocast = choice.autocast_dtype(model, place.type)
        modes = autocast, torch.are_deterministic_algorithms_enabled(), obstacles.attention_functions(model)
        wrapping, last = unwrap_forward(model), self._review
        if last and (last.modes, last.wrapping) == (modes, wrapping) and last.snapshot.holds(model):
            return last.loop
        self._review = last = None  # it holds weights that may be about to be replaced
        chosen = self._choose_afresh(model, modes, autocast)
        self._review = _Review(changes.Snapshot(model, ATTRIBUTE), modes, wrapping, chosen)
        return chosen

    def serve(self, model: Any, call: Call, drafting: Drafting | None = None) -> Any:
        """Runs the call and returns what `_sample` would, or None if the stock loop must run it."""
        with self.claim() as free:
            if not on_gpu(model):
                return self.decline(model, _NOT_ON_ONE_GPU.reason)
            try:
                with _on_device(model):
                    chosen = self.choose(model) if free else BUSY
                    if chosen.kind == "stock":
                        return self.decline(model, chosen.reason)
                    return self._generate(model, call.with_cache(model), chosen, drafting)
            except torch.OutOfMemoryError:
                self._wants_release = True
                raise
            finally:
                # A step may still be running, and the next call may be on another stream.
                if free and model.device.type == "cuda":
                    torch.cuda.current_stream(model.device).synchronize()

    def decline(self, model: Any, reason: str) -> None:
        self.last = Loop("stock", reason)
        if on_gpu(model):
            warn_once(f"generate() takes the stock loop, which is several times slower: {reason}")

    def _generate(self, model: Any, call: Call, chosen: Loop, drafting: Drafting | None) -> Any:
        assert self._prepared is not None
        try:
            decoding = self._start(model, call, drafting)
        except Unsupported as reason:
            return self.decline(model, str(reason))
        self.last = chosen
        try:
            logits = decoding.prefill()
        except torch.OutOfMemoryError:
            # The engine copies a caller's cache into its pages, and the stock loop needs no room for a copy.
            if not (isinstance(decoding, FusedDecoding) and decoding.continues_cache):
                raise
            logits = None
        if logits is None:
            self._wants_release = True
            return self.decline(model, "there is no memory for a copy of the call's cache")
        if isinstance(decoding, SpeculativeDecoding):
            call = call._replace(streamer=decoding)
        return loop.generate(call, decoding, logits, Chooser(call, self._prepared.has_sampler))

    def _start(self, model: Any, call: Call, drafting: Drafting | None) -> loop.Decoding:
        assert self._prepared is not None
        prompt = read_prompt(call, model)
        check_no_restart(call, prompt, model, self._prepared.network is not None)
        runner = self._ready_runner(model)
        if not isinstance(runner, Runner):
            if drafting:
                _warn_of_no_drafts(f"the model is not fused: {self._prepared.unfused}")
            return ForwardDecoding(model, runner, call, prompt)
        if drafting:
            small = None if drafting.assistant is None else self._assistant_runner(model, drafting.assistant)
            if small or drafting.assistant is None:
                return SpeculativeDecoding(runner, call, prompt, drafting, small)
        return FusedDecoding(runner, call, prompt)

    def _ready_runner(self, model: Any) -> Runner | ForwardRunner:
        assert self._prepared is not None
        graphs, network = self._graphs_on(model.device), self._prepared.network
        graphs.try_again()
        if self._runner is None:
            graphs.clear()
            self._runner = Runner(network, graphs) if network else ForwardRunner(model, graphs)
        return self._runner

    def _assistant_runner(self, model: Any, assistant: Any) -> Runner | None:
        """The draft model's runner. It gets a decoder of its own, since the user's may be absent or busy."""
        if assistant.device != model.device:
            _warn_of_no_drafts("the assistant_model is on another device")
            return None
        if (decoder := self._assistants.get(assistant)) is None:
            decoder = self._assistants[assistant] = Decoder(stock_class_of(assistant))
        if (chosen := decoder.choose(assistant)).kind != "fused":
            _warn_of_no_drafts(f"the assistant_model is not fused ({chosen.reason})")
            return None
        runner = decoder._ready_runner(assistant)
        assert isinstance(runner, Runner)
        return runner

    def _choose_afresh(self, model: Any, modes: tuple, autocast: torch.dtype | None) -> Loop:
        if self._prepared and not self._prepared.fits(model, modes):
            self._prepared = self._runner = None
        if sharded := _sharded(model):
            return sharded
        places = {tensor.device for tensor in (*model.parameters(), *model.buffers())}
        if len(places) > 1 or not on_gpu(model):
            return _NOT_ON_ONE_GPU
        dtype, device = autocast or model.dtype, device_for(model.device, policy_of(model))
        if stock := choice.stock_loop(model, self.stock_class, dtype, device):
            return stock

        with _on_device(model):
            prepared = self._prepared = self._prepared or prepare(
                model, self.stock_class, modes, autocast, device
            )
            chosen = choice.fast_loop(model, prepared.unfused)
            if chosen.kind == "graph" and not (prepared.is_capturable or prepared.uncaptured):
                try:
                    try_capture(model, self._graphs_on(model.device))
                    prepared.is_capturable = True
                except Unsupported as reason:
                    prepared.uncaptured = str(reason)
        return Loop("stock", prepared.uncaptured) if prepared.uncaptured else chosen

    def _graphs_on(self, device: torch.device) -> Graphs:
        if self._graphs is None or self._graphs.device != device:
            self._graphs, self._runner = Graphs(device), None
        return self._graphs


def stock_class_of(model: Any) -> type:
    return getattr(vars(model).get(ATTRIBUTE), "stock_class", type(model))


def _warn_of_no_drafts(reason: str) -> None:
    """The call stays in the fast loop, which even without drafts beats transformers' assisted decoding."""
    warn_once(f"generate() does without speculation, since {reason}")


def on_gpu(model: Any) -> bool:
    return model.device.type == "cuda"


def _sharded(model: Any) -> Loop | None:
    count = rank_count(model)
    return Loop("stock", f"it is sharded over {count} processes") if count > 1 else None


def _on_device(model: Any) -> torch.cuda.device:
    return torch.cuda.device(model.device if model.device.type == "cuda" else -1)
