"""gemcut.Linear as a module, on the CPU and on the GPU."""

import copy
import io
import operator
import pickle
import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
from reference import BF16, E4M3, FP16, FP32, KINDS, assert_matches, int4, nvfp4

import gemcut
from gemcut import GemcutError, Linear, SlowPathWarning, formats
from gemcut.backend import routes
from gemcut.backend.torch.ops import native
from gemcut.backend.torch.selfcheck import exact_inputs
from gemcut.formats import Int4Weight, Nvfp4Weight

FORMATS = list(formats.FORMATS)


@pytest.fixture(autouse=True)
def warn_afresh():
    routes._warned.clear()


def make(device, format="int4", n=128, k=256, bias=True):
    return Linear.from_float(torch.randn(n, k, device=device) / 16, format, torch.randn(n) if bias else None)


@pytest.mark.filterwarnings("ignore::gemcut.SlowPathWarning")
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
@pytest.mark.parametrize("format", FORMATS)
def test_awkward_shape_with_leading_dimensions(device, format, dtype):
    layer = make(device, format, 72, 203)
    for shape in [(203,), (3, 203), (2, 3, 2, 203)]:
        x = torch.randn(shape, device=device).to(dtype)
        assert_matches(layer(x), x, layer.dequantize(), layer.bias)


@pytest.mark.parametrize("shape", [(0, 256), (2, 0, 256)])
def test_no_rows(device, shape):
    y = make(device)(torch.empty(shape, device=device, dtype=FP16))
    assert (y.shape, y.dtype, y.device.type) == ((*shape[:-1], 128), FP16, device)


@pytest.mark.parametrize("rows", [1, 5, 150])
@pytest.mark.parametrize("kind", ["int4", "int4-act-order", "fp8-block", "nvfp4"])
def test_any_view_of_x(device, kind, rows):
    layer = Linear(KINDS[kind](128, 512).to(device))
    buffer = exact_inputs(rows, 1024).to(device, BF16)  # so that FP8 activations meet the same bound
    before = buffer.clone()
    views = [buffer[:, 1:513], buffer[:, 8:520], buffer[:, ::2], buffer[:1, :512].expand(rows, 512)]
    views += [buffer.view(512, -1).T, buffer.view(-1)[3 : 3 + rows * 512].view(rows, 512)]
    for x in views:
        assert_matches(layer(x), x, layer.dequantize())
        if device == "cuda" and len(x) <= 16:
            assert torch.equal(layer(x), layer(x.clone(memory_format=torch.contiguous_format)))
    assert torch.equal(buffer, before)


def test_a_nan_stays_in_its_row(device):
    layer, x = make(device, k=200), torch.randn(4, 200, device=device).bfloat16()
    x[1, 0] = float("nan")
    assert layer(x).isnan().any(1).tolist() == [False, True, False, False]


@pytest.mark.filterwarnings("ignore::gemcut.SlowPathWarning")
@pytest.mark.parametrize("rows", [1, 200])
def test_no_step_loses_a_result_that_fits(device, rows):
    def constant(weight, value):
        y = Linear(weight.to(device))(torch.full((rows, 256), value, dtype=FP16, device=device))
        return y.unique().tolist()

    def codes(byte):
        return torch.full((64, 128), byte, dtype=torch.uint8)

    block_scales = torch.full((64, 16), 448.0).to(E4M3)
    assert constant(Nvfp4Weight(codes(0x77), block_scales, torch.tensor(2.0**-13), 256, False), 1) == [84]
    # Weights too large, then too small, for float16.
    assert constant(Int4Weight(codes(0xCC), torch.full((64, 2), 2.0**18), 256, 128), 2**-14) == [2**14]
    assert constant(Int4Weight(codes(0xCC), torch.full((64, 2), 2.0**-30), 256, 128), 2**14) == [2**-6]


