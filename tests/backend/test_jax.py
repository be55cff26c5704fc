import copy
import ctypes
import os
import pickle
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from reference import BF16, FP16, FP32, KINDS, assert_matches

import gemcut
from gemcut import formats
from gemcut.backend.torch.ops.native import weight_struct
from gemcut.core import abi
from gemcut.errors import ArgumentError, CoreError, SlowPathError, SlowPathWarning
from gemcut.routing import GemmDispatch
from gemcut.routing.policy import Policy

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes most of the GPU from torch
jax = pytest.importorskip("jax")

import jax.numpy as jnp  # noqa: E402

from gemcut.backend.jax import Weight, explain, from_torch, matmul, native  # noqa: E402

MAIN_KINDS = ("int4-act-order", "fp8-block", "nvfp4")


def to_jax(tensor):
    return jnp.array(tensor.detach().float().cpu().numpy(), str(tensor.dtype).removeprefix("torch."))


def to_torch(array):
    return torch.from_numpy(np.array(array, np.float32)).to(getattr(torch, array.dtype.name))


def make(kind, n=40, k=200, bias=BF16, impl="auto", **levers):
    """A torch layer on the CPU, and its weight and bias in JAX."""
    layer = gemcut.Linear(KINDS[kind](n, k), None if bias is None else torch.randn(n).to(bias))
    layer.set_policy(Policy(GemmDispatch(**levers), impl))
    return layer, *from_torch(layer)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def platform(request):
    with jax.default_device(jax.devices(request.param)[0]):
        yield request.param


@pytest.fixture
def forgetful(monkeypatch):
    """For tests that change what the machine seems to be."""

    def forget():
        native.describe.cache_clear()
        native.check_kernel.cache_clear()
        jax.clear_caches()

    forget()
    monkeypatch.setattr(sys.modules[gemcut.backend.jax.product.announce.__module__], "_warned", set())
    yield
    forget()


@pytest.mark.parametrize("kind", KINDS)
def test_dequantize_gives_the_stored_values(platform, kind):
    layer, weight, _ = make(kind, 150, 300)
    assert (weight.shape, weight.format) == ((150, 300), layer.format)
    tolerance = 3e-7 if (platform, kind) == ("cuda", "nvfp4") else 0  # XLA's division on a GPU is not exact
    torch.testing.assert_close(to_torch(weight.dequantize()), layer.dequantize(), rtol=tolerance, atol=0)


@pytest.mark.parametrize(("format", "dtype"), [("int4", BF16), ("fp8", FP16), ("nvfp4", FP32)])
def test_from_float_quantises_as_torch_does(format, dtype):
    values, options = (
        torch.randn(96, 24).to(dtype),
        {"group_size": 32, "symmetric": False} if format == "int4" else {},
    )
    expected, _ = from_torch(gemcut.Linear.from_float(values.T.contiguous(), format, **options))
    for array in (to_jax(values).T, np.asarray(to_jax(values)).T):
        assert jax.tree.all(
            jax.tree.map(np.array_equal, Weight.from_float(array, format, **options), expected)
        )


@pytest.mark.parametrize(("kind", "dtype"), list(zip(MAIN_KINDS, (FP16, BF16, FP32), strict=True)))
def test_matmul_matches_under_jit_and_without(platform, kind, dtype):
    (layer, weight, bias), x = make(kind, 41, 203), torch.randn(2, 3, 203).to(dtype)
    for y in (matmul(to_jax(x), weight, bias), jax.jit(matmul)(to_jax(x), weight, bias)):
        assert_matches(to_torch(y), x, layer.dequantize(), layer.bias)
    closed_over = jax.jit(lambda x: matmul(x, weight))
    assert_matches(to_torch(closed_over(to_jax(x[0, 0]))), x[0, 0], layer.dequantize())
    empty = matmul(to_jax(x[:, :0]), weight, bias)
    assert (empty.shape, empty.dtype) == ((2, 0, 41), y.dtype)


@pytest.mark.parametrize("impl", ["auto", "eager"])
def test_weights_beyond_float16s_range_are_kept(platform, impl):
    weight = Weight.from_float(np.full((16, 64), 2.0**20, np.float32), "nvfp4", impl=impl)
    np.testing.assert_array_equal(matmul(jnp.full((1, 64), 2.0**-14, jnp.float16), weight), [[4096] * 16])


