"""`explain`, strict mode and `impl`, which all ask the rules that a call asks."""

import copy
import pickle
import shutil
import warnings

import pytest
import tiny
import torch

import gemcut
from gemcut.backend.routes import _warned
from gemcut.backend.torch import dispatch as dispatching
from gemcut.errors import CoreError, SlowPathError
from gemcut.models.explaining import explain as explaining
from gemcut.models.explaining.explain import explain_on
from gemcut.models.loading.outline import outline
from gemcut.routing import CublasScope, GemmDispatch
from gemcut.routing.devices import CPU, Device

NO_CORE = Device("H100", (9, 0), no_core="there is no nvcc")


@pytest.fixture
def model():
    blocks = [torch.nn.Sequential(torch.nn.Linear(128, 256), torch.nn.Linear(256, 128)) for _ in range(6)]
    return gemcut.quantize(torch.nn.Sequential(*blocks).bfloat16(), "int4", skip="5.1")


def test_the_cpu_path_owns_up_to_its_copies(model):
    explanation = gemcut.explain(model)
    model(torch.randn(1, 128).bfloat16())
    layers = [layer for layer in model.modules() if isinstance(layer, gemcut.Linear)]
    assert (
        explanation.expanded_bytes == sum(layer.matmul.eager._kept.nbytes for layer in layers) == 11 * 2**16
    )
    assert explanation.weight_bytes == sum(
        tensor.nbytes for tensor in (*model.parameters(), *model.buffers())
    )
    assert "720.9 kB" in str(explanation)


def test_another_gpu_is_explained_without_being_here(model):
    explanation = gemcut.explain(model, rows=500, gpu="T4")
    assert [layer.kernel for layer in explanation.layers] == ["dequantize+cublas"] * 11 + ["torch"]
    assert explanation.expanded_bytes == 0
    text = str(explanation)
    assert "mma_sync.bf16" in text and "sm_80" in text and "never run" in text
    assert "never run" not in str(gemcut.explain(model, gpu="h200"))


def test_a_gpu_without_a_core_is_reported_and_refused_by_strict_mode(model, monkeypatch):
    monkeypatch.setattr(dispatching, "describe", lambda device: NO_CORE)
    assert "eager (SLOW)" in str(gemcut.explain(model))
    with pytest.raises(SlowPathError, match=r"0\.0 \(and 10 more layers\).*there is no nvcc"):
        explaining.require_fast(model)


@pytest.mark.gpu
def test_without_a_core_a_layer_warns_and_is_still_right(monkeypatch):
    def refuse():
        raise gemcut.errors.CoreError("this core is for another GPU")

    layer = gemcut.Linear.from_float(torch.randn(64, 128, device="cuda"), "nvfp4")
    x = torch.randn(2, 128, device="cuda").bfloat16()
    monkeypatch.setattr("gemcut.backend.routes.load_core", refuse)
    monkeypatch.setattr(dispatching, "describe", dispatching.describe.__wrapped__)
    with pytest.warns(gemcut.SlowPathWarning, match="for another GPU"):
        assert torch.equal(layer(x), (x.float() @ layer.dequantize().T).bfloat16())


def test_wrong_arguments(model):
    for arguments, message in [
        ((model, 0), "at least 1"),
        ((model, 1, "z80"), "a100"),
        (("gpt2",), "gemcut.load"),
    ]:
        with pytest.raises(gemcut.GemcutError, match=message):
            gemcut.explain(*arguments)


def kernels(model, rows=1, gpu="h100"):
    return {layer.name.rpartition(".")[2]: layer.kernel for layer in gemcut.explain(model, rows, gpu).layers}


@pytest.fixture
def folder(tmp_path):
    tiny.saved(tmp_path, dtype=torch.bfloat16)
    return tmp_path


