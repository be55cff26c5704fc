"""On a GPU, each lever runs the kernel that `explain` names, and that kernel is right."""

import copy
import warnings
from dataclasses import replace

import pytest
import torch
from reference import BF16, FP16, assert_matches
from routes import launches
from transformers import AutoModelForCausalLM, LlamaConfig

import gemcut
from gemcut.availability import kernel_sources, kernels_in
from gemcut.backend.routes import _warned
from gemcut.backend.torch import dense, dispatch, selfcheck
from gemcut.backend.torch.dispatch import describe
from gemcut.errors import CoreError, SlowPathError
from gemcut.routing import CublasScope, GemmDispatch, methods

pytestmark = pytest.mark.gpu

OURS = {name for text in kernel_sources().modules.values() for name in kernels_in(text)}
LIBRARY_ROUTES = ("torch", "cublaslt", "cublaslt-fp8", "dequantize+cublas")
N, K = 384, 640


@pytest.fixture(autouse=True)
def hopper():
    if describe(torch.device("cuda", 0)).cls != "sm_90a":
        pytest.skip("the kernels expected here are Hopper's")
    _warned.clear()
    dense._resolve.cache_clear()


def make(format, dtype=BF16, **options):
    weight, bias = torch.randn(N, K, device="cuda").to(dtype), torch.randn(N, device="cuda").to(dtype)
    return gemcut.Linear.from_float(weight, format, bias, name="mlp.up_proj", **options)


def launched(call):
    """gemcut's kernels that a call launches, and the names of any others."""
    names = launches(call)
    ours = {kernel for kernel in OURS for name in names if f"::{kernel}" in name and "gemcut" in name}
    return ours, [name for name in names if "gemcut" not in name]


@pytest.mark.parametrize(
    ("levers", "format", "rows", "kernel"),
    [
        ({}, "int4", 1, "decode"),
        ({}, "fp8", 1, "decode"),
        ({}, "nvfp4", 300, "wgmma"),
        ({}, "fp8", 300, "w8a8"),
        ({}, "dense", 300, "torch"),
        ({"FP8_SINGLE_SCALE": "1"}, "fp8", 300, "w8a8"),
        ({"CUBLAS_GEMM": "ffn"}, "dense", 300, "cublaslt"),
        ({"CUBLAS_GEMM": "ffn"}, "fp8", 300, "cublaslt-fp8"),
        ({"CUBLAS_GEMM": "attn"}, "fp8", 1, "decode"),
        ({"CUBLAS_FP8": "1"}, "fp8", 1, "cublaslt-fp8"),
        ({"CUTLASS_GEMM": "1"}, "dense", 300, "cutlass"),
        ({"W4A16_VARIANT": "v1"}, "int4", 300, "decode"),
        ({"W4A16_VARIANT": "v2"}, "int4", 1, "tiled"),
        ({"W4A16_VARIANT": "v2"}, "nvfp4", 300, "tiled"),
        ({"W4A16_VARIANT": "v3"}, "int4", 1, "wgmma"),
        ({"BATCH_INVARIANT": "1"}, "fp8", 300, "wgmma"),
        ({"BATCH_INVARIANT": "1"}, "dense", 1, "cutlass"),
    ],
)
@torch.no_grad()
def test_the_profiler_sees_the_kernel_that_explain_names(monkeypatch, levers, format, rows, kernel):
    for name, value in levers.items():
        monkeypatch.setenv(f"GEMCUT_{name}", value)
    layer = make(format)
    (report,) = gemcut.explain(layer, rows).layers
    assert report.kernel == kernel

    # FP8 holds these inputs exactly, so every route meets the 16-bit bound, less what FP8 sums lose.
    x = selfcheck.exact_inputs(rows, K).to("cuda", BF16)
    with warnings.catch_warnings():
        warnings.simplefilter("error", gemcut.SlowPathWarning)
        first, again = layer(x), layer(x)
    expected = x.double() @ layer.dequantize().double().T + layer.bias.double()
    assert torch.equal(first, again) and (first - expected).norm() < 4e-3 * expected.norm()

    for call in (lambda: layer(x), lambda: through_the_operator(layer, x)):
        ours, others = launched(call)
        # Whether the tiled kernel splits K depends on the GPU.
        assert ours <= set(report.launches) <= ours | {"add_up_kernel"}
        assert bool(others) == (kernel in LIBRARY_ROUTES), others


def through_the_operator(layer, x):
    with torch.enable_grad():
        return layer(x.detach().requires_grad_())


def test_one_scale_a_row_loses_what_block_scales_keep():
    x = torch.randn(300, K, device="cuda").bfloat16()
    x[:, 0] = 1e7
    weight = torch.randn(N, K, device="cuda").bfloat16()
    weight[:, :128] = 0

    def error(**levers):
        layer = gemcut.Linear.from_float(weight, "fp8", dispatch=GemmDispatch(**levers))
        expected = x.double() @ layer.dequantize().double().T
        return (layer(x) - expected).norm() / expected.norm()

    assert error() < 4e-2 < error(fp8_blockscaled_prefill=False)


