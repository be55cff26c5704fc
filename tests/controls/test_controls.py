import itertools
import math
import subprocess
import sys
from dataclasses import FrozenInstanceError, asdict, astuple

import numpy as np
import pytest
import torch
from torch import backends
from torch.nn.functional import conv2d, scaled_dot_product_attention

import gemcut
from gemcut import blas, controls
from gemcut.controls import ControlError, Float32Precision, SDPBackend

IEEE, TF32 = Float32Precision.ieee, Float32Precision.tf32

# By ID: what PyTorch itself says, and the typed getter and setter with their first arguments.
IN_TORCH = (
    lambda: backends.cuda.matmul.fp32_precision == "tf32",
    lambda: backends.cudnn.conv.fp32_precision == "tf32",
    torch.are_deterministic_algorithms_enabled,
    lambda: backends.cudnn.benchmark,
    backends.cuda.flash_sdp_enabled,
    backends.cuda.mem_efficient_sdp_enabled,
    backends.cuda.math_sdp_enabled,
    backends.cuda.cudnn_sdp_enabled,
    lambda: backends.cudnn.enabled,
)
TYPED = (
    ("matmul_precision",),
    ("conv_precision",),
    ("deterministic",),
    ("cudnn_benchmark",),
    *(("sdp_enabled", SDPBackend[name]) for name in ("flash", "efficient", "math", "cudnn")),
    ("cudnn_enabled",),
)

# The ways in which a program, or a library that it uses, may have set TF32 already.
HISTORIES = {
    "nothing": lambda: None,
    "old switch": lambda: setattr(backends.cuda.matmul, "allow_tf32", True),
    "new switch": lambda: setattr(backends.cuda.matmul, "fp32_precision", "tf32"),
    "high": lambda: torch.set_float32_matmul_precision("high"),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "global tf32": lambda: setattr(backends, "fp32_precision", "tf32"),
    "global ieee": lambda: setattr(backends, "fp32_precision", "ieee"),
    "cuda tf32": lambda: setattr(backends.cudnn, "fp32_precision", "tf32"),
    "cudnn off": lambda: setattr(backends.cudnn, "allow_tf32", False),
    "conv alone": lambda: setattr(backends.cudnn.conv, "fp32_precision", "ieee"),
}


@pytest.fixture(autouse=True)
def restored():
    backends.cudnn.allow_tf32 = True  # its starting state is one that nothing can write back
    with controls.override(**asdict(controls.snapshot())):
        yield
        backends.fp32_precision = backends.cudnn.fp32_precision = "none"


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(blas.device.BUFFERS, "_peak_bytes", 0)


def in_torch():
    return [read() for read in IN_TORCH]


def precisions():
    """All that shows of TF32 in either interface, now and under each global setting."""

    def attempt(getter):
        try:
            return getter()
        except RuntimeError:
            return "raises"

    nodes = (
        backends.cuda.matmul,
        backends.mkldnn.matmul,
        backends.cudnn,
        backends.cudnn.conv,
        backends.cudnn.rnn,
    )
    old = (lambda: backends.cuda.matmul.allow_tf32), (lambda: backends.cudnn.allow_tf32)
    seen = []
    for parent in ("ieee", "tf32", backends.fp32_precision):
        backends.fp32_precision = parent
        seen += [node.fp32_precision for node in nodes]
        seen += map(attempt, (*old, torch.get_float32_matmul_precision))
    return seen


@pytest.mark.parametrize("id", range(9))
def test_each_setting_is_pytorchs_and_touches_no_other(id):
    name, *first = TYPED[id]
    get, set = getattr(controls, f"get_{name}"), getattr(controls, f"set_{name}")
    kind, expected = Float32Precision if id < 2 else bool, in_torch()
    for value in (1, 0, 1):
        expected[id] = bool(value)
        set(*first, kind(value))
        assert in_torch() == expected == list(astuple(controls.snapshot()))
        assert get(*first) is kind(value) and controls.get_setting(id) == value
        controls.set_setting(id, 1 - value)
        assert IN_TORCH[id]() != value


