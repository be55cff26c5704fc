"""Graphs own their memory, leave other threads alone, and give memory back."""

import contextlib
import gc
import threading
import time
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
from generation import MODELS, OUTPUTS, assert_same_logits, build, last_loop, prompt, with_lora
from generation import device as device
from torch.utils._python_dispatch import TorchDispatchMode

import gemcut
from gemcut.core import graphs as driver
from gemcut.engine.graphs import Graphs
from gemcut.engine.parts import mixture, projection
from gemcut.models.generation import decoder, probe
from gemcut.routing import methods
from gemcut.routing.crossovers import FUSED_ROWS
from gemcut.routing.rules import Route

pytestmark = pytest.mark.filterwarnings("ignore::gemcut.SlowPathWarning")
gpu = pytest.mark.gpu
# The three ways to a graph: node by node, the engine by stream capture, and the model's forward by capture.
WAYS = {"built": {}, "captured": {"skip": "down_proj"}, "forward": {"name": "llama-gelu"}}


class TorchKernels(TorchDispatchMode):
    """The operations that engine code asks of torch itself. The ops' references stand for the core."""

    def __init__(self):
        super().__init__()
        self.found = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        in_an_op = any(
            frame.f_globals["__name__"].startswith("gemcut.backend.torch.ops")
            for frame, _ in traceback.walk_stack(None)
        )
        if not (in_an_op or op.is_view or "empty" in op.__name__):
            self.found.add(op.__name__)
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("name", [name for name, (*_, loop) in MODELS.items() if loop == "fused"])
def test_a_step_that_is_built_node_by_node_leaves_nothing_to_torch(name, monkeypatch):
    """torch's kernel would run once, while the graph is built, and never again."""
    monkeypatch.setattr(decoder, "on_gpu", lambda model: True)
    decode = Route("decode", "as on a GPU", slow=False, passed_over=(), method=methods.DECODE)
    monkeypatch.setattr(projection.Projection, "_route", lambda self, rows: decode)
    monkeypatch.setattr(mixture.ops, "takes_kernel", lambda *_: True)
    model, steps = build(name, "cpu"), []
    assert gemcut.explain(model).loop.kind == "fused"

    def run(self, key, work, is_own, is_warm=False):
        with TorchKernels() as kernels:
            work()
        steps.append((is_own(), kernels.found))

    monkeypatch.setattr(Graphs, "run", run)
    for rows in (1, FUSED_ROWS + 1):
        logits(model, prompt(model, *[2] * rows), 2)
    assert steps and all(is_own != bool(found) for is_own, found in steps), steps


def logits(model, inputs, tokens=5):
    return torch.stack(model.generate(**inputs, max_new_tokens=tokens, **OUTPUTS).logits)


@gpu
@pytest.mark.parametrize("way", [*WAYS, "qwen3.5", "nemotron-h", "gemma4-moe", "glm4-moe-lite"])
def test_steps_are_replayed_and_give_the_bits_of_a_run_without_graphs(way, monkeypatch):
    model, launches, launch = build(**WAYS.get(way, {"name": way})), [], driver.Graph.launch
    monkeypatch.setattr(driver.Graph, "launch", lambda *given: launches.append(1) or launch(*given))
    inputs = prompt(model, 40, 9)
    first = logits(model, inputs)
    recording = 3 if way == "forward" else 4  # a built graph also does the step that made it
    assert len(launches) == recording
    logits(model, prompt(model, 41, 11))  # the same bucket
    assert torch.equal(logits(model, inputs), first)
    monkeypatch.setattr(Graphs, "run", lambda self, key, work, *_: work())
    assert torch.equal(logits(model, inputs), first)
    assert len(launches) == recording + 2 * (4 if way == "forward" else 5)


@gpu
@pytest.mark.parametrize("way", WAYS)
def test_a_kept_graph_writes_nothing_of_the_callers(way):
    model = build(
        **WAYS[way], hidden_size=2048, intermediate_size=4096, num_hidden_layers=1, initializer_range=0.02
    )
    inputs = prompt(model, *[6] * 8)
    expected = logits(model, inputs)
    torch._C._cuda_clearCublasWorkspaces()  # as torch.compile's CUDA graphs do
    torch.cuda.empty_cache()
    mine = [torch.full((32 << 20,), 7, dtype=torch.uint8, device="cuda") for _ in range(6)]
    assert torch.equal(logits(model, inputs), expected)
    assert all((tensor == 7).all() for tensor in mine)


@contextlib.contextmanager
def meanwhile(action):
    """Repeats it in another thread. Yields the list of its errors."""
    errors, done = [], threading.Event()

    def repeat():
        while not done.is_set():
            try:
                action()
            except RuntimeError as error:
                errors.append(error)
            time.sleep(0.0005)

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield errors
    finally:
        done.set()
        thread.join()


@gpu
@pytest.mark.parametrize("way", WAYS)
def test_first_calls_in_two_threads_while_a_third_draws_numbers(way):
    models = [build(**WAYS[way]) for _ in range(2)]
    inputs = [prompt(models[0], *[6] * rows) for rows in (1, 2, 3, 20)]

    def serve(model):
        return [logits(model, one) for one in inputs]

    with (
        meanwhile(lambda: torch.rand(8, device="cuda").sum().item()) as errors,
        ThreadPoolExecutor(2) as pool,
    ):
        found = list(pool.map(serve, models))
    assert not errors
    for model, results in zip(models, found, strict=True):
        assert all(map(torch.equal, serve(model), results)) and last_loop(model).kind != "stock"


