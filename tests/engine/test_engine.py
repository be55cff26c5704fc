"""`gemcut.Engine` on small models, held to their own forward."""

import gc
import json
import math
import random
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import pytest
import tiny
import torch
import transformers
from generation import build, with_lora
from texts import byte_tokenizer

import gemcut
from gemcut.backend.torch import dispatch, selfcheck
from gemcut.engine import scheduler
from gemcut.engine.network import Network
from gemcut.engine.runner import Runner
from gemcut.errors import ArgumentError, CheckpointError
from gemcut.models.batching.text import Detokenizer

SMALL = {"hidden_size": 128, "intermediate_size": 128}
LIMITS = {"cpu": 2e-4, "cuda": 5e-2}  # of a log-probability


@cache
def shared(name="llama", device="cpu", **changes):
    torch.manual_seed(0)
    return build(name, device, **SMALL, **changes)


def engine_of(model, **settings):
    return gemcut.Engine(model, **{"cache_tokens": 1024} | settings)


def prompts(*lengths):
    rng = random.Random(sum(lengths))
    return [[rng.randrange(3, 200) for _ in range(length)] for length in lengths]


@torch.no_grad()
def own_logprobs(model, answer):
    """Row i is the distribution of token i + 1."""
    ids = torch.tensor([answer.prompt + answer.tokens], device=model.device)
    return model(ids).logits[0, :-1].float().log_softmax(1).cpu(), ids[0, 1:, None].cpu()


def assert_right(model, answers, limit=None):
    for answer in answers:
        logprobs, ids = own_logprobs(model, answer)
        ours = (answer.prompt_logprobs or [None])[1:] + answer.logprobs
        assert len(answer.logprobs) == len(answer.tokens) and ours
        expected = logprobs.gather(1, ids)[-len(ours) :, 0].tolist()
        assert ours == pytest.approx(expected, abs=limit or LIMITS[model.device.type])


def tokens_of(answers):
    return [answer.tokens for answer in answers]


def test_greedy_tokens_are_those_of_generate():
    model, batch = shared(), prompts(1, 16, 37)
    done = engine_of(model).generate(batch, max_new_tokens=[9, 1, 20])
    for answer, prompt, count in zip(done, batch, [9, 1, 20], strict=True):
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)
        assert (answer.prompt + answer.tokens, answer.finish_reason) == (expected[0].tolist(), "length")
        assert answer.logprobs is answer.text is None


@pytest.mark.parametrize(
    "name", ["llama", "mistral-window", "gemma3", "qwen3.5", "nemotron-h", "glm4-moe-lite"]
)
def test_requests_are_apart_under_preemption_chunks_and_shared_prefixes(device, name, monkeypatch):
    monkeypatch.setattr(scheduler, "STEP_TOKENS", 24)
    model = shared(name, device, **({"sliding_window": 36} if name == "mistral-window" else {}))
    engine = engine_of(model, cache_tokens=96)
    first, *others = prompts(40, 3, 14, 15, 29)
    batch = [first, first[:35], *others, first]
    scores = [False, False, True, True, False, True, True]
    done = engine.generate(batch, max_new_tokens=22, temperature=1.0, logprobs=True, prompt_logprobs=scores)
    assert_right(model, done)
    assert [len(one.prompt_logprobs or ()) for one in done] == [0, 0, 3, 14, 0, 29, 40]
    stats = engine.stats()
    assert stats.preemptions and stats.cached_tokens and stats.new_tokens == 7 * 22
    assert (stats.running, stats.waiting, stats.cache_usage) == (0, 0, 0)


def test_top_logprobs_and_a_prompt_that_is_only_scored(device):
    model = shared("llama", device)
    options = {"prompt_logprobs": True, "top_logprobs": [3, 1], "max_new_tokens": [4, 0]}
    answer, scored = done = engine_of(model).generate(prompts(20, 300), **options)
    assert_right(model, done)
    assert (scored.tokens, scored.finish_reason, len(scored.prompt_top_logprobs[-1])) == ([], "length", 1)
    tops = answer.prompt_top_logprobs[1:] + answer.top_logprobs
    for top, row in zip(tops, own_logprobs(model, answer)[0], strict=True):
        assert list(top.values()) == pytest.approx(row.topk(3).values.tolist(), abs=LIMITS[device])
        assert list(top.values()) == pytest.approx(row[list(top)].tolist(), abs=LIMITS[device])