def test_vmap_over_x(platform):
    (layer, weight, bias), x = make("int4"), torch.randn(3, 2, 5, 200).bfloat16()
    inner = jax.vmap(lambda row: matmul(row, weight, bias), in_axes=1, out_axes=1)
    assert_matches(to_torch(jax.vmap(inner)(to_jax(x))), x, layer.dequantize(), layer.bias)


def test_stacked_weights_go_through_vmap_and_scan(platform):
    layers, weights, biases = zip(*(make("int4-g64-zeros", 64, 64) for _ in range(3)), strict=True)
    stacked, bias = jax.tree.map(lambda *leaves: jnp.stack(leaves), *zip(weights, biases, strict=True))
    x = torch.randn(3, 2, 64).bfloat16()
    each = jax.vmap(matmul)(to_jax(x), stacked, bias)
    _, scanned = jax.lax.scan(lambda x, layer: (x, matmul(x, *layer)), to_jax(x[0]), (stacked, bias))
    for index, layer in enumerate(layers):
        assert_matches(to_torch(each[index]), x[index], layer.dequantize(), layer.bias)
        assert_matches(to_torch(scanned[index]), x[0], layer.dequantize(), layer.bias)
    shared = jax.vmap(matmul, (None, None, 0))(to_jax(x[0]), weights[0], bias)
    assert_matches(to_torch(shared[2]), x[0], layers[0].dequantize(), layers[2].bias)
    assert jax.tree.all(jax.tree.map(np.array_equal, pickle.loads(pickle.dumps(stacked)), stacked))


@pytest.mark.parametrize("kind", MAIN_KINDS)
def test_gradients_reach_x_and_the_bias(platform, kind):
    layer, weight, bias = make(kind, bias=FP32)
    x, upstream = torch.randn(4, 200).bfloat16(), torch.randn(4, 40).bfloat16()

    def loss(x, bias, upstream):
        return (matmul(x, weight, bias) * upstream).sum()

    arguments = to_jax(x), bias, to_jax(upstream)
    for_x, for_bias = jax.jit(jax.grad(loss, (0, 1)))(*arguments)
    assert_matches(to_torch(for_x), upstream, layer.dequantize().T)
    torch.testing.assert_close(to_torch(for_bias), upstream.float().sum(0))
    per_row = jax.vmap(jax.grad(loss), (0, None, 0))(*arguments)
    assert_matches(to_torch(per_row), upstream, layer.dequantize().T)


def test_forward_mode_and_second_derivatives():
    layer, weight, _ = make("int4", 16, 32)
    hessian = jax.hessian(lambda x: (matmul(x, weight) ** 2).sum() / 2)(jnp.ones(32))
    torch.testing.assert_close(to_torch(hessian), layer.dequantize().T @ layer.dequantize())


def test_the_backward_pass_keeps_no_expanded_weight():
    _, weight, bias = make("int4", 256, 256)
    _, backward = jax.vjp(lambda x: matmul(x, weight, bias), jnp.ones((1, 256), jnp.bfloat16))
    assert 0 < sum(leaf.nbytes for leaf in jax.tree.leaves(backward)) < 256 * 256


@pytest.mark.parametrize("kind", MAIN_KINDS)
def test_a_weight_is_a_pytree_of_packed_buffers_that_pickles_plain(kind):
    layer, weight, _ = make(kind, w4a16_variant=2)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(weight)) == layer.packed.nbytes
    saved = pickle.dumps(weight)
    assert b"weight_format" in saved and b"Layout" not in saved
    for twin in (pickle.loads(saved), copy.deepcopy(weight), jax.jit(lambda weight: weight)(weight)):
        assert jax.tree.all(jax.tree.map(np.array_equal, twin, weight))


