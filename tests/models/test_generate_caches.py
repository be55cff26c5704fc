"""The cache that `generate` returns, and the one that its caller brings."""

import copy

import pytest
import tiny
import torch
from generation import (
    LIMITS,
    MODELS,
    OUTPUTS,
    Follow,
    assert_close_logits,
    assert_same_logits,
    assert_same_states,
    build,
    last_loop,
    limit_of,
    prompt,
    stock,
)
from generation import device as device
from transformers import DynamicCache

from gemcut.models import compat
from gemcut.models.generation import caches

pytestmark = pytest.mark.filterwarnings("ignore::gemcut.SlowPathWarning")
KEY = compat.cache_output()
NAMES = ["llama", "llama-small-heads", "qwen2-mixed-windows", "mistral-window", "gemma2"]


def assert_same_cache(ours, theirs, mask, limit):
    assert type(ours) is type(theirs) and ours.get_seq_length() == theirs.get_seq_length()
    for one, other in zip(ours.layers, theirs.layers, strict=True):
        assert type(one) is type(other)
        if compat.is_recurrent_layer(one):
            assert_same_states(one, other, limit)
            continue
        assert one.get_seq_length() == other.get_seq_length()
        for a, b in ((one.keys, other.keys), (one.values, other.values)):
            real = mask[:, None, mask.shape[1] - b.shape[2] :, None]
            assert a.shape == b.shape and a.isfinite().all()
            assert ((a - b) * real).float().norm() <= limit * (b * real).float().norm()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("own", [None, "with-config", "without-config"])
def test_several_turns(device, name, own):
    model = build(name, device)
    twin, limit = stock(model), limit_of(model)
    ids, mask = prompt(model, 37, 5).values()
    ours = own and DynamicCache(config=model.config if own == "with-config" else None)
    theirs = copy.deepcopy(ours)
    for more in (0, 19, 1):
        ids = torch.cat((ids, torch.randint(2, 200, (2, more), device=device)), 1)
        options = {"attention_mask": mask.new_ones(ids.shape), "max_new_tokens": 5} | OUTPUTS
        options["attention_mask"][:, :37] = mask
        fast = model.generate(ids, **options, **{KEY: ours}, do_sample=True)
        assert last_loop(model).kind == MODELS[name][2], last_loop(model).reason
        slow = twin.generate(ids, **options, **{KEY: theirs}, logits_processor=[Follow(fast.sequences)])
        assert ours is None or fast[KEY] is ours
        ids, ours, theirs = fast.sequences, fast[KEY], slow[KEY]
        assert_close_logits(fast.logits, slow.logits, limit)
        assert_same_cache(
            ours, theirs, torch.nn.functional.pad(options["attention_mask"], (0, 4), value=1), limit
        )
        model.generate(**prompt(model, 12), max_new_tokens=2)  # which must not touch it


@pytest.mark.parametrize(
    "name", ["mistral-window", "llama-gelu", "qwen3.5", "granite-hybrid", "glm4-moe-lite"]
)
def test_the_callers_cache_is_filled_unasked_and_not_by_the_step_ahead(device, name):
    model, found = build(name, device), []
    inputs = prompt(model, 21)
    wanted = stock(model).generate(**inputs, max_new_tokens=3)
    for one in (model, stock(model)):
        found.append(DynamicCache(config=model.config))
        ending = [lambda ids, scores, **more: (ids[:, 0] >= 0) & (ids.shape[1] == 24)]
        one.generate(
            **inputs,
            **{KEY: found[-1]},
            max_new_tokens=9,
            stopping_criteria=ending,
            logits_processor=[Follow(wanted)],
        )
    assert_same_cache(*found, torch.ones(1, 23, device=device), limit_of(model))


@pytest.mark.parametrize("name", ["mistral-window", "llama-gelu"])
def test_use_cache_off_is_as_fast_and_returns_no_cache(device, name):
    model = build(name, device)
    fast, slow = assert_same_logits(model, prompt(model, 12, 5), 4, use_cache=False)
    assert fast.keys() == slow.keys() and KEY not in fast


def test_ids_may_be_the_new_tokens_alone(device):
    model = build(device=device)
    ids, cache = prompt(model, 20)["input_ids"], DynamicCache(config=model.config)
    with torch.no_grad():
        model(ids[:, :15], **{KEY: cache})
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 1} | OUTPUTS
    part = model.generate(ids[:, 15:], **{KEY: cache}, **options)
    assert last_loop(model).kind == "fused"
    assert_close_logits(part.logits, stock(model).generate(ids, **options).logits, limit_of(model))


def test_a_failed_call_leaves_the_callers_cache_as_it_was(device):
    model = build(device=device)
    first, _ = assert_same_logits(model, prompt(model, 12), 2)
    keys = first[KEY].layers[0].keys.clone()
    with pytest.raises(ZeroDivisionError):
        model.generate(
            first.sequences,
            attention_mask=torch.ones_like(first.sequences),
            **{KEY: first[KEY]},
            max_new_tokens=3,
            logits_processor=[lambda *given: 1 / 0],
        )
    assert torch.equal(first[KEY].layers[0].keys, keys)


def test_a_cache_with_no_room_for_its_copy_takes_the_stock_loop(device, monkeypatch):
    def full(*arguments):
        raise torch.OutOfMemoryError

    model = build(device=device)
    fast, _ = assert_same_logits(model, prompt(model, 12), 2)
    options = {
        "max_new_tokens": 3,
        "input_ids": fast.sequences,
        "attention_mask": torch.ones_like(fast.sequences),
    }
    expected = stock(model).generate(**options, **{KEY: copy.deepcopy(fast[KEY])})
    monkeypatch.setattr(caches, "copy_in", full)
    assert torch.equal(model.generate(**options, **{KEY: fast[KEY]}), expected)
    assert "no memory" in last_loop(model).reason


@pytest.mark.parametrize("name", ["llama", "mistral-window", "gemma2"])
def test_as_the_assistant_model(device, name):
    large, small = stock(build(device=device)), build(name, device)
    small.generation_config.update(
        assistant_confidence_threshold=0.0, num_assistant_tokens=4, suppress_tokens=[0]
    )
    inputs, seen = prompt(large, 20), []

    def record(ids, scores):
        """Both models call it. They seldom agree, so most drafts are rolled back."""
        seen.append((ids.clone(), scores[:, 1:].clone()))
        return scores

    large.generate(
        **inputs, assistant_model=small, max_new_tokens=12, logits_processor=[record], suppress_tokens=[0]
    )
    assert last_loop(small).kind == MODELS[name][2], last_loop(small).reason
    drafted = 0
    for ids, scores in seen:
        errors = [tiny.distance(scores.cpu(), tiny.output(one, ids)[:, -1, 1:]) for one in (small, large)]
        assert min(errors) <= LIMITS[small.dtype]
        drafted += errors[0] < errors[1]
    assert drafted > 12