def test_a_seed_gives_one_answer_whatever_shares_its_steps(device):
    engine, (prompt, other) = engine_of(shared("llama", device)), prompts(9, 5)
    options = {"max_new_tokens": 6, "top_p": 0.9}
    alone = tokens_of(engine.generate([prompt], n=3, seed=7, temperature=5.0, **options))
    greedy = engine.generate([other], **options)[0].tokens
    settings = {"seed": [None, 8, 1, 7], "temperature": [5.0, 5.0, 0, 5.0]}
    mixed = tokens_of(engine.generate([prompt, prompt, other, prompt], **settings, **options))
    assert mixed[1:] == [alone[1], greedy, alone[0]]
    assert len({tuple(tokens) for tokens in (*alone, mixed[0])}) == 4


@pytest.mark.parametrize("seeded", [False, True])
def test_draws_follow_the_distribution(device, seeded):
    model, count = shared("llama", device), 400
    options = {"temperature": 0.3, "top_k": 4, "max_new_tokens": 1, "seed": 0 if seeded else None}
    done = engine_of(model).generate([[5]], n=count, **options)
    top = own_logprobs(model, done[0])[0][0].topk(4)
    drawn = Counter(answer.tokens[0] for answer in done)
    assert set(drawn) <= set(top.indices.tolist())
    for token, share in zip(top.indices.tolist(), (top.values / 0.3).softmax(0).tolist(), strict=True):
        assert abs(drawn[token] - count * share) < 4 * math.sqrt(count * share * (1 - share)) + 1


@pytest.mark.parametrize("drafts", [None, 3])
def test_penalties_and_biases_of_each_request(device, drafts):
    model, bias = shared("llama", device), {5: 4.0, 6: 4.0, 7: 3.5}
    settings = {
        "repetition_penalty": [1.0, 1.6, 1.0, 1.0],
        "frequency_penalty": [0, 0, 0.3, 0],
        "presence_penalty": [0, 0, 0.8, 0],
        "logit_bias": [bias, None, bias, None],
    }
    engine = engine_of(model, prompt_lookup_num_tokens=drafts)
    done = engine.generate([[5, 6, 7] * 3] * 4, max_new_tokens=16, **settings)
    assert len({tuple(answer.tokens) for answer in done}) == 4
    for answer, repetition, frequency, presence, biases in zip(done, *settings.values(), strict=True):
        with torch.no_grad():
            logits = model(torch.tensor([answer.prompt + answer.tokens], device=device)).logits[0, 8:-1]
        for index, (token, scores) in enumerate(zip(answer.tokens, logits.float().cpu(), strict=True)):
            for one, value in (biases or {}).items():
                scores[one] += value
            for one, count in Counter(answer.tokens[:index]).items():
                scores[one] -= frequency * count + presence
            for one in {*answer.prompt, *answer.tokens[:index]}:
                scores[one] *= repetition if scores[one] < 0 else 1 / repetition
            assert scores[token] >= scores.max() - LIMITS[device]


def test_what_ends_an_answer(monkeypatch):
    model, batch = shared(), prompts(6)
    free = engine_of(model).generate(batch, max_new_tokens=8)[0].tokens
    monkeypatch.setattr(model.generation_config, "eos_token_id", [199, free[3]])
    settings = {"ignore_eos": [False, True, True], "stop_tokens": [[], [], [free[2]]]}
    done = engine_of(model, context=14).generate(batch * 3, max_new_tokens=None, **settings)
    assert [(one.tokens, one.finish_reason) for one in done] == [
        (free[:4], "stop"),
        (free, "length"),
        (free[:3], "stop"),
    ]