def test_a_model_resolves_its_levers_once_and_carries_them(folder, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setenv("GEMCUT_CUBLAS_GEMM", "attn,head,junk")
        loaded = gemcut.load(folder, "fp8", device="cpu")
        assert len(caplog.records) == 1
        assert set(kernels(gemcut.load(folder, "fp8", dispatch=GemmDispatch())).values()) == {
            "decode",
            "torch",
        }
    dispatch = GemmDispatch(cublas=CublasScope(attn=True, head=True))
    quantized = gemcut.quantize(tiny.model(dtype=torch.bfloat16), "fp8", dispatch=dispatch)
    for model in (loaded, quantized, copy.deepcopy(loaded), pickle.loads(pickle.dumps(quantized))):
        found = kernels(model)
        assert [found[name] for name in ("q_proj", "up_proj", "lm_head")] == [
            "cublaslt-fp8",
            "decode",
            "cublaslt",
        ]


def test_a_pickle_from_before_the_levers_takes_the_environments(monkeypatch):
    for format in ("int4", "fp8", "nvfp4"):
        layer = gemcut.Linear.from_float(torch.randn(16, 64).bfloat16(), format)
        plain = dict(layer.state_dict())
        old = {key: value for key, value in layer.__getstate__().items() if key != "policy"} | {
            "weight": plain
        }
        monkeypatch.setenv("GEMCUT_BATCH_INVARIANT", "1")
        (twin := object.__new__(gemcut.Linear)).__setstate__(old)
        assert torch.equal(twin.dequantize(), layer.dequantize()) and kernels(twin) == {"Linear": "wgmma"}


def test_a_lever_that_is_not_honoured_warns_once(model):
    _warned.clear()
    pinned = gemcut.quantize(tiny.model(), "int4", dispatch=GemmDispatch(w4a16_variant=3))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tiny.output(pinned), tiny.output(pinned)
    assert [str(warning.message)[:46] for warning in caught] == [
        "GEMCUT_W4A16_VARIANT=v3 is not honoured on CPU"
    ]


def test_a_lever_that_applies_to_no_layer_is_noted():
    for format, noted in [("int4", True), ("fp8", False)]:
        layer = gemcut.Linear.from_float(torch.ones(16, 64), format, dispatch=GemmDispatch(cublas_fp8=True))
        assert ("none of them applies" in str(gemcut.explain(layer))) == noted


def test_the_compiled_implementation_raises_where_it_cannot_run(folder):
    with pytest.raises(CoreError, match=r"q_proj cannot run.*on the CPU"):
        gemcut.load(folder, "int4", device="cpu", impl="c")
    layer = gemcut.Linear.from_float(torch.randn(16, 64), "int4", impl="c")
    for x in (torch.ones(64), torch.ones(64, requires_grad=True)):
        with pytest.raises(CoreError, match="on the CPU"):
            layer(x)


def test_strict_mode_raises_at_a_call_and_eager_does_not_warn(monkeypatch):
    monkeypatch.setattr(dispatching, "describe", lambda *place: NO_CORE)
    weight, x = torch.randn(16, 64).bfloat16(), torch.ones(64).bfloat16()
    with pytest.raises(SlowPathError, match="there is no nvcc"):
        gemcut.Linear.from_float(weight, "int4", strict=True)(x)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        gemcut.Linear.from_float(weight, "int4", impl="eager")(x)


def test_a_kernel_that_model_toml_declares_absent_is_passed_over(folder, tmp_path_factory):
    (folder / "MODEL.toml").write_text('[expected_absent.wgmma]\nwgmma_kernel = "it drifts"\n')
    gemcut.save(
        gemcut.load(folder, "int4", device="cpu"), saved := tmp_path_factory.mktemp("saved") / "model"
    )
    layer = gemcut.explain(gemcut.load(saved, device="cpu"), 99, "h100").layers[0]
    assert (layer.kernel, dict(layer.passed_over)["wgmma"]) == (
        "tiled",
        "MODEL.toml declares it absent: it drifts",
    )
    assert kernels(gemcut.quantize(gemcut.load(folder, device="cpu"), "int4"), 99)["q_proj"] == "tiled"
    (folder / "MODEL.toml").write_text('[expected_absent.wgmma]\nwgma = "it drifts"\n')
    with pytest.raises(gemcut.GemcutError, match="no such kernel"):
        gemcut.load(folder, "int4")


def test_layers_without_an_fp4_kernel_are_named():
    dispatch = GemmDispatch(cutlass_nvfp4_attn_o=True)
    model = gemcut.quantize(tiny.model(dtype=torch.bfloat16), "nvfp4", dispatch=dispatch)
    named = tuple(f"model.layers.{block}.self_attn.o_proj" for block in (0, 1))
    for gpu, lacking in [("h100", named), ("a100", named), (None, named), ("b200", ()), ("rtx5090", ())]:
        assert gemcut.explain(model, gpu=gpu).without_fp4_kernel == lacking


def test_levers_keep_the_fused_loop_and_an_absent_kernel_does_not(tmp_path):
    def loop(**levers):
        model = gemcut.load(tmp_path, "fp8", device="cpu", dispatch=GemmDispatch(**levers))
        return gemcut.explain(model, gpu="h100").loop

    tiny.saved(tmp_path, dtype=torch.bfloat16)
    assert (
        loop().kind == loop(batch_invariant=True).kind == loop(cublas=CublasScope(ffn=True)).kind == "fused"
    )
    (tmp_path / "MODEL.toml").write_text('[expected_absent.attention]\nattention_kernel = "planted"')
    assert loop().kind == "graph" and "planted" in loop().reason


def test_an_outline_is_explained_where_there_is_no_gpu(tmp_path):
    assert explain_on(outline(tiny.saved(tmp_path), "int4"), 1, CPU).loop.kind == "stock"


def assert_same_explanation(outlined, loaded):
    for rows, gpu in [(1, "a100"), (999, "h100")]:
        assert gemcut.explain(outlined, rows, gpu).as_dict() == gemcut.explain(loaded, rows, gpu).as_dict()


@pytest.mark.parametrize("sample", tiny.all_samples(), ids=lambda folder: folder.name)
def test_the_config_alone_explains_a_quantised_checkpoint(sample, tmp_path):
    shutil.copytree(sample, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    outlined = outline(tmp_path / "bare", dtype="bfloat16")
    loaded = gemcut.load(sample, device="cpu", dtype="bfloat16")
    if "actorder" not in sample.name:
        return assert_same_explanation(outlined, loaded)
    # Only its values show that some layers of this one are in order after all.
    assert kernels(outlined) == kernels(loaded)
    assert 1 < gemcut.explain(outlined, gpu="t4").weight_bytes / gemcut.explain(loaded).weight_bytes < 1.01


@pytest.mark.parametrize(
    ("kind", "format", "options"),
    [
        ("llama", None, {}),
        ("llama", "dense", {"skip": ["up_proj"]}),
        ("qwen2", "int4", {"head": True, "group_size": 32}),
        ("gpt2", "fp8", {"group_size": -1}),
        ("gpt_neox", "int4", {"skip": ["dense"]}),
        ("mixtral", "nvfp4", {}),
        ("qwen2_moe", "fp8", {}),
    ],
)
def test_the_config_alone_explains_what_load_and_save_would_make(tmp_path, kind, format, options):
    tiny.saved(tmp_path / "plain", kind, torch.bfloat16)
    loaded = gemcut.load(tmp_path / "plain", format, device="cpu", **options)
    assert_same_explanation(outline(tmp_path / "plain", format, **options), loaded)
    if tiny.packed(loaded):
        with warnings.catch_warnings(action="ignore"):
            gemcut.save(loaded, tmp_path / "saved")
        assert_same_explanation(outline(tmp_path / "saved"), gemcut.load(tmp_path / "saved", device="cpu"))