@pytest.mark.parametrize("kind", KINDS)
def test_copies_casts_and_state_keep_every_value(device, kind):
    weight = KINDS[kind](40, 328)
    layer, x = Linear(weight.to(device), torch.randn(40).half()), torch.randn(3, 328, device=device).half()
    expected = layer(x)

    pickled = io.BytesIO()
    torch.save(layer, pickled)
    pickled.seek(0)
    restored = make(device, "fp8", 40, 328)
    restored.load_state_dict(safetensors.torch.load(safetensors.torch.save(layer.state_dict())))
    assigned = make("cpu", "int4", 40, 328).to("meta")
    assigned.load_state_dict(layer.state_dict(), assign=True)
    copies = [restored, assigned, copy.deepcopy(layer), torch.load(pickled, weights_only=False)]
    copies += [
        copy.deepcopy(layer).cpu().float().to(device, FP16),
        copy.deepcopy(layer).type(FP16).to(device),
    ]
    del layer
    for other in copies:
        assert torch.equal(other.dequantize().cpu(), weight.dequantize())
        assert torch.equal(other(x), expected)


def test_a_pickle_does_not_depend_on_the_packed_layout():
    pickled = pickle.dumps(make("cpu"))
    assert b"weight_codes" in pickled and b"gemcut.formats" not in pickled


def test_state_of_version_1_opens():
    state = {
        "weight_format": torch.tensor([1, 0, 4, 2]),
        "weight_codes": torch.tensor([[0x21, 0xF0]], dtype=torch.uint8),
        "weight_scales": torch.tensor([[0.5, 2.0]]),
        "weight_zeros": torch.tensor([[0, 3]], dtype=torch.uint8),
    }
    fp8 = {
        "weight_format": torch.tensor([1, 1, 1, 4]),
        "weight_codes": torch.tensor([[1.0, -2, 448, 0]]).to(E4M3),
        "weight_scales": torch.tensor([[0.25]]),
    }
    fp4 = {
        "weight_format": torch.tensor([1, 2, 4, 1]),
        "weight_codes": state["weight_codes"],
        "weight_scales": torch.tensor([[3.0]]).to(E4M3),
        "weight_global_scale": torch.tensor(2.0),
    }
    layer = make("cpu", n=1, k=4, bias=False)
    for saved, values in [(state, [0.5, 1, -6, 24]), (fp8, [0.25, -0.5, 112, 0]), (fp4, [0.75, 1.5, 0, -9])]:
        layer.load_state_dict(saved)
        assert layer.dequantize().tolist() == [values]
        assert layer.state_dict().keys() == saved.keys()


