"""After Ctrl-C, or running out of memory, the process and its files are still usable."""

import gc
import os
import signal
import sys
import weakref
from pathlib import Path

import pytest
import tiny
import torch
from generation import assert_same_logits, build, device, prompt  # noqa: F401 (a fixture)

import gemcut
from gemcut.checkpoints import StoredTensor, staging
from gemcut.engine.graphs import Graphs
from gemcut.interrupts import uninterrupted

pytestmark = pytest.mark.filterwarnings("ignore::gemcut.SlowPathWarning")
gpu = pytest.mark.gpu
PACKAGE = str(Path(gemcut.__file__).parent)


@pytest.fixture(autouse=True)
def ctrl_c_raises():
    """A process started in the background ignores it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def run_pressing(work, place=None):
    """Presses Ctrl-C as that function of gemcut's is first called from that line. Returns all such places."""
    places = {}

    def profile(frame, event, argument):
        code = frame.f_code
        if event == "call" and code.co_filename.startswith(PACKAGE) and not code.co_name.startswith("<"):
            places[here := (code.co_qualname, frame.f_back.f_lineno)] = None
            if here == place:
                sys.setprofile(None)
                signal.raise_signal(signal.SIGINT)

    sys.setprofile(profile)
    try:
        work()
    finally:
        sys.setprofile(None)
    return list(places)


def interruptions(prepare, count, always=()):
    """Interrupts the work that `prepare` returns at `count` places over it, and at the functions `always`."""
    prepare()()  # what is cached after the first time would not be reached again
    places = run_pressing(prepare())
    spread = places[:: -(-len(places) // count)]
    for place in (place for place in places if place in spread or place[0] in always):
        work = prepare()
        with pytest.raises(KeyboardInterrupt):
            run_pressing(work, place)
        yield place


def torch_state():
    hooks = torch.nn.modules.module._global_parameter_registration_hooks
    modes = torch.is_grad_enabled(), torch.get_default_dtype(), torch.get_default_device(), gc.isenabled()
    return modes, len(hooks), torch.nn.init.normal_, signal.getsignal(signal.SIGINT)


def test_ctrl_c_during_a_load(tmp_path, device):  # noqa: F811
    def load():
        return gemcut.load(tmp_path, "int4", device=device)

    tiny.saved(tmp_path, dtype=torch.bfloat16, num_hidden_layers=1)
    expected, state = tiny.output(load()), torch_state()
    for place in interruptions(lambda: load, 8):
        assert torch_state() == state, place
    assert torch.equal(tiny.output(load()), expected)


def test_ctrl_c_during_a_save_leaves_the_old_checkpoint_or_the_new(tmp_path):
    old, new = (gemcut.quantize(tiny.model(num_hidden_layers=1), format) for format in ("int4", "fp8"))
    folder = tmp_path / "model"

    def files(model=None):
        if model is not None:
            gemcut.save(model, folder, overwrite=True)
        return {file.name: file.read_bytes() for file in folder.iterdir()}

    either = files(new), files(old)
    for place in interruptions(lambda: files(old) and (lambda: files(new)), 20, always=vars(staging)):
        assert os.listdir(tmp_path) == ["model"] and files() in either, place  # noqa: PTH208


@pytest.mark.parametrize("renames", [1, 2])
def test_ctrl_c_while_a_checkpoint_is_replaced(tmp_path, monkeypatch, renames):
    model, folder, rename, done = gemcut.quantize(tiny.model(), "int4"), tmp_path / "model", Path.rename, []
    gemcut.save(model, folder)

    def pressing(path, target):
        rename(path, target)
        done.extend([path] * (path.parent == tmp_path))
        if len(done) == renames:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Path, "rename", pressing)
    with pytest.raises(KeyboardInterrupt):
        gemcut.save(model, folder, overwrite=True)
    assert list(tmp_path.iterdir()) == [folder]
    tiny.assert_same_weights(gemcut.load(folder, device="cpu"), model)


@pytest.mark.parametrize("name", ["llama", "llama-gelu"])
def test_ctrl_c_during_generate(device, name):  # noqa: F811
    model = build(name, device)
    inputs = prompt(model, 5, 3)

    def generate():
        return model.generate(**inputs, max_new_tokens=3, do_sample=False)

    expected, state = generate(), torch_state()
    for place in interruptions(
        lambda: gemcut.release_cache(model) or generate, 30 if device == "cuda" else 4
    ):
        assert torch_state() == state, place
        assert torch.equal(generate(), expected), place
        assert gemcut.explain(model).last_loop.kind != "stock", place


def test_ctrl_c_waits_for_a_block_that_must_end():
    steps = []
    with pytest.raises(KeyboardInterrupt), uninterrupted():
        signal.raise_signal(signal.SIGINT)
        steps.append("the end")
    assert steps and signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("fault", [torch.OutOfMemoryError, KeyboardInterrupt])
def test_a_failed_load_holds_nothing_while_its_traceback_lives(tmp_path, monkeypatch, fault):
    read, tensors = StoredTensor.read, []

    def failing(*arguments, **options):
        if len(tensors) == 12:
            raise fault
        values = read(*arguments, **options)
        tensors.append(weakref.ref(values.untyped_storage()))
        return values

    monkeypatch.setattr(StoredTensor, "read", failing)
    with pytest.raises(fault) as caught:
        gemcut.load(tiny.saved(tmp_path), device="cpu")
    assert caught.tb is not None and not any(tensor() for tensor in tensors)


@pytest.fixture
def allow():
    """Limits this process to so many more bytes of the GPU."""
    hoard = []  # fills the gaps in what is reserved, which earlier tests may have left large

    def cap(count):
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, (torch.cuda.memory_reserved() + count) / total))

    def limit(count):
        gc.collect()
        torch.cuda.empty_cache()
        cap(0)
        with pytest.raises(torch.OutOfMemoryError):
            while True:
                hoard.append(torch.empty(2 << 20, dtype=torch.uint8, device="cuda"))
        cap(count)

    yield limit
    torch.cuda.set_per_process_memory_fraction(1.0)


