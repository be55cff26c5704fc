import ctypes
import inspect
import itertools
import os
import pickle
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gemcut import GemcutError, blas, controls
from gemcut.blas import device
from gemcut.blas.buffers import Buffers
from gemcut.core import cublas

ROUTINES = ("available", "upload", "download", "free", "sgemm", "sgemm_w")
ONES = np.ones(6, np.float32)
GOOD = {"ta": 0, "tb": 0, "m": 2, "n": 2, "k": 3, "alpha": 1.0, "a": ONES, "b": ONES, "beta": 1.0, "c": ONES}


class Pretend:
    """The variables of pretend_cuda.cpp, as attributes."""

    def __init__(self, library):
        vars(self)["library"] = library

    def __getattr__(self, name):
        return ctypes.c_int64.in_dll(self.library, name).value

    def __setattr__(self, name, value):
        ctypes.c_int64.in_dll(self.library, name).value = value


@pytest.fixture(scope="module")
def pretend_library(tmp_path_factory):
    path = tmp_path_factory.mktemp("cuda") / "libpretend.so"
    source = Path(__file__).parents[1] / "support/pretend_cuda.cpp"
    subprocess.run(["g++", "-std=c++17", "-O1", "-shared", "-fPIC", source, "-o", path], check=True)
    return ctypes.CDLL(str(path))


@pytest.fixture
def pretend(pretend_library, monkeypatch):
    monkeypatch.setattr(cublas, "open_library", lambda name: pretend_library)
    monkeypatch.setattr(device, "_open", cublas.Cublas)
    monkeypatch.setattr(device, "_cuda_torch", lambda: None)
    monkeypatch.setattr(device, "_idle", defaultdict(list))
    monkeypatch.setattr(device.BUFFERS, "_peak_bytes", 0)
    return Pretend(pretend_library)


@pytest.fixture(
    params=[
        "host",
        "pretend",
        pytest.param("gpu", marks=pytest.mark.gpu),
        pytest.param("gpu-as-without-torch", marks=pytest.mark.gpu),
    ]
)
def lib(request, monkeypatch):
    """Each way of running the routines. No test may leave a buffer behind."""
    if request.param == "pretend":
        request.getfixturevalue("pretend")
    if request.param == "gpu-as-without-torch":
        monkeypatch.setattr(device, "_cuda_torch", lambda: None)
    with controls.override(matmul_precision="ieee"):
        yield blas.host if request.param == "host" else blas
    assert device.BUFFERS.counters()[:2] == (0, 0)


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def code(routine, *args, **kwargs):
    with pytest.raises(blas.BlasError) as caught:
        routine(*args, **kwargs)
    assert isinstance(caught.value, GemcutError) and caught.value.message in str(caught.value)
    return caught.value.code


def check_product(lib, ta, tb, m, n, k, alpha, beta):
    a, b, c = floats(m, k, seed=1), floats(k, n, seed=2), floats(m, n, seed=3)
    stored = [np.ascontiguousarray(a.T if ta else a), np.ascontiguousarray(b.T if tb else b), c]
    before = [array.copy() for array in stored]
    exact = alpha * a.astype(float) @ b.astype(float) + beta * c.astype(float)
    bound = 2e-6 * (abs(alpha) * np.abs(a) @ np.abs(b) + np.abs(beta * c))  # TF32 errs 100 times more

    y = lib.sgemm(ta, tb, m, n, k, alpha, stored[0], stored[1], beta, c)
    weights = lib.upload(k * n, stored[1])
    from_buffer = lib.sgemm_w(ta, tb, m, n, k, alpha, stored[0], weights, beta, c)
    np.testing.assert_array_equal(lib.download(weights), stored[1].ravel())
    lib.free(weights)

    assert (y.shape, y.dtype) == ((m, n), np.float32) and (np.abs(y - exact) <= bound).all()
    np.testing.assert_array_equal(from_buffer, y)
    assert not np.shares_memory(y, c) and all(map(np.array_equal, stored, before))


@pytest.mark.parametrize(("ta", "tb"), list(itertools.product((0, 1), repeat=2)))
def test_agrees_with_numpy_for_every_transpose_alpha_and_beta(lib, ta, tb):
    shapes = [(1, 1, 1), (5, 7, 3), (1, 33, 65), (33, 1, 65), (17, 9, 1), (67, 130, 45)]
    for shape, alpha, beta in itertools.product(shapes, (1, 0, -0.75, 3e4), (0, 1, -2.5)):
        check_product(lib, ta, tb, *shape, alpha, beta)