def test_there_is_no_second_copy():
    backends.cudnn.enabled, backends.cuda.matmul.fp32_precision = False, "tf32"
    assert not controls.get_cudnn_enabled() and controls.get_matmul_precision() is TF32


def test_no_control_turns_on_autograd_or_changes_a_dtype():
    with torch.no_grad():
        for id, value in itertools.product(range(9), (1, 0)):
            controls.set_setting(id, value)
            assert not torch.is_grad_enabled() and torch.get_default_dtype() == torch.float32


def test_bad_requests_are_refused_and_change_nothing():
    before = controls.snapshot()
    calls = [(controls.get_setting, id) for id in (-1, 9, 1.0, "0", None, True)]
    calls += [(controls.set_setting, id, 1) for id in (-1, 9, None)]
    calls += [(controls.set_setting, 3, value) for value in (2, -1, 1.0, "1", None, np.ones(2))]
    calls += [(controls.set_matmul_precision, value) for value in ("high", "TF32", True, None)]
    calls += [(controls.set_deterministic, "false"), (controls.get_sdp_enabled, 8)]
    calls += [(controls.set_sdp_enabled, torch.nn.attention.SDPBackend.MATH, False)]
    for function, *arguments in calls:
        with pytest.raises(ControlError, match="not "):
            function(*arguments)
    assert controls.snapshot() == before and issubclass(ControlError, gemcut.GemcutError)


def test_a_request_that_does_not_take_raises(monkeypatch):
    monkeypatch.setattr(backends.cuda, "enable_math_sdp", lambda enabled: None)
    with pytest.raises(ControlError, match="sdp_math was set to 0"):
        controls.set_sdp_enabled("math", False)


def test_pytorchs_own_refusal_is_a_control_error(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ControlError, match="disable_global_flags"):
        patch.setattr(sys.modules["torch.backends"].m, "flags_frozen", lambda: True)
        controls.set_cudnn_enabled(False)


@pytest.mark.parametrize("history", HISTORIES)
@pytest.mark.parametrize("precision", Float32Precision)
def test_precision_takes_and_leaves_both_of_pytorchs_interfaces_readable(history, precision):
    HISTORIES[history]()
    controls.snapshot()
    level_was_readable = precisions()[-1] != "raises"
    controls.set_matmul_precision(precision)
    controls.set_conv_precision(precision.name)
    assert backends.cuda.matmul.fp32_precision == backends.cudnn.conv.fp32_precision == precision.name
    assert backends.cuda.matmul.allow_tf32 == backends.cudnn.allow_tf32 == (precision is TF32)
    assert not level_was_readable or precisions()[-1] != "raises"


def test_matmul_precision_leaves_the_cpu_alone():
    before = backends.mkldnn.matmul.fp32_precision
    for precision in (TF32, IEEE):
        controls.set_matmul_precision(precision)
        assert backends.mkldnn.matmul.fp32_precision == before


@pytest.mark.parametrize("history", HISTORIES)
@pytest.mark.parametrize("precision", Float32Precision)
def test_override_restores_precision_with_its_inheritance(history, precision):
    HISTORIES[history]()
    before = precisions()
    with controls.override(matmul_precision=precision, conv_precision=precision) as inside:
        assert inside.matmul_precision is inside.conv_precision is precision
    assert precisions() == before


def test_deterministic_is_strict_mode_only():
    def nondeterministic():
        torch.zeros(2).put_(torch.tensor([0, 0]), torch.ones(2))

    torch.use_deterministic_algorithms(True, warn_only=True)
    assert not controls.get_deterministic()
    with controls.override(deterministic=True), pytest.raises(RuntimeError, match="deterministic"):
        nondeterministic()
    with pytest.warns(UserWarning, match="deterministic"):
        nondeterministic()
    controls.set_deterministic(False)
    assert not torch.are_deterministic_algorithms_enabled()


def test_deterministic_clears_benchmark_for_good_and_forbids_it():
    controls.set_cudnn_benchmark(True)
    controls.set_deterministic(True)
    with pytest.raises(ControlError, match="turn deterministic off"):
        controls.set_cudnn_benchmark(True)
    assert not backends.cudnn.benchmark
    controls.set_cudnn_benchmark(False)
    controls.set_deterministic(False)
    assert not backends.cudnn.benchmark


