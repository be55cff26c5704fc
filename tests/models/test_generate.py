"""The fast loop of `generate`, against the stock loop over the same quantised layers."""

import copy
import gc
import pickle
import threading
import weakref

import pytest
import torch
import transformers
from generation import MODELS, assert_same_logits, build, last_loop, prompt, stock
from generation import device as device

import gemcut
from gemcut.models.generation import decoder, session
from gemcut.routing.crossovers import FUSED_ROWS, W8A16_ROWS

pytestmark = pytest.mark.filterwarnings("ignore::gemcut.SlowPathWarning")
gpu = pytest.mark.gpu


@pytest.mark.parametrize("name", MODELS)
def test_logits_agree_at_each_step(device, name):
    model = build(name, device, dtype=torch.float16 if device == "cuda" else None)
    assert_same_logits(model, prompt(model, 5))
    assert_same_logits(model, prompt(model, 70, 3, 21))
    assert_same_logits(model, prompt(model, *range(1, FUSED_ROWS + 2)), 3)
    assert last_loop(model).kind == (MODELS[name][2] if device == "cuda" else "graph"), last_loop(
        model
    ).reason


@gpu
@pytest.mark.parametrize("format", ["int4", "fp8", "nvfp4"])
@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_every_format_and_batch_size_in_bfloat16(name, format):
    model = build(name, format=format)
    for rows in (1, 8, FUSED_ROWS, FUSED_ROWS + 1, W8A16_ROWS, 100, 300):
        # FP8 activations turn the loops' small differences into different roundings.
        limit = 0.15 if format == "fp8" and rows > W8A16_ROWS else None
        assert_same_logits(model, prompt(model, *(4 + row % 90 for row in range(rows))), 4, limit)
        assert last_loop(model).kind == "fused", last_loop(model).reason


@gpu
@pytest.mark.parametrize(
    ("part", "change", "reason"),
    [
        ("LlamaMLP", lambda y: y * 1.2, "the output of model.layers.0 is not"),
        ("LlamaRMSNorm", lambda y: y * 1.2, "the output of model.layers.0.self_attn.q_proj is not"),
        ("LlamaMLP", lambda y: y.clamp(max=1000), "it computes clamp"),
    ],
)
def test_a_model_is_fused_for_what_it_computes_and_not_for_its_name(part, change, reason, monkeypatch):
    model, kind = build(), getattr(transformers.models.llama.modeling_llama, part)
    assert gemcut.explain(model).loop.kind == "fused"
    monkeypatch.setattr(kind, "forward", lambda self, x, forward=kind.forward: change(forward(self, x)))
    assert_same_logits(model, prompt(model, 5), 3)
    assert last_loop(model).kind == "graph" and reason in last_loop(model).reason


@gpu
@pytest.mark.hub
def test_pythia():
    model = gemcut.load("EleutherAI/pythia-14m", "int4", dtype=torch.float16)
    # Its attention scores are so large that float16 alone moves its logits by 3%.
    assert_same_logits(model, prompt(model, 9, 20), 24, limit=6e-2)
    assert last_loop(model).kind == "graph"


@pytest.mark.parametrize("name", ["qwen2-mixed-windows", "neox"])
def test_the_cache_grows_with_the_answer_and_serves_later_calls(device, name, monkeypatch):
    monkeypatch.setattr(session, "CAPACITY_STEP", 8)
    monkeypatch.setattr(session, "HEADROOM", 4)
    model = build(name, device)
    for lengths, tokens in [((6, 2), 30), ((9, 4), 3), ((30,), 10), ((3,), 1), ((3,), 2), ((1,), 20)]:
        assert_same_logits(model, prompt(model, *lengths), tokens)
        assert model._gemcut_decoder.session.state.capacity <= 4 * (max(lengths) + tokens + 8)


class Collect:
    def __init__(self):
        self.seen = []

    def put(self, tokens):
        self.seen.append(tokens.tolist())

    def end(self):
        self.seen.append("end")


class Scripted(transformers.LogitsProcessor):
    """Replaces the scores with a function of the last token, so that rounding cannot part two loops."""

    def __init__(self, device):
        self.table = torch.randn(200, 200, device=device) * 2

    def __call__(self, input_ids, scores):
        return self.table[input_ids[:, -1]].masked_fill(scores.isinf(), -torch.inf)