@settings(max_examples=60)
@given(st.tuples(*[st.booleans()] * 2, *[st.integers(0, 40)] * 3, *[st.integers(-8, 8)] * 2))
def test_agrees_with_numpy_on_any_sizes(lib, case):
    check_product(lib, *case)


def test_operands_larger_than_the_staging_area(lib):
    check_product(lib, 0, 1, 3, 1501, 1499, 0.5, 2)


def test_result_is_flat_if_c_is_and_surplus_is_ignored(lib):
    a, b, c = floats(2, 3), floats(3, 4), floats(2, 4)
    long_a, long_b, long_c = (np.append(array, np.full(5, np.nan, np.float32)) for array in (a, b, c))
    weights = lib.upload(len(long_b), long_b)
    for y in (
        lib.sgemm(0, 0, 2, 4, 3, 1, long_a, long_b, 1, long_c),
        lib.sgemm_w(0, 0, 2, 4, 3, 1, long_a, weights, 1, long_c),
    ):
        np.testing.assert_allclose(y, (a @ b + c).ravel(), atol=1e-5, strict=True)
    lib.free(weights)


def test_views_and_lists_are_read_in_row_major_order(lib):
    a, b, c = floats(3, 4).T, floats(3, 10)[:, ::2], np.broadcast_to(floats(5), (4, 5))
    np.testing.assert_allclose(lib.sgemm(0, 0, 4, 5, 3, 1, a, b, 1, c), a @ b + c, atol=1e-5)
    assert lib.sgemm(0, 0, 1, 1, 2, 2, [1, 2], (3.0, 4.0), 1, [0.5]).tolist() == [22.5]


@pytest.mark.parametrize(("m", "n", "k"), [(0, 3, 2), (3, 0, 2), (0, 0, 0)])
def test_no_rows_or_columns_give_an_empty_result(lib, m, n, k):
    y = lib.sgemm(0, 0, m, n, k, 1, ONES, ONES, 1, [])
    assert (y.size, y.dtype) == (0, np.float32)


@pytest.mark.parametrize(("k", "alpha"), [(0, np.inf), (3, 0)])
def test_without_a_product_the_result_is_beta_c(lib, k, alpha):
    c, nans = floats(2, 2), ONES * np.nan
    np.testing.assert_array_equal(lib.sgemm(1, 0, 2, 2, k, alpha, nans, nans, -3, c), -3 * c)


@pytest.mark.parametrize(("k", "beta"), [(3, 0), (0, 0), (3, -0.0), (3, 1e-60)])
def test_beta_zero_hides_c(lib, k, beta):
    lib.sgemm(0, 0, 2, 2, 3, 1, ONES, ONES, 1, ONES * np.nan)  # leaves NaNs where the next C goes
    assert lib.sgemm(0, 0, 2, 2, k, 1, ONES, ONES, beta, [np.nan, np.inf, -np.inf, 1]).tolist() == [k] * 4


def test_a_buffer_is_a_copy_with_a_new_id(lib):
    a = floats(10)
    ids = [lib.upload(4, a), lib.upload(4, a), lib.upload(0, [])]
    assert len(set(ids)) == 3 and all(type(id) is int and 0 <= id < 2**32 for id in ids)
    a[:] = 0
    lib.download(ids[0])[:] = 0
    np.testing.assert_array_equal(lib.download(np.uint32(ids[0])), floats(10)[:4], strict=True)
    assert lib.download(ids[2]).shape == (0,)
    for id in ids:
        assert lib.free(id) is None
    later = lib.upload(4, a)
    lib.free(later)
    assert later not in ids


def test_unknown_and_freed_ids_are_code_3(lib):
    lib.free(freed := lib.upload(6, ONES))
    for id in (freed, 0, -1, 2**32, None, "1", ONES):
        assert code(lib.download, id) == code(lib.free, id) == 3
        assert code(lib.sgemm_w, **GOOD | {"b": id}) == code(lib.sgemm_w, **GOOD | {"b": id, "m": 0}) == 3


def test_bad_arguments_are_code_2(lib):
    weights, short = lib.upload(6, ONES), lib.upload(5, ONES)
    for name, values in {
        "ta": (2, -1, 0.0, "T", None),
        "tb": (2,),
        "m": (-1, 2.0, None, 2**70),
        "n": (-1,),
        "k": (-1,),
        "alpha": ("1", 1j, None, 1e60, 10**400),
        "beta": (ONES,),
        "a": (ONES[:5], ONES.astype(float), ONES.astype(np.int32), None, "abcdef", [[1], [2, 3]], [1j] * 6),
        "c": (ONES[:3], torch.ones(4, requires_grad=True)),
    }.items():
        for value in values:
            assert code(lib.sgemm, **GOOD | {name: value}) == 2
            assert code(lib.sgemm_w, **GOOD | {"b": weights, name: value}) == 2
    assert code(lib.sgemm, **GOOD | {"b": ONES[:5]}) == code(lib.sgemm_w, **GOOD | {"b": short}) == 2
    assert code(lib.sgemm, **GOOD | {"beta": 0, "c": ONES[:3]}) == 2
    assert code(lib.upload, -1, ONES) == code(lib.upload, 7, ONES) == 2
    lib.free(weights)
    lib.free(short)


