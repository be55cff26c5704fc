"""Plain layers that follow the levers."""

import copy
import pickle

import pytest
import torch
from reference import BF16, assert_matches
from torch import nn
from transformers import AutoModelForCausalLM, GPT2Config

import gemcut
from gemcut.routing import CublasScope, GemmDispatch

pytestmark = pytest.mark.filterwarnings("ignore:GEMCUT_.*on CPU")

LEVERS = [GemmDispatch(), GemmDispatch(cublas=CublasScope.ALL), GemmDispatch(cutlass_gemm=True)]


def make(dispatch, device, dtype=BF16):
    weight, bias = (torch.randn(shape).to(device, dtype).requires_grad_() for shape in [(72, 136), 72])
    return gemcut.Linear.from_float(weight, "dense", bias, dispatch=dispatch, name="fc1")


@pytest.mark.parametrize("dispatch", LEVERS)
def test_it_multiplies_and_trains_like_a_plain_layer(device, dispatch):
    layer = make(dispatch, device)
    x = torch.randn(2, 5, 137).to(device, BF16)[..., 1:].requires_grad_()
    for twin in (layer, pickle.loads(pickle.dumps(layer))):
        assert_matches(twin(x), x, layer.dequantize(), layer.bias)
        assert twin.policy.dispatch == dispatch and twin(x[:0]).shape == (0, 5, 72)
    inputs, grad = (x, layer.weight, layer.bias), torch.randn(2, 5, 72).to(device, BF16)
    expected = torch.autograd.grad(nn.functional.linear(*inputs), inputs, grad)
    torch.testing.assert_close(torch.autograd.grad(layer(x), inputs, grad), expected, atol=0.1, rtol=0.02)


def test_autocast_compile_and_wrong_inputs(device):
    layer, x = make(LEVERS[1], device, torch.float32), torch.randn(3, 136, device=device)
    with torch.autocast(device, BF16):
        assert_matches(layer(x), x.bfloat16(), layer.weight.detach().bfloat16(), layer.bias.bfloat16())
    layer.bias, x = None, x.bfloat16()
    compiled = torch.compile(layer.bfloat16(), fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x), layer(x))
    compiled(x).sum().backward()
    torch.testing.assert_close(layer.weight.grad, x.sum(0).expand(72, -1))
    for wrong in (x.half(), x[:, 1:], x[0, 0]):
        with pytest.raises(gemcut.GemcutError, match=r"needs its input as torch\.bfloat16 of width 136"):
            layer(wrong)


def test_a_dense_model_keeps_its_weights_ties_and_files(device, tmp_path):
    config = GPT2Config(vocab_size=64, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    plain = AutoModelForCausalLM.from_config(config, dtype=BF16).to(device).eval()
    model = gemcut.quantize(copy.deepcopy(plain), "dense", dispatch=LEVERS[1], skip="c_fc")
    assert model.lm_head.weight is model.transformer.wte.weight
    assert {layer.kernel for layer in gemcut.explain(model, gpu="a100").layers} == {"cublaslt"}

    model.save_pretrained(tmp_path)
    loaded = gemcut.load(tmp_path, "dense", device=device, strict=True, dispatch=LEVERS[2])
    assert {layer.kernel for layer in gemcut.explain(loaded, gpu="a100").layers} == {"cutlass"}
    ids = torch.arange(9, device=device)[None]
    for routed in (model, loaded):
        torch.testing.assert_close(routed.state_dict(), plain.state_dict(), atol=0, rtol=0)
        torch.testing.assert_close(routed(ids).logits, plain(ids).logits, atol=0.01, rtol=0.02)
    assert gemcut.quantize(loaded, "fp8").transformer.h[0].mlp.c_fc.format == "fp8"


def test_wrong_arguments():
    for call in (
        lambda: gemcut.quantize(nn.Linear(8, 8), "dense", group_size=32),
        lambda: gemcut.Linear.from_float(torch.ones(8, 8), "dense", symmetric=False),
        lambda: gemcut.Linear.from_float(torch.ones(8), "dense"),
        lambda: gemcut.Linear.from_float(torch.ones(8, 8).int(), "dense"),
        lambda: gemcut.Linear.from_float(torch.ones(8, 8), "dense", torch.ones(7)),
    ):
        with pytest.raises(gemcut.GemcutError):
            call()
