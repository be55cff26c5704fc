"""CUDA graphs by key, which share one memory pool and are recorded without disturbing other threads."""

import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import torch
from torch.nn.functional import linear

from gemcut.backend.routes import warn_once
from gemcut.backend.torch.binding import bound_core
from gemcut.backend.torch.ops.native import current_stream
from gemcut.core import graphs as driver
from gemcut.interrupts import uninterrupted

TRIES = 3  # to record one graph, within one call


class _MemoryPool:
    """A private pool of torch's allocator, so that no other tensor reuses the memory that a graph writes.

    It is what torch.cuda.MemPool wraps, whose destructor aborts if another thread is using a pool.
    """

    def __init__(self, index: int) -> None:
        self._names = index, torch.cuda.graph_pool_handle()
        torch._C._cuda_beginAllocateCurrentThreadToPool(*self._names)  # creates it, with one reference
        torch._C._cuda_endAllocateToPool(*self._names)
        weakref.finalize(self, torch._C._cuda_releasePool, *self._names).atexit = False

    @contextmanager
    def in_use(self) -> Iterator[None]:
        torch._C._cuda_beginAllocateCurrentThreadToPool(*self._names)
        try:
            yield
        finally:
            torch._C._cuda_endAllocateToPool(*self._names)
            torch._C._cuda_releasePool(*self._names)


class _Recorder:
    """A CUDA stream to record on, which is reused by one `Graphs` after another.

    torch keeps a cuBLAS workspace for each stream, and frees them all when someone asks, as torch.compile
    does. A graph would then write to memory that is someone else's. So this stream's come from a pool that is
    never freed.
    """

    idle: defaultdict[int, list["_Recorder"]] = defaultdict(list)  # noqa: RUF012 (by GPU, for the process)

    def __init__(self, device: torch.device) -> None:
        torch.cuda.current_stream(device).query()  # gives this thread the context that the driver needs
        self.stream = torch.cuda.ExternalStream(driver.new_stream(), device)
        self._workspaces = _MemoryPool(device.index)

    def allocate_workspaces(self) -> None:
        with self._workspaces.in_use():
            x = torch.zeros(16, 16, dtype=torch.float16, device=self.stream.device)
            linear(x, x), linear(x, x, x[0])  # cuBLAS and cuBLASLt


class Graphs:
    """The graphs share memory, so they must run one at a time. On the CPU the work is simply done."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._graphs: dict[Hashable, driver.Graph] = {}
        self._failures: Counter[Hashable] = Counter()
        self._tools: tuple[_Recorder, _MemoryPool] | None = None

    def run(
        self, key: Hashable, work: Callable[[], None], is_own: Callable[[], bool], is_warm: bool = False
    ) -> None:
        """Does `work`, by its graph if it has one. Otherwise it gets one for the next time.

        Args:
            work: Reads and writes only tensors that outlive the graph, and those that it allocates itself.
            is_own: Whether it launches only gemcut's kernels. Then the graph is built without stream capture.
            is_warm: Whether those kernels need no first run. Then the new graph does the work this time too,
                which spares the host a second pass through it.
        """
        if graph := self._graphs.get(key):
            return graph.launch(current_stream(self.device.index))
        if self.device.type != "cuda" or self._failures[key] >= TRIES:
            return work()
        if not ((builds := is_own()) and is_warm):
            work()  # which also lets libraries set themselves up, as they cannot while being recorded
            self._add(key, work, builds)
        elif graph := self._add(key, work, builds):
            graph.launch(current_stream(self.device.index))
        else:
            work()

    def _add(self, key: Hashable, work: Callable[[], None], is_own: bool) -> driver.Graph | None:
        try:
            graph = self._graphs[key] = self.record(work, is_own)
            return graph
        except RuntimeError as error:
            cause, is_full = f"{error!s:.150}", isinstance(error, torch.OutOfMemoryError)
        self._failures[key] += 1
        if is_full:
            torch.cuda.empty_cache()  # the allocator cannot do that itself while a pool is in use
        if self._failures[key] == TRIES:
            warn_once(f"a step could not be recorded as a CUDA graph, and so runs slower: {cause}")
        return None

    def record(self, work: Callable[[], None], is_own: bool) -> driver.Graph:
        with uninterrupted():  # a recording that is left open would swallow all later work
            recorder, pool = self._tools = self._tools or self._take_tools()
            stream, caller = recorder.stream, torch.cuda.current_stream(self.device)
            stream.wait_stream(caller)
            try:
                with torch.cuda.stream(stream):
                    if not is_own:
                        recorder.allocate_workspaces()
                    with pool.in_use():
                        if is_own:
                            return driver.build(bound_core(), work)
                        return driver.capture(stream.cuda_stream, work)
            finally:
                caller.wait_stream(stream)

    def try_again(self) -> None:
        """Forgets the failures to record, whose cause may have passed."""
        self._failures.clear()

    def clear(self) -> None:
        """Drops the graphs, and keeps their memory for the next."""
        self._graphs.clear()

    def _take_tools(self) -> tuple[_Recorder, _MemoryPool]:
        idle = _Recorder.idle[self.device.index]
        try:
            recorder = idle.pop()
        except IndexError:
            recorder = _Recorder(self.device)
        weakref.finalize(self, idle.append, recorder)
        return recorder, _MemoryPool(self.device.index)