def test_with_every_attention_backend_off_the_call_is_what_fails(device):
    q = torch.randn(1, 2, 8, 64, device=device)
    for backend in SDPBackend:
        controls.set_sdp_enabled(backend, False)
    with pytest.raises(RuntimeError):
        scaled_dot_product_attention(q, q, q)
    controls.set_sdp_enabled(SDPBackend.math, True)
    assert scaled_dot_product_attention(q, q, q).shape == q.shape


def test_a_snapshot_is_a_value():
    before = controls.snapshot()
    assert before == controls.snapshot() and hash(before) == hash(controls.snapshot())
    controls.set_cudnn_enabled(False)
    assert before.cudnn_enabled and before != controls.snapshot()
    with pytest.raises(FrozenInstanceError):
        before.deterministic = True


def test_override_nests_and_restores_after_an_exception():
    controls.set_cudnn_benchmark(True)
    before = controls.snapshot()
    with pytest.raises(KeyError), controls.override(deterministic=True, sdp_flash=False) as outer:
        assert (outer.deterministic, outer.cudnn_benchmark, outer.sdp_flash) == (True, False, False)
        with controls.override(cudnn_benchmark=True, deterministic=False):
            assert controls.get_cudnn_benchmark()
        assert controls.snapshot() == outer
        raise KeyError
    assert controls.snapshot() == before


@pytest.mark.parametrize(
    "wrong", [{"determinstic": True}, {"cudnn_enabled": 2}, {"deterministic": True, "cudnn_benchmark": True}]
)
def test_a_refused_override_changes_nothing(wrong):
    before = controls.snapshot()
    with pytest.raises(ControlError), controls.override(matmul_precision=TF32, **wrong):
        pytest.fail("the block ran")
    assert controls.snapshot() == before


def test_importing_neither_imports_torch_nor_opens_cuda():
    program = "import sys, gemcut; gemcut.controls, gemcut.blas; print({'torch', 'jax'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_version_is_the_loaded_builds(monkeypatch):
    assert controls.version() == torch.__version__
    monkeypatch.setattr(torch, "__version__", "9.9+other")
    assert controls.version() == "9.9+other"


@pytest.mark.parametrize("missing", ["the GPU", "torch"])
def test_with_no_gpu_getters_give_zero_and_the_rest_raise(no_gpu, monkeypatch, missing):
    with monkeypatch.context() as patch:
        if missing == "torch":
            patch.setitem(sys.modules, "torch", None)
        assert (controls.device_count(), controls.get_device(), controls.get_memory_fraction()) == (0, 0, 0.0)
        assert astuple(controls.memory()) == (0,) * 7
        for function, *arguments in (
            (controls.set_device, 0),
            (controls.set_memory_fraction, 0.5),
            (controls.synchronize,),
            (controls.empty_cache,),
        ):
            with pytest.raises(ControlError, match="no CUDA device" if missing == "the GPU" else "install"):
                function(*arguments)


def test_without_torch_settings_read_as_off_and_cannot_be_set(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "torch", None)
        assert controls.version() == "unavailable"
        assert astuple(controls.snapshot()) == (IEEE, IEEE, *[False] * 7)
        for id in range(9):
            with pytest.raises(ControlError, match="install"):
                controls.set_setting(id, 0)
        with pytest.raises(ControlError, match="install"), controls.override(deterministic=False):
            pass


@pytest.mark.parametrize("fraction", [0, -0.5, 1.0001, math.nan, math.inf, -math.inf, "0.5", None, True])
def test_bad_memory_fractions(fraction):
    with pytest.raises(ControlError, match="above 0 and at most 1"):
        controls.set_memory_fraction(fraction)


@pytest.fixture
def two_gpus(monkeypatch):
    selected = [0]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: selected[-1])
    monkeypatch.setattr(torch.cuda, "set_device", selected.append)


def test_the_device_cannot_change_while_even_an_empty_buffer_lives(two_gpus):
    buffers = blas.device.BUFFERS
    id = buffers.add(blas.device.Buffer(0, 0, 0, lambda: None), 0)
    with pytest.raises(ControlError, match="1 buffer"):
        controls.set_device(1)
    controls.set_device(0)
    buffers.free(id)
    controls.set_device(1)
    assert controls.get_device() == 1