class AfterToken(transformers.StoppingCriteria):
    def __call__(self, input_ids, scores, **kwargs):
        return input_ids[:, -1] % 5 == 0


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "top_k": 20, "top_p": 0.9, "temperature": 0.7},
        {"do_sample": True, "num_return_sequences": 2, "eos_token_id": list(range(2, 30))},
        {"eos_token_id": list(range(2, 60)), "min_new_tokens": 3},
        {"no_repeat_ngram_size": 1, "suppress_tokens": [7]},
        {"do_sample": True, "stopping_criteria": [AfterToken()]},
    ],
)
@pytest.mark.parametrize("lengths", [(6,), (6, 2, 4)])
def test_generate_keeps_its_meaning(device, options, lengths):
    model = build(device=device)
    inputs, script, outcomes = prompt(model, *lengths), Scripted(device), []
    for one in (model, stock(model)):
        torch.manual_seed(1)
        streamer = Collect()
        result = one.generate(
            **inputs, **options, max_new_tokens=25, streamer=streamer, logits_processor=[script],
            return_dict_in_generate=True, output_scores=True,
        )  # fmt: skip
        scores = torch.stack(result.scores).tolist()
        outcomes.append(
            (result.sequences.tolist(), streamer.seen, scores, torch.rand(1, device=device).item())
        )
    assert last_loop(model).kind != "stock"
    assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize("name", ["llama", "mistral-window"])
def test_the_returned_cache_is_the_callers_and_can_be_continued(device, name):
    model = build(name, device)
    inputs = prompt(model, 12)
    fast, slow = assert_same_logits(model, inputs, 6)
    model.generate(**prompt(model, 12), max_new_tokens=6)
    key, options = decoder._OUTPUT_CACHE, {"return_dict_in_generate": True, "output_logits": True}
    ours, theirs = (
        model.generate(one.sequences, max_new_tokens=1, **{key: one[key]}, **options).logits[0]
        for one in (fast, slow)
    )
    assert (ours - theirs).norm() <= 4e-2 * theirs.norm()
    assert "its own cache" in last_loop(model).reason


def test_what_the_fast_loop_cannot_serve_takes_the_stock_loop(device):
    model = build("dynamic-rope", device)
    inputs, twin = prompt(model, 6, 4), stock(model)
    embeds = model.get_input_embeddings()(inputs["input_ids"])
    for options, reason in [
        ({"num_beams": 2}, "beam search"),
        ({"use_cache": False}, "use_cache"),
        ({"output_hidden_states": True}, "hidden states"),
        ({"attention_mask": inputs["attention_mask"].flip(1)}, "padded on the left"),
        ({"position_ids": torch.arange(9, 15, device=device).expand(2, 6)}, "position ids"),
        ({"inputs_embeds": embeds}, "inputs_embeds"),
        ({"max_new_tokens": 5000, "stopping_criteria": [AfterToken()]}, "rescale"),
    ]:
        options = {"max_new_tokens": 4} | inputs | options
        assert torch.equal(model.generate(**options), twin.generate(**options))
        assert last_loop(model).kind == "stock" and reason in last_loop(model).reason
        assert reason in str(gemcut.explain(model))
    model.generate(**inputs, max_new_tokens=4)
    assert last_loop(model).kind != "stock"


@pytest.mark.parametrize("named", [30, 8])
def test_a_callers_length_criterion_overrules_the_config(device, named, monkeypatch):
    def move_the_end(input_ids, scores, **kwargs):
        criterion.max_length = 30
        return input_ids[:, 0] < 0

    monkeypatch.setattr(session, "CAPACITY_STEP", 8)
    model, criterion = build(device=device), transformers.MaxLengthCriteria(named)
    inputs = prompt(model, 5) | {"stopping_criteria": [criterion, move_the_end]}
    assert_same_logits(model, inputs, 25, max_new_tokens=2)


def test_replaced_input_preparation_is_honoured(device):
    model, calls = build(device=device), []
    original = model.prepare_inputs_for_generation
    model.prepare_inputs_for_generation = lambda *args, **kwargs: calls.append(1) or original(*args, **kwargs)
    model.generate(prompt(model, 5)["input_ids"], max_new_tokens=4)
    assert len(calls) == 4 and "generation code of its own" in last_loop(model).reason


