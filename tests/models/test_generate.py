"""The fast loops of `generate`, against the stock loop over the same quantised layers."""

import copy
import pickle
import threading

import pytest
import tokenizers
import torch
import transformers
from generation import (
    LIMITS,
    OUTPUTS,
    Follow,
    assert_close_logits,
    assert_same_logits,
    build,
    last_loop,
    prompt,
    stock,
    with_lora,
)
from generation import device as device
from routes import gpu as this_gpu
from routes import launches

import gemcut
from gemcut.engine import batch, scheduler
from gemcut.engine.runner import Runner
from gemcut.models.generation import engine_client, forward
from gemcut.routing import methods
from gemcut.routing.crossovers import FUSED_FP8_ROWS, FUSED_ROWS, W8A16_ROWS

pytestmark = pytest.mark.filterwarnings("ignore::gemcut.SlowPathWarning")
gpu = pytest.mark.gpu


@gpu
def test_norms_and_gates_round_to_fp8_in_place_of_a_launch_and_change_no_bit(monkeypatch):
    if reason := methods.W8A8.unavailable(this_gpu()):
        pytest.skip(reason)
    model = build("llama-biases", format="fp8", dtype=torch.bfloat16, hidden_size=640, intermediate_size=768)
    options, outcomes = prompt(model, FUSED_FP8_ROWS + 3) | {"max_new_tokens": 1} | OUTPUTS, []
    for rows in (FUSED_FP8_ROWS, 1 << 30):
        monkeypatch.setattr("gemcut.engine.parts.projection.FUSED_FP8_ROWS", rows)
        gemcut.release_cache(model)
        logits = model.generate(**options).logits[0]
        names = launches(lambda: model.generate(**options))
        outcomes.append((logits, sum("quantize_rows" in name for name in names)))
    (fused, fewer), (apart, more) = outcomes
    assert torch.equal(fused, apart) and more - fewer == 3 * model.config.num_hidden_layers


@gpu
@pytest.mark.parametrize("format", ["int4", "fp8", "nvfp4"])
@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_every_format_and_batch_size_in_bfloat16(name, format):
    """The engine is as near to float32 as the stock loop, whose FP8 layers round their activations too."""
    model = build(name, format=format, dtype=torch.bfloat16, intermediate_size=640)
    exact, twin = stock(model).cpu().float(), stock(model)
    for rows in (1, 8, FUSED_ROWS, FUSED_ROWS + 1, W8A16_ROWS, 100, 300):
        inputs, options = (
            prompt(model, *(4 + row % 30 for row in range(rows))),
            {"max_new_tokens": 4} | OUTPUTS,
        )
        fast = model.generate(**inputs, **options)
        slow = twin.generate(**inputs, **options, logits_processor=[Follow(fast.sequences)])
        on_cpu = {name: value.cpu() for name, value in inputs.items()}
        truth = exact.generate(**on_cpu, **options, logits_processor=[Follow(fast.sequences.cpu())])
        ours, theirs = (
            (torch.stack(one.logits).cpu() - torch.stack(truth.logits)).norm(dim=2) for one in (fast, slow)
        )
        assert ours.mean() <= 1.4 * theirs.mean() and ours.max() <= 2 * theirs.max()
        assert last_loop(model).kind == "fused", last_loop(model).reason


@pytest.mark.parametrize("plain", [None, "k_proj", "up_proj", "layers.1.mlp.down_proj", "self_attn"])
def test_plain_layers_run_in_the_engine(device, plain):
    model = build("llama-biases", device, plain and "int4", skip=plain or ())
    for lengths in [(9,), (9, 4), (3,) * 20]:
        assert_same_logits(model, prompt(model, *lengths), 4)
    assert last_loop(model).kind == "fused", last_loop(model).reason


def test_mixed_formats_run_in_the_engine(device):
    model = build("llama-biases", device, skip=["v_proj", "down_proj"])
    gemcut.quantize(gemcut.quantize(model, "nvfp4", skip="down_proj"), "fp8")
    assert {layer.format for layer in model.modules() if isinstance(layer, gemcut.Linear)} == {
        "int4",
        "nvfp4",
        "fp8",
    }
    assert_same_logits(model, prompt(model, 9, 4), 4)
    assert last_loop(model).kind == "fused", last_loop(model).reason