@gpu
@pytest.mark.parametrize("way", WAYS)
def test_another_thread_synchronises_the_gpu(way):
    """CUDA forbids that during a stream capture: the other thread gets an error, and gemcut recovers."""
    model = build(**WAYS[way])
    inputs = [prompt(model, *[6] * rows) for rows in (1, 2, 3, 20)]
    with meanwhile(torch.cuda.synchronize) as errors:
        found = [logits(model, one) for one in inputs]
    assert not errors or way != "built"
    assert all(torch.equal(logits(model, one), result) for one, result in zip(inputs, found, strict=True))
    assert last_loop(model).kind != "stock"


def test_no_mode_of_the_process_is_changed(device, monkeypatch):
    for owner, name in [(gc, "disable"), (torch.cuda, "set_sync_debug_mode"), (torch.cuda, "CUDAGraph")]:
        monkeypatch.setattr(owner, name, lambda *given, name=name: pytest.fail(f"{name} was called"))
    for way in WAYS.values():
        model = build(device=device, **way)
        inputs, state = prompt(model, 5), torch.get_rng_state()
        logits(model, inputs)
        assert torch.equal(torch.get_rng_state(), state) and last_loop(model).kind != "stock"


@gpu
@pytest.mark.parametrize("way", WAYS)
def test_cancelled_calls_leave_memory_flat(way):
    def cancel(ids, scores):
        return scores if ids.shape[1] < 8 else 1 / 0

    model, sizes = build(**WAYS[way], vocab_size=32000), []
    for _ in range(200):
        with pytest.raises(ZeroDivisionError):
            model.generate(**prompt(model, *[5] * 24), max_new_tokens=9, logits_processor=[cancel])
        sizes.append(torch.cuda.memory_reserved())
    assert sizes[-1] <= sizes[20] + (32 << 20)


@gpu
def test_switched_adapters_leave_memory_flat():
    model, sizes = with_lora(build(vocab_size=32000)), []
    for turn in range(16):
        with model.disable_adapter() if turn % 2 else contextlib.nullcontext():
            model.generate(**prompt(model, *[5] * 24), max_new_tokens=3)
        sizes.append(torch.cuda.memory_reserved())
    assert sizes[-1] <= sizes[3] + (8 << 20)


@gpu
@pytest.mark.parametrize("way", WAYS)
def test_release_cache_gives_everything_back(way):
    model = build(**WAYS[way])
    sizes = []
    for rows in (1, 300):
        logits(model, prompt(model, *[3] * rows))
        gemcut.release_cache(model)
        sizes.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    assert sizes[1][0] <= sizes[0][0] and sizes[1][1] <= sizes[0][1] + (4 << 20)
    assert_same_logits(model, prompt(model, 5), 3)


@pytest.mark.parametrize("way", WAYS)
def test_a_deleted_model_goes_at_once(device, way):
    model = build(device=device, **WAYS[way])
    logits(model, prompt(model, 5))
    gc.collect()
    alive = weakref.ref(model), weakref.ref(model.model.layers[0].self_attn.o_proj.codes)
    del model
    assert not any(reference() is not None for reference in alive)


def test_release_cache_finds_a_wrapped_model_and_refuses_anything_else(monkeypatch):
    model, released = tiny.model(), []
    gemcut.set_fast_generate(model)
    monkeypatch.setattr(decoder.Decoder, "release", lambda self: released.append(self))
    gemcut.release_cache(torch.nn.Sequential(model))
    assert len(released) == 1
    with pytest.warns(UserWarning, match="takes a model"):
        gemcut.release_cache("a name")


@pytest.mark.parametrize("how", ["quantize", "release_cache"])
def test_replaced_weights_do_not_wait_for_the_next_call(device, how):
    model = build(device=device, format=None)
    logits(model, prompt(model, 5))
    mlp = model.model.layers[0].mlp
    old = weakref.ref(mlp.up_proj.weight.untyped_storage())
    if how == "quantize":
        gemcut.quantize(model, "int4")
    else:
        mlp.up_proj = mlp.gate_proj
        gemcut.release_cache(model)
    gc.collect()
    assert old() is None


def test_models_that_share_layers_do_not_undo_each_others_work(device, monkeypatch):
    first, second = build(device=device), build(device=device)
    second.model.layers = first.model.layers
    for model in (first, second):
        logits(model, prompt(model, 5))
    monkeypatch.setattr(probe, "check", lambda *given: pytest.fail("it was prepared again"))
    for model in (first, second):
        logits(model, prompt(model, 5))


def test_a_neighbours_nan_stays_in_its_row_and_its_call(device):
    model = build(device=device)
    model.model.embed_tokens.weight.data[1] = torch.nan
    inputs = prompt(model, 9, 9, 9)
    options = {"logits_processor": [lambda ids, scores: torch.arange(200.0, device=device).expand_as(scores)]}
    clean = logits(model, inputs | options)
    dirty = logits(
        model,
        inputs
        | options
        | {
            "input_ids": inputs["input_ids"].index_put(
                tuple(torch.tensor([[0], [4]])), torch.tensor(1, device=device)
            )
        },
    )
    assert dirty[:, 0].isnan().all() and torch.equal(dirty[:, 1:], clean[:, 1:])
    assert torch.equal(logits(model, inputs | options), clean)