def test_a_bad_state_dict_is_refused_and_changes_nothing():
    layer = make("cpu", bias=False)
    before, good = layer.dequantize(), make("cpu", bias=False).state_dict()
    for state, message in [
        ({key: value for key, value in good.items() if key != "weight_scales"}, "Missing.*weight_scales"),
        (make("cpu", n=64, bias=False).state_dict(), r"\(64, 256\), not \(128, 256\)"),
        (good | {"weight_scales": good["weight_scales"] * float("nan")}, "NaN"),
        (good | {"weight_format": torch.tensor([2, 0, 256, 128])}, "upgrade gemcut"),
        ({"weight": before}, "unquantised"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict(state)
        assert torch.equal(layer.dequantize(), before)


@pytest.mark.parametrize("format", FORMATS)
def test_compiles_as_one_graph(device, format):
    torch._dynamo.reset()
    model = torch.nn.Sequential(make(device, format), torch.nn.ReLU(), make(device, format, 64, 128))
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for rows in (1, 5, 200):
        x = torch.randn(rows, 256, device=device).bfloat16()
        assert torch.equal(compiled(x), model(x))


@pytest.mark.gpu
def test_compiles_with_inductor_and_its_graphs():
    torch._dynamo.reset()
    layer = make("cuda")
    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        x = torch.randn(2, 256, device="cuda").bfloat16()
        with torch.no_grad():
            assert torch.equal(compiled(x), layer(x))


@pytest.mark.parametrize("format", FORMATS)
def test_gradients_reach_x_and_the_bias(device, format):
    layer = make(device, format, 256, 256)
    layer.bias.requires_grad_()
    x = torch.randn(4, 256, device=device).bfloat16().requires_grad_()
    grad = torch.randn_like(x)
    (layer(x) + x).backward(grad)
    assert_matches(x.grad, grad, layer.dequantize().T + torch.eye(256, device=device))
    torch.testing.assert_close(layer.bias.grad, grad.float().sum(0))


def test_autocast_picks_the_type(device):
    layer, x = make(device), torch.randn(3, 256, device=device)
    with torch.autocast(device, BF16):
        y = layer(x)
    assert torch.equal(y, layer(x.bfloat16()))


def test_wrong_inputs_name_the_layer_and_the_cause(device):
    layer = make(device)
    layer.name = "mlp.up"
    x = torch.randn(2, 256, device=device)
    elsewhere = x.to("meta" if device == "cpu" else "cpu")
    for wrong, message in [
        (x[:, 1:], r"\(\.\.\., 256\), not \(2, 255\)"),
        (x.sum(), "shape"),
        (x.double(), "float64; cast"),
        (x.long(), "int64; cast"),
        (elsewhere, "move one"),
        ([1.0] * 256, "not list"),
    ]:
        with pytest.raises(GemcutError, match=f"mlp.up .*{message}"):
            layer(wrong)
    layer.bias = torch.nn.Parameter(torch.zeros(5, device=device))
    with pytest.raises(GemcutError, match="bias of 128"):
        layer(x)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
def test_a_weight_that_is_not_finite_is_refused(device, format, value):
    weight = torch.randn(40, 100, device=device).bfloat16()
    weight[17, 93] = value
    with pytest.raises(GemcutError, match="NaN or an infinity in the weight"):
        Linear.from_float(weight, format)


def test_wrong_settings_are_refused():
    weight = torch.randn(8, 64)
    for arguments, message in [
        ((weight, "int3"), "int4, fp8, nvfp4"),
        ((weight, ["int4"]), "int4, fp8, nvfp4"),
        ((weight, "int4", None, 50), "32, 64, 128, -1"),
        ((weight, "nvfp4", None, 32), "choose from 16"),
        ((weight, "fp8", None, None, False), "no zero points"),
        ((weight, "int4", torch.zeros(9)), r"bias .*shape \[8\]"),
        ((weight, "int4", [0.0] * 8), "bias .*not list"),
        ((weight[0], "int4"), "matrix"),
        ((weight[:0], "int4"), "matrix"),
        ((weight.int(), "int4"), "floating-point"),
        ((weight.numpy(), "int4"), "torch.Tensor"),
        ((weight.to("meta"), "int4"), "meta"),
    ]:
        with pytest.raises(GemcutError, match=message):
            Linear.from_float(*arguments)
    with pytest.raises(GemcutError, match="negative"):
        Linear(replace(nvfp4(8, 32), scales=torch.full((8, 2), -1.0).to(E4M3)))


def test_weight_describes_itself_and_never_fails_in_silence():
    layer = Linear(int4(8, 64), dtype=FP16).float()
    assert (layer.weight.dtype, layer.weight.shape, layer.weight.device.type) == (FP32, (8, 64), "cpu")
    with pytest.warns(SlowPathWarning, match="expands"):
        assert torch.equal(layer.weight * 1, layer.dequantize())
    for write in (
        lambda: layer.weight.data.add_(1),
        lambda: torch.nn.init.normal_(layer.weight),
        lambda: operator.setitem(layer.weight.data, 0, 0.0),
        lambda: torch._foreach_zero_([layer.weight]),
    ):
        with pytest.raises(GemcutError, match="in place"):
            write()


def test_code_that_resets_what_can_be_reset_passes_over_it():
    model = torch.nn.Sequential(make("cpu"), torch.nn.Linear(128, 8))
    assert [hasattr(layer, "reset_parameters") for layer in model] == [False, True]


@pytest.mark.gpu
def test_float32_on_the_gpu_warns_once(recwarn):
    layer = make("cuda")
    for rows in (1, 2):
        layer(torch.randn(rows, 256, device="cuda"))
    assert [
        str(one.message).count("float32; cast") for one in recwarn if one.category is SlowPathWarning
    ] == [1]
    assert gemcut.explain(layer).layers[0].slow


def test_each_expanded_piece_is_freed_before_the_next_is_made(monkeypatch):
    weight, x, made = torch.randn(48, 8), torch.randn(3, 8), []

    def dequantize(first, end, dtype, columns):
        assert all(earlier() is None for earlier in made)
        made.append(weakref.ref(piece := weight[first:end].clone()))
        return piece

    monkeypatch.setattr(native, "dense_product", torch.nn.functional.linear)
    pieces = [(0, 16), (16, 32), (32, 48)]
    on_cpu = SimpleNamespace(n=48, arrange=lambda x: x, pieces=lambda dtype: pieces, dequantize=dequantize)
    torch.testing.assert_close(native.NativeWeight.dequantize_and_multiply(on_cpu, x, None), x @ weight.T)
    assert len(made) == len(pieces)