def test_hooks_see_every_step(device):
    model, calls = build(device=device), []
    inputs = prompt(model, 5)
    model.generate(**inputs, max_new_tokens=4)
    with model.model.layers[1].mlp.up_proj.register_forward_hook(lambda *seen: calls.append(1)):
        model.generate(**inputs, max_new_tokens=4)
        assert "model.layers.1.mlp.up_proj has a forward hook" in gemcut.explain(model).loop.reason
    assert len(calls) == 4
    assert gemcut.explain(model).loop.kind != "stock"
    assert "training" in gemcut.explain(model.train()).loop.reason


def test_changes_to_the_model_reach_the_next_call(device):
    model, other = build("llama-biases", device), build("llama-biases", device)
    inputs, block = prompt(model, 7), model.model.layers[1]
    for change in [
        lambda: None,
        lambda: block.input_layernorm.weight.data.mul_(-1.5),
        lambda: block.self_attn.v_proj.bias.data.add_(1),
        lambda: setattr(block.self_attn, "scaling", 0.02),
        lambda: model.load_state_dict(other.state_dict()),
        lambda: setattr(block, "mlp", other.model.layers[0].mlp),
        lambda: model.cpu().to(device),
        lambda: gemcut.release_cache(model),
    ]:
        change()
        assert_same_logits(model, inputs, 3)


def test_inference_mode_comes_and_goes(device):
    model = build(device=device)
    inputs = prompt(model, 7)
    with torch.inference_mode():
        first = model.generate(**inputs, max_new_tokens=5)
    assert torch.equal(model.generate(**inputs, max_new_tokens=5), first)


def test_an_interrupted_call_leaves_the_model_usable(device):
    def interrupt(input_ids, scores):
        if input_ids.shape[1] == 9:
            raise KeyboardInterrupt
        return scores

    model = build(device=device)
    with pytest.raises(KeyboardInterrupt):
        model.generate(**prompt(model, 7), max_new_tokens=5, logits_processor=[interrupt])
    assert_same_logits(model, prompt(model, 7), 5)


def test_a_second_call_at_the_same_time_does_not_share_the_cache(device):
    model = build(device=device)
    outer, inner, results = prompt(model, 7), prompt(model, 7), []
    expected = model.generate(**outer, max_new_tokens=6)

    def call_from_a_thread(input_ids, scores):
        if input_ids.shape[1] == 9:
            thread = threading.Thread(
                target=lambda: results.append(model.generate(**inner, max_new_tokens=6))
            )
            thread.start()
            thread.join()
        return scores

    assert torch.equal(
        model.generate(**outer, max_new_tokens=6, logits_processor=[call_from_a_thread]), expected
    )
    assert torch.equal(results[0], stock(model).generate(**inner, max_new_tokens=6))


def test_the_model_is_still_the_model_that_users_know(device):
    model = build(device=device)
    twin, inputs = stock(model), prompt(model, 5)
    expected = model.generate(**inputs, max_new_tokens=5)
    assert type(twin) is transformers.LlamaForCausalLM and isinstance(model, type(twin))
    assert str(model) == str(twin) and model.state_dict().keys() == twin.state_dict().keys()
    assert torch.equal(model(**inputs).logits, twin(**inputs).logits)
    assert "is off" in gemcut.explain(twin).loop.reason
    del model.save_pretrained
    for again in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(again.generate(**inputs, max_new_tokens=5), expected)
        assert last_loop(again).kind != "stock"


def test_explain_predicts_the_loop_for_another_gpu():
    model = build(device="cpu", dtype=torch.bfloat16)
    assert gemcut.explain(model).loop.kind == "stock"
    assert gemcut.explain(model, gpu="a100").loop.kind == "fused"
    assert "sm_80" in gemcut.explain(model, gpu="t4").loop.reason
    assert gemcut.explain(build("neox", "cpu", dtype=torch.bfloat16), gpu="h100").loop.kind == "graph"
    with pytest.raises(gemcut.GemcutError, match="has no `generate`"):
        gemcut.set_fast_generate(torch.nn.Linear(2, 2))


@gpu
def test_the_cache_can_be_released_and_goes_with_the_model():
    model = build()
    model.generate(**prompt(model, 5), max_new_tokens=3)
    cache = weakref.ref(model._gemcut_decoder.session.state.keys[0])
    gemcut.release_cache(model)
    assert cache() is None
    model.generate(**prompt(model, 5), max_new_tokens=3)
    gc.collect()
    cache, alive = weakref.ref(model._gemcut_decoder.session.state.keys[0]), weakref.ref(model)
    del model
    assert cache() is None and alive() is None
