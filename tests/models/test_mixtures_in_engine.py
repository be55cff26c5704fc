"""Which loop a mixture takes. `MODELS` holds each architecture to the logits of transformers."""

import pytest
import torch
from generation import MODELS, assert_same_logits, build, last_loop, prompt, with_lora

import gemcut
from gemcut.backend.torch.ops import experts as ops
from gemcut.models.generation import decoder

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
MIXTURES = [name for name, (_, settings, _) in MODELS.items() if "num_experts_per_tok" in settings]


@pytest.fixture
def fast_on_cpu(monkeypatch):
    monkeypatch.setattr(decoder, "on_gpu", lambda model: True)


@pytest.mark.parametrize("name", MIXTURES)
def test_only_the_wait_for_the_router_keeps_a_gpu_from_the_engine(name, monkeypatch):
    model = build(name, "cpu", "fp8", torch.bfloat16)
    for waits, kind in ((True, "stock"), (False, "fused")):
        monkeypatch.setattr(ops, "READS_ROUTING_BACK", waits)
        found = gemcut.explain(model, gpu="h100")
        assert found.loop.kind == kind and ("router's choice" in found.loop.reason) == waits, found.loop
        assert any("one by one" in note for note in found.notes) == waits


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