def exhausted(work):
    """Runs it out of memory, and checks that it gives back what it took even so."""
    before = torch.cuda.memory_allocated()
    with pytest.raises(torch.OutOfMemoryError) as caught:
        work()
    assert torch.cuda.memory_allocated() <= before + (1 << 20)
    assert "gemcut has freed" in caught.value.__notes__[0]


@gpu
def test_out_of_memory_during_a_load_and_a_save(tmp_path, allow):
    sizes = {"hidden_size": 1024, "intermediate_size": 8192, "num_hidden_layers": 3}
    folder = tiny.saved(tmp_path / "plain", dtype=torch.bfloat16, **sizes)
    model = gemcut.load(folder, "int4")
    allow(64 << 20)
    exhausted(lambda: gemcut.load(folder))
    allow(0)
    exhausted(lambda: gemcut.save(model, tmp_path / "saved"))
    assert list(tmp_path.iterdir()) == [folder]
    allow(1 << 40)
    gemcut.save(model, tmp_path / "saved")
    assert torch.equal(tiny.output(gemcut.load(tmp_path / "saved")), tiny.output(model))


@gpu
@pytest.mark.parametrize("name", ["llama", "llama-gelu"])
def test_out_of_memory_during_generate(allow, monkeypatch, name):
    model = build(name)
    assert_same_logits(model, prompt(model, 5))
    large = prompt(model, *[1500] * 256)
    allow(64 << 20)
    exhausted(lambda: model.generate(**large, max_new_tokens=4))
    assert_same_logits(model, prompt(model, 5))

    def greedy_record(self, work, is_own, record=Graphs.record):
        return record(self, lambda: (work(), torch.empty(1 << 30, device="cuda")), is_own)

    with monkeypatch.context() as patch:  # with no memory for a graph, steps run without one
        patch.setattr(Graphs, "record", greedy_record)
        assert_same_logits(model, prompt(model, 5, 4))
    allow(1 << 40)
    assert_same_logits(model, prompt(model, 5, 4))