def test_the_nvfp4_lever_is_passed_over_with_one_warning():
    layer, x = (
        make("nvfp4", dispatch=GemmDispatch(cutlass_nvfp4_gemm=True)),
        torch.randn(300, K).to("cuda", BF16),
    )
    with pytest.warns(gemcut.SlowPathWarning, match="CUTLASS_NVFP4_GEMM.*fp4_block_scale") as caught:
        assert_matches(layer(x), x, layer.dequantize(), layer.bias)
        copy.deepcopy(layer)(x)
    assert len(caught) == 1 and launched(lambda: layer(x))[0] == {"wgmma_kernel"}
    assert gemcut.explain(layer).without_fp4_kernel == ("Linear",)


@pytest.mark.parametrize("variant", [0, 2])
@pytest.mark.parametrize("format", ["int4", "fp8", "nvfp4", "dense"])
def test_in_batch_invariant_mode_a_row_keeps_its_bits(format, variant):
    layer = make(format, FP16, dispatch=GemmDispatch(batch_invariant=True, w4a16_variant=variant))
    x = torch.randn(300, K, device="cuda").half()
    for rows in (1, 17, 1):
        assert torch.equal(layer(x[-rows:]), layer(x)[-rows:])


def test_impl_and_strict_mode_at_a_call():
    x = torch.randn(3, K, device="cuda").bfloat16()
    eager = make("int4", impl="eager")
    with warnings.catch_warnings():
        warnings.simplefilter("error", gemcut.SlowPathWarning)
        assert_matches(eager(x), x, eager.dequantize(), eager.bias)
    assert launched(lambda: eager(x))[0] == set()
    for options, error in [({"impl": "c"}, CoreError), ({"strict": True}, SlowPathError)]:
        layer = make("int4", **options)
        assert_matches(layer(x), x, layer.dequantize(), layer.bias)
        with pytest.raises(error, match="cast the model"):
            layer(x.float())


@pytest.mark.parametrize("method", methods.METHODS, ids=lambda method: method.call)
def test_each_kernel_passes_its_self_check(method):
    place = torch.device("cuda", 0)
    if reason := method.unavailable(describe(place)):
        pytest.skip(reason)
    call = dispatch.function(method.call)
    for dtype in (BF16, FP16):
        if method.name in ("cublaslt", "cutlass"):
            selfcheck.check_dense(call, dtype, place)
        else:
            for group_size in (None, -1):
                selfcheck.check_matmul(
                    call,
                    "fp8" if method.name in ("w8a8", "cublaslt-fp8") else "int4",
                    dtype,
                    place,
                    group_size,
                )


@pytest.mark.parametrize(
    ("format", "levers"), [("int4", {"w4a16_variant": 2}), ("dense", {"cutlass_gemm": True})]
)
def test_on_an_untested_gpu_a_wrong_kernel_is_stopped_before_its_first_use(monkeypatch, format, levers):
    def wrong(call, options=()):
        return lambda *arguments: dispatch.function(call, options)(*arguments) * 1.05

    monkeypatch.setattr(dispatch, "describe", lambda place: replace(describe(place), tested=False))
    x = torch.randn(3, K, device="cuda").bfloat16()
    layer = make(format, dispatch=GemmDispatch(**levers))
    assert_matches(layer(x), x, layer.dequantize(), layer.bias)
    dense._resolve.cache_clear()
    for module in ("matmul", "dense"):
        monkeypatch.setattr(f"gemcut.backend.torch.{module}.function", wrong)
    with pytest.raises(CoreError, match="is wrong on"):
        copy.deepcopy(layer)(x)
    dense._resolve.cache_clear()


@pytest.mark.parametrize(
    ("levers", "kernels"),
    [
        ({}, {"decode_kernel"}),
        ({"cublas": CublasScope(head=True)}, {"decode_kernel"}),
        ({"w4a16_variant": 2}, {"tiled_kernel"}),
        ({"batch_invariant": True}, {"wgmma_kernel", "cutlass_dense_sm90_kernel"}),
    ],
)
def test_the_engine_follows_the_levers(levers, kernels):
    config = LlamaConfig(
        vocab_size=256, hidden_size=128, intermediate_size=256, num_hidden_layers=2, num_attention_heads=2
    )
    model = AutoModelForCausalLM.from_config(config, dtype=BF16).cuda().eval()
    gemcut.set_fast_generate(gemcut.quantize(model, "int4", dispatch=GemmDispatch(**levers)))

    def generate():
        return model.generate(torch.tensor([[5, 6, 7]], device="cuda"), min_new_tokens=4, max_new_tokens=4)

    generate()
    explanation = gemcut.explain(model)
    assert explanation.loop.kind == explanation.last_loop.kind == "fused", explanation
    between = {
        "gather",
        "append",
        "prefill",
        "prefill_wgmma",
        "attention",
        "add_and_normalize",
        "gate",
        "sample",
    }
    assert launched(generate)[0] - {f"{name}_kernel" for name in between} == kernels