def test_mistakes_are_named():
    _, weight, bias = make("int4")
    x = jnp.ones((2, 200), jnp.bfloat16)
    for message, call in {
        r"\(\.\.\., 200\), not \(200, 2\)": lambda: matmul(x.T, weight),
        r"not \(\)": lambda: matmul(x[0, 0], weight),
        "not int32": lambda: matmul(x.astype(int), weight),
        "not Tensor": lambda: matmul(torch.ones(200), weight),
        r"bias of shape \(40,\)": lambda: matmul(x, weight, bias[1:]),
        "from_float": lambda: matmul(x, x),
        "out of casts": lambda: matmul(x, jax.tree.map(lambda leaf: leaf.astype(x.dtype), weight)),
        "jax.vmap": lambda: jax.tree.map(lambda leaf: leaf[None], weight).dequantize(),
        "outside jit": lambda: jax.jit(partial(Weight.from_float, format="int4"))(x),
        "unknown format": lambda: Weight.from_float(x, "int3"),
        "NaN": lambda: Weight.from_float(x * jnp.nan, "fp8"),
        "not list": lambda: Weight.from_float([[1.0]], "fp8"),
        "`impl`": lambda: Weight.from_float(x, "fp8", impl="fast"),
        "gemcut.Linear": lambda: from_torch(torch.nn.Linear(2, 2)),
        "positive": lambda: explain(weight, 0),
    }.items():
        with pytest.raises(ArgumentError, match=message):
            call()


