"""Prompt lookup and assistants in the fused loop: fewer steps, and the same everything else."""

from functools import cache

import pytest
import torch
from generation import (
    OUTPUTS,
    Follow,
    assert_close_logits,
    assert_same_states,
    build,
    device,
    last_loop,
    limit_of,
    prompt,
    stock,
)

import gemcut
from gemcut.backend import routes
from gemcut.engine.runner import Runner
from gemcut.models import compat

__all__ = ["device"]
KEY = compat.cache_output()


@cache
def shared(name, device, **changes):
    return build(name, device, hidden_size=128, intermediate_size=128, **changes)


@pytest.fixture
def steps(monkeypatch):
    """The network and the rows of each step."""
    seen, run = [], Runner.run
    monkeypatch.setattr(
        Runner, "run", lambda self, *step: seen.append((self.network, len(step[2]))) or run(self, *step)
    )
    return seen


class Collect(list):
    def put(self, tokens):
        self.extend(tokens.flatten().tolist())

    def end(self):
        self.append("end")


@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3.5"])
def test_prompt_lookup_gives_the_same_logits_and_cache_in_fewer_steps(device, name, steps):
    """The text is forced: it copies from its prompt, leaves it in mid-draft, and ends in mid-draft."""
    model = shared(name, device)
    model._is_stateful = False  # or transformers 5.17 refuses a hybrid before any loop is reached
    ids = torch.randperm(190, device=device)[None, :24] + 5
    text = torch.cat((ids, ids[:, 2:12], ids[:, 20:21], ids[:, :9], ids[:, :5]), 1)
    options = {"max_new_tokens": 25, "logits_processor": [Follow(text)]} | OUTPUTS
    options["stopping_criteria"] = [
        lambda tokens, scores: torch.tensor([tokens.shape[1] == 43], device=device)
    ]
    plain = model.generate(ids, **options)
    steps.clear()
    fast = model.generate(ids, prompt_lookup_num_tokens=5, streamer=(streamed := Collect()), **options)
    assert last_loop(model).kind == "fused" and len(steps) < 13 and max(rows for _, rows in steps[1:]) == 6
    assert streamed == [*text[0, :43].tolist(), "end"] and torch.equal(fast.sequences, plain.sequences)
    assert_close_logits(fast.logits, plain.logits, limit_of(model))
    for ours, theirs in zip(fast[KEY].layers, plain[KEY].layers, strict=True):
        if compat.is_recurrent_layer(ours):
            assert_same_states(ours, theirs, limit_of(model))
            continue
        assert ours.get_seq_length() == 42
        torch.testing.assert_close(ours.keys, theirs.keys, atol=1e-4 if device == "cpu" else 5e-2, rtol=0)


@pytest.mark.parametrize("sampling", [{}, {"do_sample": True, "temperature": 0.2, "repetition_penalty": 1.1}])
@pytest.mark.parametrize("kind", ["twin", "stranger", "hybrid"])
def test_an_assistant_changes_no_token(device, kind, sampling, steps):
    model = shared("gemma3", device)
    strangers = {"stranger": ("llama", {"num_hidden_layers": 1}), "hybrid": ("qwen3.5", {})}
    assistant = stock(model) if kind == "twin" else shared(strangers[kind][0], device, **strangers[kind][1])
    inputs, options = prompt(model, 20), {"max_new_tokens": 30} | OUTPUTS
    torch.manual_seed(1)
    fast = model.generate(**inputs, assistant_model=assistant, **options, **sampling)
    own = [rows for network, rows in steps if network.head is model.lm_head][1:]
    assert last_loop(model).kind == "fused" and max(own) > 1
    if kind != "twin":
        assert own.count(1) > len(own) // 2, "it backs off"
    elif not sampling:
        assert len(own) < 10
    # On a GPU other kernels check drafts, and may round a near tie the other way.
    forced = {} if device == "cpu" else {"logits_processor": [Follow(fast.sequences)]}
    torch.manual_seed(1)
    plain = model.generate(**inputs, **options, **sampling, **forced)
    assert torch.equal(fast.sequences, plain.sequences)
    assert_close_logits(fast.logits, plain.logits, limit_of(model))


def test_no_draft_crosses_a_rescaling_of_the_rotary_embedding(device):
    model = shared("dynamic-rope", device, max_position_embeddings=20)
    text = torch.tensor([[5, 6, 7] * 10], device=device)
    options = {"max_new_tokens": 18, "logits_processor": [Follow(text)]} | OUTPUTS
    plain = model.generate(text[:, :9], **options)
    fast = model.generate(text[:, :9], prompt_lookup_num_tokens=7, **options)
    assert_close_logits(fast.logits, plain.logits, limit_of(model))


def test_what_cannot_speculate_says_so(device, monkeypatch):
    monkeypatch.setattr(routes, "_warned", set())
    fused, other = shared("llama", device), shared("llama-gelu", device, num_hidden_layers=1)
    inputs = prompt(fused, 9) | {"max_new_tokens": 3}
    with pytest.warns(gemcut.SlowPathWarning, match="the assistant_model is not fused"):
        assert torch.equal(fused.generate(**inputs, assistant_model=other), fused.generate(**inputs))
    with pytest.warns(gemcut.SlowPathWarning, match="without speculation, since the model is not fused"):
        other.generate(**inputs, prompt_lookup_num_tokens=3)
    assert last_loop(other).kind == "graph"
    with pytest.warns(gemcut.SlowPathWarning, match="stock loop.*hidden states"):
        out = fused.generate(**inputs, prompt_lookup_num_tokens=3, output_hidden_states=True, **OUTPUTS)
    assert out.hidden_states
    with pytest.raises(ValueError, match="batch_size = 1"), pytest.warns(gemcut.SlowPathWarning):
        fused.generate(**prompt(fused, 9, 9), max_new_tokens=3, prompt_lookup_num_tokens=3)