@pytest.mark.parametrize(
    "options",
    [{}, {"r": 3, "target_modules": ["q_proj", "v_proj"]}, {"lora_bias": True},
     {"use_rslora": True, "rank_pattern": {"up_proj": 20}}],
    ids=str,
)  # fmt: skip
@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_lora_runs_in_the_engine(device, options):
    model = with_lora(build("llama-biases", device), **options)
    for lengths in [(9,), (30, 24), (3,) * 20]:
        assert_same_logits(model, prompt(model, *lengths), 4)
    assert last_loop(model).kind == "fused", last_loop(model).reason


@pytest.mark.parametrize("name", ["qwen2-mixed-windows", "llama"])
def test_long_prompts_and_large_batches_go_in_pieces(device, name, monkeypatch):
    monkeypatch.setattr(scheduler, "STEP_TOKENS", 50)
    monkeypatch.setattr(batch, "FIRST_CAPACITY", 8)
    model = build(name, device)
    for lengths in [(151,), (49, 3, 1, 120, 50), (2,) * 70]:
        assert_same_logits(model, prompt(model, *lengths), 3)
    assert_same_logits(model, prompt(model, 40, 23), 3, prefill_chunk_size=16)


@gpu
def test_steps_too_large_for_a_graph():
    model = build("qwen2-mixed-windows")
    for lengths in [(1500,), (1200,) * 5, (2, 3) * 600]:
        assert_same_logits(model, prompt(model, *lengths), 3)


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_a_rotary_embedding_may_rescale_itself(device, kind):
    factors = {"short_factor": [1.5] * 32, "long_factor": [4.0] * 32, "original_max_position_embeddings": 16}
    rope = {"rope_type": kind, "rope_theta": 1e4, "factor": 4.0} | (factors if kind == "longrope" else {})
    model = build(
        "llama", device, rope_parameters=rope, max_position_embeddings=16 if kind == "dynamic" else 64
    )
    for length in (9, 3, 30, 3):
        assert_same_logits(model, prompt(model, length), 12)
        assert last_loop(model).kind == "fused", last_loop(model).reason
    model.generate(**prompt(model, 9), max_new_tokens=12, use_cache=False)
    assert "use_cache is off" in last_loop(model).reason


@gpu
@pytest.mark.hub
def test_pythia():
    model = gemcut.load("EleutherAI/pythia-14m", "int4", dtype=torch.float16)
    # Its attention scores are so large that float16 alone moves its logits by 3%.
    assert_same_logits(model, prompt(model, 9, 20), 24, limit=6e-2)
    assert last_loop(model).kind == "graph"


@pytest.mark.parametrize("name", ["qwen2-mixed-windows", "neox"])
def test_the_cache_grows_with_the_answer_and_serves_later_calls(device, name, monkeypatch):
    monkeypatch.setattr(forward, "CAPACITY_STEP", 8)
    monkeypatch.setattr(forward, "HEADROOM", 4)
    monkeypatch.setattr(engine_client, "SPARE_TOKENS", 0)
    model = build(name, device)
    for lengths, tokens in [((6, 2), 30), ((9, 4), 3), ((30,), 10), ((3,), 1), ((3,), 2), ((1,), 20)]:
        assert_same_logits(model, prompt(model, *lengths), tokens)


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


def tokenizer():
    words = ["<pad>", *"abcdefw0123456789", *(f"w{number}" for number in range(182))]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({word: index for index, word in enumerate(words)}, []))
    core.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>")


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
        {"do_sample": True, "stop_strings": ["w1", "w20"], "eos_token_id": 5},
        {"no_repeat_ngram_size": 1, "suppress_tokens": [7]},
        {"do_sample": True, "stopping_criteria": [AfterToken()]},
    ],
)
@pytest.mark.parametrize("lengths", [(6,), (6, 2, 4)])
def test_generate_keeps_its_meaning(device, options, lengths):
    model = build(device=device)
    inputs, script, outcomes = prompt(model, *lengths), Scripted(device), []
    options = options | ({"tokenizer": tokenizer()} if "stop_strings" in options else {})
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


@pytest.mark.parametrize(
    "first", [[], [lambda input_ids, scores: scores.roll(1, 1)]], ids=["alone", "after-own"]
)
@pytest.mark.parametrize(
    "options",
    [{"top_k": 0}, {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 3.0},
     {"top_k": 0, "top_p": 0.9, "min_p": 0.05}, {"typical_p": 0.5},
     {"do_sample": False, "repetition_penalty": 3.0}],
    ids=str,
)  # fmt: skip
def test_a_seed_gives_the_same_tokens_with_the_fused_sampler(device, options, first):
    """Asking for the scores makes transformers' own processors run, on the same logits."""
    model, outcomes = build(device=device), []
    inputs, options = prompt(model, 9, 2, 5), {"do_sample": True, "max_new_tokens": 20} | options
    for wants_scores in (False, True):
        torch.manual_seed(1)
        result = model.generate(
            **inputs,
            **options,
            logits_processor=first,
            return_dict_in_generate=True,
            output_scores=wants_scores,
        )
        outcomes.append((result.sequences.tolist(), torch.rand(1, device=device).item()))
    assert outcomes[0] == outcomes[1]