def test_result_forms_return_the_value_or_the_error(lib):
    assert lib.available_result() == (True, None)
    id, error = lib.upload_result(6, ONES)
    assert error is None and lib.download_result(id)[0].tolist() == [1] * 6
    for y, error in (lib.sgemm_result(**GOOD), lib.sgemm_w_result(**GOOD | {"b": id})):
        assert (y.tolist(), error) == ([4] * 4, None)
    assert lib.free_result(id) == (None, None)
    failures = [
        lib.upload_result(7, ONES),
        lib.sgemm_result(**GOOD | {"ta": 2}),
        lib.sgemm_w_result(**GOOD | {"b": id}),
        lib.download_result(id),
        lib.free_result(id),
    ]
    assert [(value, error.code) for value, error in failures] == [(None, 2)] * 2 + [(None, 3)] * 3
    error = failures[0][1]
    assert vars(pickle.loads(pickle.dumps(error))) == {"code": 2, "message": error.message}


def test_threads_get_the_serial_results(lib):
    weights, inputs = lib.upload(64 * 48, floats(64, 48)), [floats(1 + i % 9, 64, seed=i) for i in range(64)]

    def run(a):
        return lib.sgemm_w(0, 0, len(a), 48, 64, 1, a, weights, 0, np.empty((len(a), 48), np.float32))

    with ThreadPoolExecutor(4) as pool:
        assert all(map(np.array_equal, pool.map(run, inputs), list(map(run, inputs))))
    lib.free(weights)


def test_a_buffer_outlives_the_call_that_reads_it():
    released = []
    buffers = Buffers("test", range(1, 2), released.append)
    id = buffers.add("weights", 8)
    with buffers.borrow(id):
        buffers.free(id)
        assert not released and code(buffers.free, id) == 3
    assert released == ["weights"] and buffers.counters() == (0, 0, 8)
    assert code(buffers.add, "one too many", 8) == 5


@pytest.mark.parametrize("name", ROUTINES)
def test_twins_have_equal_signatures(name):
    forms = [getattr(module, name + suffix) for module in (blas, blas.host) for suffix in ("", "_result")]
    assert len({inspect.signature(form) for form in forms}) == 1


def test_twins_keep_their_own_ids(pretend):
    on_host, on_device = blas.host.upload(6, ONES), blas.upload(6, ONES)
    assert code(blas.free, on_host) == code(blas.host.free, on_device) == 3
    assert device.BUFFERS.counters() == (1, 24, 24)
    blas.host.free(on_host)
    blas.free(on_device)


def test_weights_travel_once(pretend):
    a, c, pretend.bytes_sent = floats(2, 300), floats(2, 200), 0
    weights = blas.upload(300 * 200, floats(300, 200))
    for _ in range(3):
        blas.sgemm_w(0, 0, 2, 200, 300, 1, a, weights, 0, c)
    blas.free(weights)
    assert pretend.bytes_sent == 4 * 300 * 200 + 3 * a.nbytes


def test_a_call_goes_to_its_buffers_device_and_comes_back(pretend):
    cuda, weights = device._open(), blas.upload(6, ONES)
    cuda.set_device(1)
    blas.sgemm(**GOOD)
    assert pretend.sgemm_device == 1
    blas.sgemm_w(**GOOD | {"b": weights})
    assert (pretend.sgemm_device, cuda.get_device()) == (0, 1)
    cuda.set_device(0)
    blas.free(weights)


@pytest.mark.parametrize(
    ("variable", "value", "expected"),
    [
        ("largest_allocation", 100, 4),
        ("sgemm_status", 3, 4),
        ("sgemm_status", 13, 5),
        ("copy_status", 999, 5),
    ],
)
def test_failures_have_their_code_and_leak_nothing(pretend, monkeypatch, variable, value, expected):
    monkeypatch.setattr(device, "STAGING_BYTES", 0)
    allocations, usual = pretend.allocations, getattr(pretend, variable)
    setattr(pretend, variable, value)
    try:
        assert code(blas.sgemm, **GOOD) == expected
        assert variable == "sgemm_status" or code(blas.upload, 100, floats(100)) == expected
    finally:
        setattr(pretend, variable, usual)
    assert blas.sgemm(**GOOD).tolist() == [4] * 4
    assert (pretend.allocations, pretend.last_error, device.BUFFERS.counters()) == (allocations, 0, (0, 0, 0))


