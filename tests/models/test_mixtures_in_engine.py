"""Which loop a mixture takes. `MODELS` holds each architecture to the logits of transformers."""

import re

import pytest
import torch
from generation import MODELS, assert_same_logits, build, last_loop, prompt, with_lora

import gemcut
from gemcut.models.generation import decoder
from gemcut.routing import GemmDispatch

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
MIXTURES = [name for name, (_, settings, _) in MODELS.items() if "num_experts_per_tok" in settings]


@pytest.fixture
def fast_on_cpu(monkeypatch):
    monkeypatch.setattr(decoder, "on_gpu", lambda model: True)


@pytest.mark.parametrize("name", MIXTURES)
def test_explain_names_the_kernels_and_the_loop(name):
    model = build(name, "cpu", "fp8", torch.bfloat16)
    for rows, kernel in ((1, "by-token"), (64, "grouped")):
        found = gemcut.explain(model, rows, gpu="a100")
        assert found.loop.kind == "fused" and not any("one by one" in note for note in found.notes)
        assert {layer.kernel for layer in found.layers if ".experts." in layer.name} == {kernel}


@pytest.mark.parametrize(
    ("gpu", "options", "cause"),
    [("t4", {}, "sm_80"), ("h100", {"dispatch": GemmDispatch(batch_invariant=True)}, "a lever")],
)
def test_experts_without_a_kernel_keep_the_stock_loop_and_say_why(gpu, options, cause):
    model = gemcut.quantize(build("mixtral", "cpu", None, torch.float16), "int4", **options)
    found = gemcut.explain(model, gpu=gpu)
    assert found.loop.kind == "stock" and re.search(f"router's choice.*{cause}", found.loop.reason), (
        found.loop
    )
    assert any("one by one" in note and cause in note for note in found.notes)


@pytest.mark.parametrize("name", ["granitemoe", "gpt-oss"])
def test_many_requests_at_once(name):
    model, prompts = build(name, "cpu"), [[5, 6, 7], list(range(2, 30))]
    done = gemcut.Engine(model).generate(prompts, max_new_tokens=3, logprobs=True)
    for ids, result in zip(prompts, done, strict=True):
        logits = model(torch.tensor([[*ids, *result.tokens]])).logits[0, len(ids) - 1 : -1]
        torch.testing.assert_close(torch.tensor(result.logprobs), logits.log_softmax(1).amax(1))


def test_plain_experts_are_fused_on_the_cpu_alone(fast_on_cpu):
    model = build("qwen2-moe", "cpu", None)
    assert_same_logits(model, prompt(model, 9, 4), 3)
    assert last_loop(model).kind == "fused"
    assert "experts are not quantised" in gemcut.explain(model.bfloat16(), gpu="h100").loop.reason


def test_a_router_that_computes_something_else_is_not_fused(fast_on_cpu):
    model = build("glm4-moe", "cpu")
    model.model.layers[1].mlp.gate.routed_scaling_factor *= 1.02
    assert "logits differ" in gemcut.explain(model).loop.reason


def test_adapters_beside_the_experts_are_fused_and_one_on_the_router_is_not(fast_on_cpu):
    model = with_lora(build("gpt-oss", "cpu"))
    assert_same_logits(model, prompt(model, 9, 4), 3)
    assert last_loop(model).kind == "fused"
    model = with_lora(build("mixtral", "cpu"), target_modules=["q_proj"], target_parameters=["gate.weight"])
    assert "mlp.gate has an adapter" in gemcut.explain(model).loop.reason


def test_new_weights_of_experts_and_routers_are_followed(fast_on_cpu):
    model = build("gpt-oss", "cpu")
    assert_same_logits(model, prompt(model, 5), 2)
    model.load_state_dict(build("gpt-oss", "cpu").state_dict())
    assert_same_logits(model, prompt(model, 5), 2)
    assert last_loop(model).kind == "fused"
