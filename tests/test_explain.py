"""`explain`, strict mode and `impl`, which all ask the rules that a call asks."""

import pytest
import torch

import gemcut
from gemcut.backend.torch import routes
from gemcut.errors import SlowPathError
from gemcut.models import explain as explaining
from gemcut.routing.devices import Device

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
    assert "720.9 kB of expanded copies" in str(explanation)


def test_another_gpu_is_explained_without_being_here(model):
    explanation = gemcut.explain(model, rows=500, gpu="T4")
    assert [layer.kernel for layer in explanation.layers] == ["dequantize+cublas"] * 11 + ["torch"]
    assert explanation.expanded_bytes == 0
    text = str(explanation)
    assert "not decode: it needs mma_sync.bf16 (sm_80 or later)" in text and "never run on T4" in text
    assert "never run" not in str(gemcut.explain(model, gpu="h200"))


def test_a_gpu_without_a_core_is_reported_and_refused_by_strict_mode(model, monkeypatch):
    monkeypatch.setattr(routes, "describe", lambda device: NO_CORE)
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
    monkeypatch.setattr(routes, "describe", routes.describe.__wrapped__)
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