def test_the_math_mode_follows_control_0(pretend, monkeypatch):
    def mode():
        blas.sgemm(**GOOD)
        return {0: "ieee", 3: "tf32"}[pretend.math_mode]

    for precision in ("tf32", "ieee"):
        with controls.override(matmul_precision=precision):
            assert mode() == precision
    monkeypatch.delitem(sys.modules, "torch")
    assert mode() == "ieee"
    monkeypatch.setenv("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "1")
    assert mode() == "tf32"


def run_python(program, **environment):
    result = subprocess.run(
        [sys.executable, "-c", program], env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def test_with_no_device_every_routine_gives_code_1_first():
    program = """
import sys
from gemcut import blas
assert "libcu" not in open("/proc/self/maps").read()
assert blas.available() is False and blas.host.available()
bad = 7, 7, -1, -1, -1, None, None, 0, None, None
calls = blas.upload_result(-1, None), blas.download_result(0), blas.free_result(0)
calls += blas.sgemm_result(*bad), blas.sgemm_w_result(*bad)
calls += (blas.sgemm_result(0, 0, 0, 0, 0, 1, [], [], 1, []),)
print([error.code for _, error in calls], "blas.host" in calls[0][1].message, "torch" in sys.modules)
"""
    assert run_python(program, CUDA_VISIBLE_DEVICES="") == "[1, 1, 1, 1, 1, 1] True False"


@pytest.mark.gpu
def test_runs_without_torch_and_goes_on_once_it_is_imported():
    program = """
import sys
from gemcut import blas, controls
early = blas.upload(2, [3, 4])
print(blas.sgemm_w(0, 0, 1, 1, 2, 1, [1, 2], early, 1, [1]), "torch" in sys.modules)
print(controls.memory().live_bytes, blas.sgemm_w(0, 0, 1, 1, 2, 1, [1, 2], early, 0, [1]))
blas.free(early)
import torch
x = torch.ones(8, 8, device="cuda")
total = (x @ x).sum().item()
print(total, len({line.split()[-1] for line in open("/proc/self/maps") if "libcublas.so" in line}))
"""
    assert run_python(program).splitlines() == ["[12.] False", "8 [11.]", "512.0 1"]


@pytest.mark.gpu
def test_tf32_follows_control_0_on_the_gpu():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("TF32 needs sm_80")
    a, b = floats(512, 512, seed=1), floats(512, 512, seed=2)
    exact, errors = a.astype(float) @ b, {}
    for precision in ("tf32", "ieee"):
        with controls.override(matmul_precision=precision):
            y = blas.sgemm(0, 0, 512, 512, 512, 1, a, b, 0, a)
        errors[precision] = np.linalg.norm(y - exact) / np.linalg.norm(exact)
    assert errors["ieee"] < 2e-6 and 2e-5 < errors["tf32"] < 2e-3


@pytest.mark.gpu
def test_the_memory_fraction_gives_code_4():
    controls.empty_cache()
    memory, fraction = controls.memory(), controls.get_memory_fraction()
    count = (memory.reserved_bytes - memory.allocated_bytes) // 4 + (16 << 20)  # more than any cached block
    values = np.zeros(count, np.float32)
    controls.set_memory_fraction((memory.reserved_bytes + (8 << 20)) / memory.device_total_bytes)
    try:
        assert code(blas.upload, count, values) == 4
        assert code(blas.sgemm, 0, 0, 1, count, 1, 1, ONES, values, 0, values) == 4
    finally:
        controls.set_memory_fraction(fraction)
    assert controls.memory().live_buffers == 0 and blas.sgemm(**GOOD).tolist() == [4] * 4


@pytest.mark.gpu
def test_a_refused_allocation_is_code_4_and_does_not_trouble_torch(monkeypatch):
    monkeypatch.setattr(device, "_cuda_torch", lambda: None)

    def allocate():
        with device.libraries() as cuda, device.Call(cuda) as call:
            call.allocate(1 << 42)

    assert code(allocate) == 4
    assert torch.ones(4, device="cuda").add_(1).sum().item() == 8


@pytest.mark.gpu
def test_a_call_waits_on_torchs_current_stream():
    blas.sgemm(**GOOD)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        assert blas.sgemm(**GOOD).tolist() == [4] * 4
        assert stream.query()