@pytest.mark.parametrize("name", ["llama", "qwen3.5", "glm4-moe-lite"])
def test_a_neighbours_nan_stays_there(device, name):
    model = build(name, device, **SMALL)
    model.get_input_embeddings().weight.data[2] = torch.nan
    engine, (first, second) = engine_of(model, cache_tokens=64), prompts(20, 40)
    with pytest.warns(RuntimeWarning, match="1 of 3 answers"):
        good, bad, later = engine.generate([first, [2] * 20, second], max_new_tokens=5, logprobs=True)
    assert (bad.finish_reason, bad.tokens) == ("error", []) and "NaN" in bad.error
    assert_right(model, [good, later])


def test_requests_are_added_streamed_and_cancelled_while_others_run(device):
    model = shared("llama", device)
    engine, batch = engine_of(model), prompts(20, 7, 33)
    first, doomed = (engine.add(prompt, max_new_tokens=12, logprobs=True) for prompt in batch[:2])
    pieces = list(engine.stream(batch[2], max_new_tokens=4, logprobs=True))
    assert [(len(piece.logprobs), piece.finish_reason) for piece in pieces] == [(1, None)] * 3 + [
        (1, "length")
    ]
    engine.cancel(doomed)
    assert (doomed.finish_reason, len(doomed.tokens), engine.stats().running) == ("cancelled", 4, 1)
    assert [token for piece in engine.stream(first) for token in piece.tokens] == first.tokens
    assert_right(model, [first, doomed])
    for _ in engine.stream(batch[0]):
        break
    assert len(first.tokens) == 12 and len(doomed.tokens) == 4 and engine.stats().cache_usage == 0


def test_threads_share_an_engine(device):
    model = shared("llama", device)
    engine = engine_of(model)
    with ThreadPoolExecutor(4) as pool:
        calls = pool.map(
            lambda n: engine.generate(prompts(n, 9), max_new_tokens=n, logprobs=True), range(3, 9)
        )
        for count, done in enumerate(calls, 3):
            assert [len(answer.tokens) for answer in done] == [count] * 2
            assert_right(model, done)