def test_jax_is_imported_by_its_backend_alone_and_missed_only_there():
    program = """
import sys, gemcut
gemcut.blas, gemcut.controls, gemcut.routing
assert "jax" not in sys.modules
sys.modules["jax"] = None
try:
    import gemcut.backend.jax
except gemcut.GemcutError as error:
    print(isinstance(error, ImportError), error)
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output.startswith("True") and "gemcut[jax]" in output


@pytest.fixture(scope="module")
def handler_library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("xla")
    (folder / "cuda_runtime.h").touch()
    headers = os.environ.get("GEMCUT_TEST_XLA_HEADERS") or jax.ffi.include_dir()
    includes = [f"-I{path}" for path in (folder, headers, Path(gemcut.__file__).with_name("kernels"))]
    source, path = Path(__file__).parents[1] / "support/pretend_xla.cpp", folder / "libpretend.so"
    subprocess.run(["g++", "-std=c++17", "-w", "-shared", "-fPIC", *includes, source, "-o", path], check=True)
    return path


@pytest.fixture
def pretend(handler_library, forgetful, monkeypatch):
    """An H100, played by the CPU: the real handler, whose kernels are `kernel` below.

    Set `layer` to the layer that is expected. `calls` gets each launch's kernel, rows and `invariant`.
    """
    state = SimpleNamespace(calls=[], layer=None, status=0, library=ctypes.CDLL(str(handler_library)))
    dtypes = {code: getattr(torch, name) for name, code in abi.TYPE_CODES.items()}

    def at(address, dtype, *shape):
        data = (ctypes.c_char * (int(np.prod(shape)) * dtype.itemsize)).from_address(address)
        return torch.frombuffer(data, dtype=dtype).view(shape)

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(abi.Matmul), *[ctypes.c_void_p] * 2)
    def kernel(name, pointer, x, y):
        call, expected = pointer.contents, state.layer.packed
        given = {
            buffer: at(address, torch.uint8, *getattr(expected, buffer).shape)
            for buffer in ("codes", "scales", "row_scales")
            if (address := getattr(call.weight, buffer))
        }
        packed = replace(expected, **{"row_scales": None} | given)
        weight = formats.unpack(packed).dequantize()
        weight = (
            weight
            if packed.order is None
            else torch.nn.functional.pad(weight, (0, 1), value=9)[:, packed.order]
        )
        x = at(x, dtypes[call.type], call.m, call.x_stride)[:, : call.x_columns]
        result = x[:, : weight.shape[1]].float() @ weight.T + x[:, weight.shape[1] :].sum(1, keepdim=True)
        bias = at(call.bias, dtypes[call.bias_type], len(weight)) if call.bias else 0
        at(y, x.dtype, *result.shape).copy_(result + bias)
        if bytes(call.weight) == bytes(weight_struct(packed)) and call.x_columns % 8 == call.overlap == 0:
            state.calls.append((name.decode(), call.m, call.invariant))
        return state.status

    def split_in_three(call):
        call.tiling.split = 3
        return call.tiling

    ctypes.c_void_p.in_dll(state.library, "pretend_kernel").value = ctypes.cast(kernel, ctypes.c_void_p).value
    state.gpu = SimpleNamespace(device_kind="H100", compute_capability="9.0", local_hardware_id=0)
    state.core = SimpleNamespace(
        library=None,
        path=handler_library,
        complete_tiling=split_in_three,
        architecture=lambda index: int(state.gpu.compute_capability.replace(".", "")),
    )
    monkeypatch.setattr(native, "PLATFORM", "cpu")
    monkeypatch.setattr(native, "first_gpu", lambda: state.gpu)
    for module in ("jax.native", "routes"):
        monkeypatch.setattr(f"gemcut.backend.{module}.load_core", lambda: state.core)
    with jax.default_device(jax.devices("cpu")[0]):
        yield state


@pytest.mark.parametrize(
    ("kind", "rows", "dtype", "bias", "levers"),
    [
        ("int4-act-order", 1, FP16, FP32, {}),
        ("nvfp4", 300, BF16, None, {}),
        ("int4", 3, BF16, BF16, {"w4a16_variant": 2}),
        ("fp8-block", 3, BF16, FP16, {"batch_invariant": True}),
        ("fp8-block", 301, FP16, None, {}),
        ("fp8-channel", 301, BF16, BF16, {"fp8_blockscaled_prefill": False}),
    ],
)
def test_the_handler_launches_what_the_rules_give_torch(pretend, kind, rows, dtype, bias, levers):
    pretend.layer, weight, bias = make(kind, 41, 603, bias, **levers)
    x = torch.randn(rows, 603).to(dtype)
    assert_matches(
        to_torch(matmul(to_jax(x), weight, bias)), x, pretend.layer.dequantize(), pretend.layer.bias
    )
    kernel = gemcut.explain(pretend.layer, rows, gpu="h100").layers[0].kernel
    assert pretend.calls == [(kernel, rows, "batch_invariant" in levers)]
    assert explain(weight, rows, to_jax(x).dtype).kernel == kernel
    if kernel == "w8a8":
        assert ctypes.c_int.in_dll(pretend.library, "pretend_row_scale").value == bool(levers)


def test_vmap_and_grad_make_one_launch_for_all_rows(pretend):
    pretend.layer, weight, bias = make("int4")
    loss = jax.value_and_grad(lambda x: matmul(x, weight, bias).sum())
    jax.block_until_ready(jax.vmap(jax.vmap(loss))(jnp.ones((20, 15, 200), jnp.bfloat16)))
    assert pretend.calls == [(explain(weight, 300).kernel, 300, False)]


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_the_kernels_run_on_a_mesh(pretend, axis_type):
    (pretend.layer, weight, bias), x = make("int4"), torch.randn(4, 200).bfloat16()
    devices, types = np.array(jax.devices("cpu")[:2]), (jax.sharding.AxisType[axis_type],)
    mesh, rows, whole = (
        jax.sharding.Mesh(devices, ("rows",), axis_types=types),
        jax.sharding.PartitionSpec("rows"),
        jax.sharding.PartitionSpec(),
    )
    arguments = [
        jax.device_put(value, jax.NamedSharding(mesh, spec))
        for value, spec in ((to_jax(x), rows), (weight, whole), (bias, whole))
    ]
    for run in (matmul, jax.shard_map(matmul, mesh=mesh, in_specs=(rows, whole, whole), out_specs=rows)):
        pretend.calls.clear()
        assert_matches(to_torch(jax.jit(run)(*arguments)), x, pretend.layer.dequantize(), pretend.layer.bias)
        assert pretend.calls


def test_a_failed_launch_raises(pretend):
    (pretend.layer, weight, _), pretend.status = make("int4"), 1
    with pytest.raises(Exception, match="the decode kernel failed: as the test wished"):
        matmul(jnp.ones(200, jnp.bfloat16), weight).block_until_ready()


def test_a_lever_for_a_route_that_jax_lacks_warns(pretend):
    pretend.layer, weight, _ = make("fp8-block", cublas_fp8=True)
    with pytest.warns(SlowPathWarning, match="GEMCUT_CUBLAS_FP8 is not honoured"):
        matmul(jnp.ones(200, jnp.bfloat16), weight).block_until_ready()
    assert pretend.calls == [("decode", 1, False)]


def test_a_core_without_the_handler_is_slow_and_says_why(pretend):
    pretend.core.path = Path(np._core._multiarray_umath.__file__)  # any other library
    (layer, weight, _), x = make("int4"), torch.randn(2, 200).bfloat16()
    with pytest.warns(SlowPathWarning, match="plain JAX.*no handler for JAX.*jaxlib"):
        assert_matches(to_torch(matmul(to_jax(x), weight)), x, layer.dequantize())
    assert explain(weight)[::2] == ("eager", True)
    with pytest.raises(CoreError, match="no handler for JAX"):
        matmul(to_jax(x), make("int4", impl="c")[1])
    with pytest.raises(SlowPathError):
        matmul(to_jax(x), replace(weight, policy=Policy(strict=True)))


def test_a_handler_that_xla_refuses_leaves_jax_working(pretend, monkeypatch):
    def refuse(*arguments, **options):
        raise jax.errors.JaxRuntimeError("its API version is incompatible")

    monkeypatch.setattr(jax.ffi, "register_ffi_target", refuse)
    with pytest.warns(SlowPathWarning, match="refuses the core's handler .its API version"):
        assert matmul(jnp.ones(200, jnp.bfloat16), make("int4")[1]).shape == (40,)


def test_impl_eager_never_loads_the_core(pretend, monkeypatch):
    for module in ("jax.native", "routes"):
        monkeypatch.setattr(f"gemcut.backend.{module}.load_core", pytest.fail)
    (layer, weight, _), x = make("int4", impl="eager"), torch.randn(2, 200).bfloat16()
    assert_matches(to_torch(matmul(to_jax(x), weight)), x, layer.dequantize())


@pytest.mark.parametrize("right", [True, False])
def test_on_an_untested_gpu_a_kernel_is_checked_first(pretend, monkeypatch, right):
    pretend.gpu.compute_capability, multiply = "8.0", native.multiply
    pretend.layer = gemcut.Linear.from_float(native.selfcheck.sample(), "fp8")
    if not right:
        monkeypatch.setattr(native, "multiply", lambda *arguments: multiply(*arguments) * 1.1)
    weight, x = from_torch(pretend.layer)[0], jnp.ones((5, pretend.layer.in_features), jnp.bfloat16)
    if right:
        jax.jit(matmul)(x, weight).block_until_ready()
        assert len(pretend.calls) > 1 and pretend.calls[-1] == ("decode", 5, False)
    else:
        with pytest.raises(CoreError, match="is wrong on"):
            jax.jit(matmul)(x, weight)


def assert_same_bits(layer, weight, bias, rows, dtype):
    x = torch.randn(rows, layer.in_features).to(dtype)
    expected = layer.cuda()(x.cuda()).cpu()
    assert explain(weight, rows, to_jax(x).dtype).kernel in native.KERNELS, explain(weight, rows)
    assert torch.equal(
        to_torch(matmul(to_jax(x), weight, bias)).view(torch.int16), expected.view(torch.int16)
    )


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_jax_and_torch_give_the_same_bits(kind):
    for n, k, dtype, bias in ((512, 1024, BF16, None), (75, 331, FP16, FP32)):
        made = make(kind, n, k, bias)
        for rows in (1, 13, 301):
            assert_same_bits(*made, rows, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "levers"),
    [
        *(("int4-zeros-fp16", {"w4a16_variant": variant}) for variant in (1, 2, 3)),
        ("nvfp4", {"batch_invariant": True}),
        ("fp8-block", {"batch_invariant": True}),
        ("fp8-block", {"fp8_blockscaled_prefill": False}),
    ],
)
def test_the_same_bits_under_each_lever(kind, levers):
    made = make(kind, 264, 4096, **levers)
    for rows in (2, 301):
        assert_same_bits(*made, rows, BF16)


@pytest.mark.gpu
def test_a_chain_of_layers_gives_torchs_bits_on_every_replay():
    """It is long enough for XLA to make a CUDA graph of it."""
    layers = [
        gemcut.Linear.from_float(torch.randn(256, 256).bfloat16() / 16, format)
        for format in ("int4", "fp8", "nvfp4") * 4
    ]
    weights, model = [from_torch(layer)[0] for layer in layers], torch.nn.Sequential(*layers).cuda()

    @jax.jit
    def chain(x, weights):
        for weight in weights:
            x = matmul(x, weight)
        return x

    for rows in (1, 1, 1, 200, 200, 200):
        x = torch.randn(rows, 256).bfloat16()
        assert torch.equal(to_torch(chain(to_jax(x), weights)), model(x.cuda()).cpu())
