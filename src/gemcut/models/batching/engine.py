"""`gemcut.Engine`."""

import threading
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from typing import Any

import torch

from gemcut.engine.continuous import Counts
from gemcut.engine.options import number
from gemcut.engine.request import Completion, Cursor, Request
from gemcut.errors import ArgumentError
from gemcut.models import arguments
from gemcut.models.batching import opening
from gemcut.models.batching.requests import RequestMaker
from gemcut.models.generation.switch import unwrapped
from gemcut.models.parallel.sharding import rank_count
from gemcut.models.progress import track
from gemcut.models.recovery import freeing_on_failure

MOST_DRAFT_TOKENS = 64


@dataclass
class Stats(Counts):
    running: int = 0
    waiting: int = 0
    cache_tokens: int = 0  # that the cache has room for
    cache_usage: float = 0.0  # the share of its pages or recurrent states that running requests hold


class Engine:
    """Runs many requests at once, by continuous batching. Any thread may call any method.

    Args:
        model: A causal language model of transformers. Call `reset` after changing it.
        kv_cache: "fp8" halves the cache's size, at some cost in accuracy.
        tokenizer: For prompts that are texts or chats, and for `text`, `stop` and `json_schema`.
        context: The most tokens in a prompt and its answer together. By default the model's.
        cache_tokens: The cache's size. By default what most of the GPU's free memory holds.
        max_sequences: The most requests that run at once. Others wait.
        prompt_lookup_num_tokens: Speculate on so many tokens, copied from earlier in the text.
        assistant_model: Speculate with this smaller model, which has the same tokenizer.
        num_assistant_tokens: How many tokens it drafts at a time.
    """

    def __init__(
        self,
        model: Any,
        kv_cache: str | None = None,
        *,
        tokenizer: Any = None,
        context: int | None = None,
        cache_tokens: int | None = None,
        max_sequences: int = 512,
        prompt_lookup_num_tokens: int | None = None,
        assistant_model: Any = None,
        num_assistant_tokens: int = 4,
    ) -> None:
        self._model = _language_model(model)
        arguments.check_tokenizer(tokenizer)
        if kv_cache not in (None, "fp8"):
            raise ArgumentError(f'`kv_cache` must be None or "fp8", not {kv_cache!r:.80}')
        name, drafts = "prompt_lookup_num_tokens", prompt_lookup_num_tokens or 0
        if assistant_model is not None:
            assistant_model = _language_model(assistant_model)
            if drafts or assistant_model.device != self._model.device:
                raise ArgumentError(
                    "an assistant_model must be on the model's device, and takes the place of prompt lookup"
                )
            name, drafts = "num_assistant_tokens", number("num_assistant_tokens", num_assistant_tokens)
        self._settings = opening.Settings(
            kv_cache == "fp8",
            None if context is None else number("context", context, least=2),
            None if cache_tokens is None else number("cache_tokens", cache_tokens),
            number("max_sequences", max_sequences),
            number(name, drafts, least=0, most=MOST_DRAFT_TOKENS),
            assistant_model,
        )
        self._counts, self._lock = Counts(), threading.RLock()
        # `add` and `cancel` only append to these queues, so that they never wait for a running step.
        self._added: deque[Request] = deque()
        self._cancelled: deque[Request] = deque()
        self._requests: dict[int, Request] = {}  # by their answers' ids, until a step has reported their end
        self._maker = RequestMaker(self._model, tokenizer)
        self._stream: torch.cuda.Stream | None = None
        self._opened: opening.Opened | None = None
        self._open()

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its answer can have together."""
        return self._context

    @freeing_on_failure("Give the engine a smaller cache_tokens or max_sequences.")
    def generate(
        self, prompts: Iterable[Any], *, n: int | Sequence[int] = 1, progress: bool = True, **options: Any
    ) -> list[Completion]:
        """Answers all the prompts, and returns the answers in their order, with `n` in a row for each.

        Each option is one value, or a list with one for each prompt. docs/reference/engine.md lists them.
        """
        with self._lock:
            if self._opened and self._versions != self._read_versions():
                self.reset()
        requests = self._maker.make_all(prompts, options | {"n": n}, self._open().context)
        answers = [request.answer for request in requests]
        try:
            self._submit(requests)
            self._finish(answers, progress)
        finally:
            self._cancel(answers)
        if failed := [answer.error for answer in answers if answer.error]:
            warnings.warn(
                f'{len(failed)} of {len(answers)} answers have the finish_reason "error": {failed[0]}',
                RuntimeWarning,
                stacklevel=3,
            )
        return answers

    def add(self, prompt: Any, **options: Any) -> Completion:
        """Queues one request, and returns its answer, which grows with each `step`."""
        self._submit(requests := self._maker.make(prompt, 1, options, self._open().context))
        return requests[0].answer

    def step(self) -> list[Completion]:
        """Runs one step, and returns the answers that have grown or finished.

        After an exception the requests are still there, and go on from the tokens that they had.
        """
        with self._working():
            if self._opened is None and not self._added:
                return []
            pipeline = self._open().pipeline
            self._apply_queues()
            answers = [request.answer for request in pipeline.step()]
            for answer in answers:
                if answer.finish_reason:
                    self._requests.pop(id(answer), None)
            return answers

    def stream(self, prompt: Any, **options: Any) -> Iterator[Completion]:
        """Yields the pieces of an answer, and runs steps meanwhile. Leaving early cancels the request.

        `prompt` may also be an answer from `add`.
        """
        if isinstance(prompt, Completion):
            if options or not (prompt.finish_reason or id(prompt) in self._requests):
                raise ArgumentError(
                    "an answer is streamed without options, from the engine that it was added to"
                )
            return self._pieces([], prompt)
        requests = self._maker.make(prompt, 1, options, self._open().context)
        return self._pieces(requests, requests[0].answer)

    def cancel(self, answer: Completion) -> None:
        """Ends a request and frees its pages: at once, or at the next step if another thread is in one."""
        if not isinstance(answer, Completion):
            raise ArgumentError(f"`cancel` takes what `add` returned, not {answer!r:.80}")
        self._cancel([answer])

    def stats(self) -> Stats:
        stats = Stats(**asdict(self._counts), waiting=len(self._added))
        if opened := self._opened:
            scheduler = opened.pipeline.scheduler
            stats.running, stats.waiting = len(scheduler.running), stats.waiting + len(scheduler.waiting)
            stats.cache_tokens = opening.cache_tokens(scheduler.cache)
            pools = [pool for pool in (*scheduler.cache.pools, scheduler.cache.slots) if pool.users]
            stats.cache_usage = max(1 - pool.available / len(pool.users) for pool in pools)
        return stats

    def reset(self) -> None:
        """Takes the model's present weights and adapters, and forgets the cached prefixes.

        Unfinished requests go on from the tokens that they have.
        """
        with self._working():
            if self._opened and self._opened.is_current():
                self._opened.pipeline.restart()
                self._opened.refresh()
                self._versions = self._read_versions()
            elif self._opened:
                self._opened.pipeline.restart()
                self._added.extendleft(reversed(self._opened.pipeline.requests))
                self._free()
                self._open()

    def close(self) -> None:
        """Cancels every request, and frees the KV cache and the graphs.

        The next request allocates them again.
        """
        with self._working():
            self._cancelled.extend(list(self._requests.values()))
            self._apply_queues()
            self._requests.clear()
            self._free()

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open(self) -> opening.Opened:
        if opened := self._opened:
            return opened
        with self._lock:
            if self._opened is None:
                model = self._model
                self._stream = (
                    torch.cuda.current_stream(model.device) if model.device.type == "cuda" else None
                )
                with self._working():
                    opened = opening.open_pipeline(model, self._settings, self._counts)
                self._context, self._versions = opened.context.tokens, self._read_versions()
                self._maker.read_model()
                self._opened = opened
            return self._opened

    def _free(self) -> None:
        if self._stream:
            self._stream.synchronize()  # a graph may still be running
        self._opened = None
        torch.cuda.empty_cache()

    @contextmanager
    def _working(self) -> Iterator[None]:
        """Takes the lock and switches to the engine's CUDA stream, which first waits for the caller's."""
        with self._lock, torch.inference_mode(False), torch.no_grad():
            if (stream := self._stream) and (callers := torch.cuda.current_stream(stream.device)) != stream:
                stream.wait_stream(callers)
            with torch.cuda.stream(stream) if stream else nullcontext():
                yield

    def _submit(self, requests: list[Request]) -> None:
        self._requests.update({id(request.answer): request for request in requests})
        self._added.extend(requests)

    def _cancel(self, answers: list[Completion]) -> None:
        found = (self._requests.get(id(answer)) for answer in answers if not answer.finish_reason)
        self._cancelled.extend([request for request in found if request])
        if self._cancelled and self._lock.acquire(blocking=False):
            try:
                self._apply_queues()
            finally:
                self._lock.release()

    def _apply_queues(self) -> None:
        """Hands the queued additions and cancellations to the pipeline. The caller holds the lock."""
        cancelled = [self._cancelled.popleft() for _ in range(len(self._cancelled))]
        if opened := self._opened:
            while self._added:
                opened.pipeline.add(self._added.popleft(), opened.context.tokens)
        for request in cancelled:
            if opened:
                opened.pipeline.cancel(request)
            if request.answer.finish_reason is None:  # it never reached the pipeline
                request.finish("cancelled")

    def _finish(self, answers: list[Completion], progress: bool) -> None:
        """Runs steps until all the answers have finished. The progress bar counts finished answers."""
        left = {id(answer): answer for answer in answers}
        counts = range(len(answers) - 1, -1, -1)
        for count in track(counts, "Generating") if progress else counts:
            while len(left) > count:
                for answer in self.step():
                    if answer.finish_reason:
                        left.pop(id(answer), None)
                # Another thread's step may have finished some, and only that thread was told.
                while left and (first := next(iter(left.values()))).finish_reason:
                    del left[id(first)]

    def _pieces(self, requests: list[Request], answer: Completion) -> Iterator[Completion]:
        cursor = Cursor(answer)
        try:
            self._submit(requests)
            while not cursor.is_done:
                if piece := cursor.read():
                    yield piece
                else:
                    self.step()
        finally:
            self._cancel([answer])

    def _read_versions(self) -> list[tuple]:
        """Each parameter's address and version counter, which show cheaply that an optimiser has run."""
        tensors = self._model.parameters()
        return [(tensor.data_ptr(), tensor.is_inference() or tensor._version) for tensor in tensors]


def _language_model(model: Any) -> Any:
    model = unwrapped(model)
    if not arguments.is_causal_lm(model):
        raise ArgumentError(
            f"{type(model).__name__} is not a causal language model of transformers; pass one"
        )
    if rank_count(model) > 1:
        raise ArgumentError("Engine runs in one process, and this model is sharded; load it without tp_plan")
    return model