@pytest.mark.parametrize("fault", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_a_failed_step_loses_no_other_request(monkeypatch, fault):
    model, run, calls = shared(), Runner.run, iter(range(99))

    def failing(*arguments):
        states = run(*arguments)
        if next(calls) == 3:
            raise fault
        return states

    engine = engine_of(model)
    monkeypatch.setattr(Runner, "run", failing)
    other = engine.add(prompts(30)[0], max_new_tokens=9, logprobs=True)
    with pytest.raises(fault):
        engine.generate(prompts(20, 21))
    assert engine.stats().waiting == 1
    assert sum(len(piece.tokens) for piece in engine.stream(other)) == 9
    assert_right(model, [other])


def test_reset_follows_weights_and_adapters(device):
    model, options = build("llama", device, **SMALL), {"max_new_tokens": 3, "logprobs": True}
    engine, batch = engine_of(model), prompts(40)
    assert [engine.generate(batch, **options)[0].cached_tokens for _ in range(2)] == [0, 32]
    model.model.layers[0].input_layernorm.weight.data *= -1
    engine.reset()
    assert_right(model, engine.generate(batch, **options))

    unfinished = engine.add(batch[0], max_new_tokens=9)
    engine.step(), engine.step()
    adapted = with_lora(model)
    engine.reset()
    assert_right(adapted, engine.generate(batch, **options))
    assert sum(len(piece.tokens) for piece in engine.stream(unfinished)) == 9

    with torch.no_grad():  # as an optimiser does, and `reset` is forgotten
        for parameter in (one for one in adapted.parameters() if one.requires_grad):
            parameter.mul_(1.5)
    assert_right(adapted, engine.generate(batch, **options))


@pytest.mark.parametrize("way", ["close", "del"])
def test_memory_comes_back_without_the_collector(device, way):
    engine = engine_of(shared("llama", device), prompt_lookup_num_tokens=2)
    expected = tokens_of(engine.generate(prompts(9), max_new_tokens=3))
    pages, answer = weakref.ref(engine._opened.pipeline.scheduler.cache.pages(0)), engine.add([5])
    engine.step()
    gc.disable()
    try:
        if way == "del":
            del engine
            assert pages() is None
        else:
            engine.close()
            assert pages() is None and answer.finish_reason == "cancelled" and engine.step() == []
            assert tokens_of(engine.generate(prompts(9), max_new_tokens=3)) == expected
    finally:
        gc.enable()


def test_the_default_cache_holds_no_more_than_can_be_used(device):
    engine = gemcut.Engine(shared("llama", device), max_sequences=3)
    assert (engine.context, engine.stats().cache_tokens) == (2048, 3 * 2048)
    assert engine_of(shared("llama", device), cache_tokens=100).context == 112


def test_a_rotary_embedding_that_rescales_sets_the_context():
    factors = {"short_factor": [1.0] * 32, "long_factor": [4.0] * 32, "original_max_position_embeddings": 32}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    model, options = (
        build("llama", "cpu", **SMALL, rope_parameters=rope),
        {"logprobs": True, "max_new_tokens": 4},
    )
    assert_right(model, engine_of(model, context=64).generate(prompts(40), **options))
    engine = engine_of(model)
    assert_right(model, engine.generate(prompts(28), **options))
    with pytest.raises(ArgumentError, match="rescales"):
        engine.add(prompts(32)[0])


HYBRID = {"layer_types": ["conv", "full_attention"], "num_key_value_heads": 2, "intermediate_size": 64}


@pytest.mark.parametrize(("kind", "settings"), [("gpt2", {}), ("mamba", {}), ("lfm2", HYBRID)])
def test_a_model_that_is_not_fused_is_served_with_a_warning(device, kind, settings):
    sizes = {"vocab_size": 200, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        kind, **sizes, **settings, eos_token_id=None, initializer_range=0.2
    )
    model = transformers.AutoModelForCausalLM.from_config(config).to(device).eval()
    with pytest.warns(gemcut.SlowPathWarning, match="one at a time"):
        engine = engine_of(model, cache_tokens=64)
    scores = [True, False, True]
    done = engine.generate(prompts(14, 15, 1), max_new_tokens=20, logprobs=True, prompt_logprobs=scores)
    assert_right(model, done)
    assert engine.stats().preemptions
    with pytest.raises(ArgumentError, match="FP8 cache needs a fused model"):
        gemcut.Engine(model, "fp8")


def test_an_fp8_cache_is_close_and_keeps_requests_apart(device):
    model, batch = shared("gemma3", device), prompts(30, 14, 40)
    options = {"max_new_tokens": 0, "prompt_logprobs": True, "logprobs": True}
    engine = engine_of(model, kv_cache="fp8")
    assert engine._opened.pipeline.scheduler.cache.pages(0).element_size() == 1
    done = engine.generate(batch, **options)
    assert_right(model, done, 0.3)
    exact = engine_of(model).generate(batch, **options)
    assert done[0].prompt_logprobs[1:] != pytest.approx(exact[0].prompt_logprobs[1:], abs=1e-3)

    crowded = engine_of(model, kv_cache="fp8", cache_tokens=96)
    for answer in crowded.generate(batch, max_new_tokens=20, logprobs=True):
        [alone] = engine.generate([answer.prompt + answer.tokens], **options)
        assert answer.logprobs == pytest.approx(
            alone.prompt_logprobs[-20:], abs=0.02 if device == "cpu" else 0.15
        )
    assert crowded.stats().preemptions


@pytest.mark.parametrize(
    "names", [("k_scale", "v_scale"), ("k_proj.k_scale", "v_proj.v_scale"), ("kv_scale",)]
)
def test_an_fp8_cache_takes_the_checkpoints_scales(device, tmp_path, names):
    """Its values are far beyond what E4M3 holds unscaled."""
    plain = tiny.model(initializer_range=0.1)
    for layer in plain.model.layers:
        layer.self_attn.v_proj.weight.data *= 4000
        layer.self_attn.o_proj.weight.data /= 4000
    gemcut.quantize(plain, "fp8", group_size=-1)
    gemcut.save(plain, folder := tmp_path / "model")

    def error(scale=None):
        with tiny.edit_tensors(folder) as tensors:
            for layer in range(2) if scale is not None else ():
                for name in names:
                    value = 0.5 if name.endswith("k_scale") else scale
                    tensors[f"model.layers.{layer}.self_attn.{name}"] = torch.tensor(value)
        model = gemcut.load(folder, device=device, dtype=torch.bfloat16 if device == "cuda" else None)
        [answer] = engine_of(model, kv_cache="fp8").generate(
            [range(3, 40)], max_new_tokens=0, prompt_logprobs=True
        )
        logprobs, ids = own_logprobs(model, answer)
        return (torch.tensor(answer.prompt_logprobs[1:]) - logprobs.gather(1, ids)[:, 0]).abs().mean()

    assert error() > 5 * error(32.0)
    with pytest.raises(CheckpointError, match="scale is not positive"):
        error(0.0)


@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3.5"])
@pytest.mark.parametrize("drafter", ["lookup", "twin", "stranger"])
def test_speculation_changes_no_answer(device, name, drafter):
    model = shared(name, device)
    settings = {
        "lookup": {"prompt_lookup_num_tokens": 4},
        "twin": {"assistant_model": model},
        "stranger": {
            "assistant_model": shared("mistral-window", device, vocab_size=190, num_hidden_layers=1)
        },
    }[drafter]
    # Two tokens in a random order, so that lookup both hits and misses.
    bias, temperature = ({5: 100.0, 6: 100.0}, 10.0) if drafter == "lookup" else (None, 1.0)
    options = {
        "max_new_tokens": 24,
        "temperature": [0, 1.0, temperature],
        "seed": 1,
        "logprobs": True,
        "logit_bias": bias,
    }
    engine = engine_of(model, cache_tokens=112, **settings)
    done = engine.generate(prompts(20, 13, 16), **options)
    assert_right(model, done)
    if device == "cpu":  # on a GPU other kernels check drafts, and may round a near tie the other way
        assert tokens_of(done) == tokens_of(engine_of(model).generate(prompts(20, 13, 16), **options))
    stats = engine.stats()
    share = stats.accepted_tokens / stats.drafted_tokens
    assert {"lookup": 0 < share < 1, "twin": share > 0.8, "stranger": share < 0.5}[drafter]
    assert stats.cache_usage == 0 and stats.new_tokens == 72


@pytest.fixture(scope="module")
def writer():
    return engine_of(shared(vocab_size=264), tokenizer=byte_tokenizer())


def test_texts_chats_and_stop_strings(writer):
    tokenizer, chat = byte_tokenizer(), [{"role": "user", "content": "caf\xe9"}]
    letters = dict.fromkeys(tokenizer.encode("abcdefgh"), 50.0)
    options = {"max_new_tokens": 20, "temperature": 2.0, "seed": 0, "logit_bias": letters}
    plain, answer = writer.generate(["caf\xe9", chat], **options)
    assert tokenizer.decode(plain.prompt) == "caf\xe9"
    assert tokenizer.decode(answer.prompt) == "<|im_start|>user\ncaf\xe9<|im_end|><|im_start|>assistant\n"
    assert answer.text == tokenizer.decode(answer.tokens) and len(answer.text) == 20
    pieces = list(writer.stream(chat, stop=["zz", answer.text[9:13]], **options))
    assert ("".join(piece.text for piece in pieces), pieces[-1].finish_reason) == (answer.text[:9], "stop")


def test_text_in_pieces_is_the_whole_text_up_to_the_first_stop():
    tokenizer, rng = byte_tokenizer(), random.Random(0)
    for _ in range(200):
        text, *stops = ("".join(rng.choices("ab \xe9\u732b\U0001f642", k=k)) for k in (12, 2, 3))
        detokenizer, given = Detokenizer(tokenizer, tokenizer.encode("\u732b\u732b"), stops, True), ""
        for token in [*tokenizer.encode("<|im_start|>" + text)]:
            given += "" if detokenizer.is_stopped else detokenizer.push(token)
        ends = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
        assert given + detokenizer.rest() == text[: min(ends, default=(0, None))[1]]


def test_a_json_schema_binds_its_own_request_alone(device):
    pytest.importorskip("llguidance")
    engine = engine_of(shared("llama", device, vocab_size=264), tokenizer=byte_tokenizer())
    fields = {"sure": {"type": "boolean"}, "digit": {"type": "integer", "minimum": 0, "maximum": 9}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    free, *bound = engine.generate(
        ["a"] * 3, temperature=1.0, max_new_tokens=40, json_schema=[None, schema, schema]
    )
    for answer in bound:
        value = json.loads(answer.text)
        assert answer.finish_reason == "stop" and type(value["sure"]) is bool and value["digit"] in range(10)
    assert not free.text.startswith('{"')
    with pytest.raises(ArgumentError, match="cannot be enforced"):
        engine.add("a", json_schema={"type": "word"})


@pytest.mark.parametrize(
    ("batch", "options", "cause"),
    [
        ("text", {}, "put a single one in a list"),
        ([5, 6], {}, "a list of token ids, not 5"),
        ([[5], []], {}, "prompt 1: the prompt is empty"),
        ([[5, 264]], {}, "token 264"),
        ([[-1]], {}, "token -1"),
        ([[1.5]], {}, "list of token ids"),
        (["\ud800"], {}, "UTF-8"),
        ([[5] * 1024], {}, "1,024 tokens.*cache_tokens"),
        ([[5]], {"max_tokens": 3}, "did you mean `max_new_tokens`"),
        ([[5]], {"temperature": [1, 1]}, "2 values for 1 prompts"),
        ([[5]], {"temperature": math.nan}, "`temperature` must be"),
        ([[5]], {"top_p": 1.5}, "from 0 to 1"),
        ([[5]], {"max_new_tokens": 2.5}, "whole number"),
        ([[5]], {"logprobs": 5}, "True or False"),
        ([[5]], {"logit_bias": {999: 1}}, "logit_bias"),
        ([[5]], {"stop": ""}, "`stop` takes"),
        ([[5]], {"n": 0}, "`n` must be"),
    ],
)
def test_a_mistake_is_named_and_queues_nothing(writer, batch, options, cause):
    with pytest.raises(ArgumentError, match=cause):
        writer.generate(batch, **options)
    assert writer.stats().waiting == 0


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"kv_cache": "int8"}, "kv_cache"),
        ({"context": 4096}, "takes 2,048"),
        ({"tokenizer": "gpt2"}, "tokenizer"),
    ],
)
def test_a_wrong_setting_is_named(settings, cause):
    with pytest.raises(ArgumentError, match=cause):
        gemcut.Engine(shared(), **settings)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "kv_cache"), [("llama", None), ("llama", "fp8"), ("qwen3.5", None), ("glm4-moe-lite", None)]
)
def test_many_requests_through_graphs_and_large_steps_never_wait_for_the_stream(name, kv_cache):
    model, rng = shared(name, "cuda"), random.Random(0)
    engine, batch = engine_of(model, kv_cache=kv_cache, cache_tokens=8192), prompts(*range(1, 200, 2))
    options = {
        "max_new_tokens": [rng.randint(1, 60) for _ in batch],
        "temperature": [rng.choice([0, 1.0]) for _ in batch],
        "seed": [rng.choice([None, 1]) for _ in batch],
        "repetition_penalty": 1.1,
        "frequency_penalty": 0.1,
        "logit_bias": {5: 1.0},
        "top_logprobs": 2,
    }
    engine.generate(batch, **options)
    engine.reset()
    torch.cuda.set_sync_debug_mode("error")  # which lets a wait for an event pass
    try:
        done = engine.generate(batch, **options)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_right(model, done, 0.4 if kv_cache else None)
    assert engine.stats().cache_usage == 0


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "qwen3-moe"])
@pytest.mark.parametrize("is_tested", [True, False])
def test_a_new_size_of_step_takes_one_pass_unless_its_kernels_must_be_checked(monkeypatch, name, is_tested):
    describe, forward, passes = dispatch.describe, Network.forward, []
    monkeypatch.setattr(dispatch, "describe", lambda *place: replace(describe(*place), tested=is_tested))
    monkeypatch.setattr(Network, "forward", lambda *step: passes.append(forward(*step)))
    selfcheck.check_matmul.cache_clear()
    model = build(name, "cuda", **SMALL)
    engine = engine_of(model)
    engine.generate(prompts(1), max_new_tokens=2)
    passes.clear()
    done = engine.generate(prompts(100), max_new_tokens=2, prompt_logprobs=True, logprobs=True)
    assert len(passes) == (1 if is_tested else 2)
    assert_right(model, done)