def test_scores_that_are_no_distribution_raise_and_harm_nothing(device):
    model = build(device=device)
    with pytest.raises(gemcut.errors.SamplingError, match="NaN"):
        model.generate(
            **prompt(model, 5),
            max_new_tokens=4,
            do_sample=True,
            logits_processor=[lambda ids, s: s * torch.nan],
        )
    assert_same_logits(model, prompt(model, 5), 3)


@pytest.mark.parametrize("name", ["qwen2-mixed-windows", "llama-gelu"])
def test_inputs_embeds(device, name):
    model = build(name, device)
    inputs = prompt(model, 19, 4)
    embeddings = model.get_input_embeddings()(inputs.pop("input_ids")).detach()
    kept = embeddings.clone()
    assert_same_logits(model, inputs | {"inputs_embeds": embeddings}, 5)
    assert torch.equal(embeddings, kept)


@pytest.mark.parametrize("name", ["llama", "llama-gelu"])
def test_gaps_in_the_mask_and_the_callers_positions(device, name):
    model = build(name, device)
    inputs = prompt(model, 19, 12)
    inputs["attention_mask"][:, 9:12] = 0
    assert_same_logits(model, inputs, 4)
    assert_same_logits(
        model, inputs | {"position_ids": torch.arange(5, 43, 2, device=device).expand(2, 19)}, 4
    )


@pytest.mark.parametrize("name", ["llama", "qwen2-mixed-windows"])
def test_the_prompt_runs_once_for_all_returned_sequences(device, name, monkeypatch):
    model, steps, run = build(name, device), [], Runner.run
    inputs = prompt(model, 37, 16)
    monkeypatch.setattr(
        Runner, "run", lambda self, cache, step, x, at: steps.append(len(x)) or run(self, cache, step, x, at)
    )
    gemcut.explain(model), steps.clear()
    fast = model.generate(**inputs, max_new_tokens=20, do_sample=True, num_return_sequences=3, **OUTPUTS)
    assert steps == [37 + 16] + [6] * 19 and len(set(map(tuple, fast.sequences.tolist()))) == 6
    repeated = {name: value.repeat_interleave(3, 0) for name, value in inputs.items()}
    slow = stock(model).generate(
        **repeated, max_new_tokens=20, logits_processor=[Follow(fast.sequences)], **OUTPUTS
    )
    assert_close_logits(fast.logits, slow.logits, LIMITS[model.dtype])


@pytest.mark.parametrize("named", [30, 8])
def test_a_callers_length_criterion_overrules_the_config(device, named, monkeypatch):
    def move_the_end(input_ids, scores, **kwargs):
        criterion.max_length = 30
        return input_ids[:, 0] < 0

    monkeypatch.setattr(forward, "CAPACITY_STEP", 8)
    model, criterion = build(device=device), transformers.MaxLengthCriteria(named)
    inputs = prompt(model, 5) | {"stopping_criteria": [criterion, move_the_end]}
    assert_same_logits(model, inputs, 25, max_new_tokens=2)


def test_changes_to_the_model_reach_the_next_call(device):
    model, other = build("llama-biases", device), build("llama-biases", device)
    inputs, block = prompt(model, 7), model.model.layers[1]
    for change in [
        lambda: None,
        lambda: block.input_layernorm.weight.data.mul_(-1.5),
        lambda: block.self_attn.v_proj.bias.data.add_(1),
        lambda: model.model.rotary_emb.inv_freq.mul_(0.3),
        lambda: setattr(model.model.norm.weight, "data", model.model.norm.weight.data * 2),
        lambda: setattr(block.self_attn, "scaling", 0.02),
        lambda: setattr(block.mlp.up_proj, "bias", None),
        lambda: setattr(block.mlp.up_proj, "bias", block.mlp.gate_proj.bias),
        lambda: setattr(block.mlp, "act_fn", transformers.activations.GELUTanh().eval()),
        lambda: model.load_state_dict(other.state_dict()),
        lambda: setattr(block, "mlp", other.model.layers[0].mlp),
        lambda: setattr(model.model, "layers", model.model.layers[::-1]),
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
