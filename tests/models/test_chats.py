"""Chats as users hold them, through `Engine` and as calibration data."""

import copy
import json
from functools import cache

import pytest
import tiny
from texts import byte_tokenizer

import gemcut
from gemcut.errors import ArgumentError, CheckpointError
from gemcut.models import chats
from gemcut.models.batching.defaults import sampling_defaults
from gemcut.models.corpus.files import read_file
from gemcut.models.corpus.windows import Reader

CALL = {"type": "function", "function": {"name": "time", "arguments": '{"zone": "UTC"}'}}
OPENAI_CHAT = [
    {"role": "user", "content": [{"type": "text", "text": text} for text in "ab"], "tool_calls": None},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
]
RENDERED = (
    "<|im_start|>user\na\nb<|im_end|>"
    '<|im_start|>assistant\n{"name": "time", "arguments": {"zone": "UTC"}}<|im_end|><|im_start|>assistant\n'
)


@cache
def engine():
    model = tiny.model(vocab_size=258, max_position_embeddings=256)
    return gemcut.Engine(model, tokenizer=byte_tokenizer(), cache_tokens=256)


def test_openais_form_is_rendered_as_text(tmp_path):
    given = copy.deepcopy(OPENAI_CHAT)
    (answer,) = engine().generate([given], max_new_tokens=1)
    assert byte_tokenizer().decode(answer.prompt) == RENDERED and given == OPENAI_CHAT

    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": OPENAI_CHAT}))
    (document,) = read_file(tmp_path / "a.jsonl")
    assert Reader(byte_tokenizer, 258, None).encode(document) == answer.prompt


def test_a_templates_byte_order_mark_is_no_part_of_the_prompt():
    tokenizer = copy.deepcopy(byte_tokenizer())
    tokenizer.chat_template = "\ufeff" + tokenizer.chat_template
    assert chats.render(tokenizer, chats.normalized(OPENAI_CHAT)) == RENDERED


def test_a_template_that_reads_only_parts_is_given_them():
    tokenizer = copy.deepcopy(byte_tokenizer())
    tokenizer.chat_template = (
        "{% for one in messages %}{% for part in one.content %}{{ part.text }}{% endfor %}{% endfor %}"
    )
    assert chats.render(tokenizer, [{"role": "user", "content": "Hello"}]) == "Hello"


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"from": "human", "value": "a"}, "`role`"),
        ({"role": "user", "text": "a"}, "`content`"),
        ({"role": "user", "content": 5}, "`content`"),
        ({"role": "user", "content": [{"type": "image", "url": "a.png"}]}, "image"),
        ({"role": "assistant", "tool_calls": "time"}, "`tool_calls`"),
        ({"role": "assistant", "tool_calls": [{"name": "time", "arguments": "{"}]}, "`arguments`"),
    ],
)
def test_a_message_that_a_template_would_garble_is_refused(message, cause):
    with pytest.raises(ArgumentError, match=cause) as caught:
        engine().generate([[{"role": "system", "content": "a"}, message]])
    assert "message 1" in str(caught.value)


@pytest.mark.parametrize("prompts", [byte_tokenizer()(["a", "b"]), {"role": "user", "content": "a"}])
def test_a_dicts_keys_are_not_taken_for_prompts(prompts):
    with pytest.raises(ArgumentError, match="`prompts`"):
        engine().generate(prompts)


def test_a_cache_beyond_the_memory_names_its_setting():
    with pytest.raises(ArgumentError, match="cache_tokens"):
        gemcut.Engine(tiny.model(), cache_tokens=10**15)


def test_sampling_defaults_are_checked_once_and_blamed_on_the_checkpoint():
    model = tiny.model()
    vars(model.generation_config).update(do_sample=True, top_k=-1)
    assert sampling_defaults(model)["top_k"] == 0
    model.generation_config.top_p = 95
    with pytest.raises(CheckpointError, match=r"generation_config\.json.*top_p"):
        sampling_defaults(model)