def test_device_requests_are_read_back_and_pending_errors_raised(two_gpus, monkeypatch):
    def fail():
        raise RuntimeError("an illegal memory access")

    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda fraction: None)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda: 1.0)
    monkeypatch.setattr(torch.cuda, "synchronize", fail)
    with pytest.raises(ControlError, match="reads 0"):
        controls.set_device(1)
    with pytest.raises(ControlError, match="reads 1"):
        controls.set_memory_fraction(0.5)
    with pytest.raises(ControlError, match="illegal memory access"):
        controls.synchronize()


@pytest.mark.gpu
def test_device_selection():
    count, selected = controls.device_count(), controls.get_device()
    assert count == torch.cuda.device_count() > 0 and selected == torch.cuda.current_device()
    controls.set_device(selected)
    for index in (-1, count, 0.0, "cuda:0", None):
        with pytest.raises(ControlError, match="there is no device"):
            controls.set_device(index)


@pytest.mark.gpu
def test_the_memory_fraction_caps_the_allocator_and_frees_nothing():
    kept, before = torch.ones(1 << 20, device="cuda"), controls.get_memory_fraction()
    try:
        for fraction in (1, 0.3, 1e-6):
            controls.set_memory_fraction(fraction)
            assert controls.get_memory_fraction() == pytest.approx(fraction, abs=1e-9)
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(controls.memory().reserved_bytes + 1, dtype=torch.uint8, device="cuda")
    finally:
        controls.set_memory_fraction(before)
    assert kept.sum() == 1 << 20


@pytest.mark.gpu
def test_synchronize_waits_for_every_stream():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
    controls.synchronize()
    assert stream.query()


@pytest.mark.gpu
def test_memory_tells_buffers_from_the_cache():
    controls.empty_cache()
    start = controls.memory()
    count = (start.reserved_bytes - start.allocated_bytes) // 4 + (8 << 20)  # more than any cached block
    id = blas.upload(count, np.ones(count, np.float32))
    controls.empty_cache()
    held = controls.memory()
    assert (held.live_buffers, held.live_bytes) == (1, 4 * count) and blas.download(id).min() == 1
    assert held.reserved_bytes >= held.allocated_bytes == torch.cuda.memory_allocated() >= 4 * count
    assert 0 < held.device_free_bytes < held.device_total_bytes == torch.cuda.mem_get_info()[1]
    blas.free(id)
    freed = controls.memory()
    assert (freed.live_buffers, freed.live_bytes) == (0, 0) and freed.peak_bytes >= 4 * count
    assert freed.allocated_bytes <= held.allocated_bytes - 4 * count
    controls.empty_cache()
    assert controls.memory().reserved_bytes <= freed.reserved_bytes - 4 * count


@pytest.mark.gpu
def test_ieee_reaches_pytorchs_kernels_and_gemcuts_layers():
    backends.fp32_precision = "tf32"
    controls.set_matmul_precision(IEEE)
    controls.set_conv_precision(IEEE)
    x, images, filters = (
        torch.randn(shape, device="cuda") for shape in ((256, 512), (4, 64, 16, 16), (64, 64, 3, 3))
    )
    layer = gemcut.Linear.from_float(x, "int4")
    for y, exact in (
        (x @ x.T, x.double() @ x.double().T),
        (conv2d(images, filters), conv2d(images.double(), filters.double())),
        (layer(x), x.double() @ layer.dequantize().double().T),
    ):
        assert (y - exact).norm() < 2e-5 * exact.norm()  # TF32 gives 3e-4


@pytest.mark.parametrize("format", ["int4", "fp8", "nvfp4"])
def test_layers_run_in_deterministic_mode(device, format):
    weight = torch.randn(72, 320, device=device).bfloat16()
    for rows in (1, 40, 300):
        x = torch.randn(rows, 320, device=device).bfloat16()
        expected = gemcut.Linear.from_float(weight, format)(x)
        with controls.override(deterministic=True):  # which also fills new tensors with NaN
            assert torch.equal(gemcut.Linear.from_float(weight, format)(x), expected)
