"""The real server over loopback, driven by OpenAI's own client."""

import gc
import http.client
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from generation import build
from texts import byte_tokenizer

import gemcut
from gemcut.engine.runner import Runner

for package in ("llguidance", "prometheus_client", "starlette", "uvicorn"):
    pytest.importorskip(package, reason="needs the `serve` extra")
openai = pytest.importorskip("openai")

from gemcut.serving import exchange, messages, server  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client's `completions`
KEY, CHAT = "sesame", [{"role": "user", "content": "Hello"}]
LETTERS = {str(token): 50 for token in byte_tokenizer().encode("abcdefgh")}
ENDLESS = {"max_tokens": 2000, "extra_body": {"ignore_eos": True}}
PARAMETERS = {
    "type": "object",
    "properties": {"unit": {"$ref": "#/$defs/unit"}},
    "required": ["unit"],
    "additionalProperties": False,
    "$defs": {"unit": {"enum": ["C", "F"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "time"}},
]


@contextmanager
def serving(model, tokenizer, **settings):
    engine = gemcut.Engine(model, tokenizer=tokenizer, **settings)
    app = server.make_app(engine, model, tokenizer, name="org/tiny", max_queue=8, api_key=KEY)
    with server.listen("127.0.0.1", 0) as listener:
        running, port = server.make_server(app), listener.getsockname()[1]
        thread = threading.Thread(target=running.run, args=([listener],))
        thread.start()
        direct = openai.DefaultHttpxClient(trust_env=False)  # past any proxy
        client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1", api_key=KEY, max_retries=0, http_client=direct
        )
        try:
            yield SimpleNamespace(
                engine=engine,
                model=model,
                port=port,
                client=client,
                chat=lambda messages=CHAT, **more: client.chat.completions.create(
                    model="org/tiny", messages=messages, **more
                ),
                complete=lambda prompt, **more: client.completions.create(
                    model="org/tiny", prompt=prompt, **more
                ),
            )
        finally:
            client.close()
            running.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def site():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 264}
    with serving(
        build("qwen3", "cpu", None, tie_word_embeddings=False, **sizes), byte_tokenizer(), cache_tokens=4096
    ) as started:
        yield started


def raw(site, method, path, body=None, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", site.port)
    try:
        usual = {"authorization": f"Bearer {KEY}", "content-type": "application/json"}
        connection.request(method, path, body, usual | headers)
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def is_idle(site):
    stats = site.engine.stats()
    return (stats.running, stats.waiting, stats.cache_usage) == (0, 0, 0)


@contextmanager
def saying(site, text):
    """Makes the model answer with this text, to one request at a time."""
    tokens = iter(byte_tokenizer().encode(text + "<|im_end|>" * 2))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(site.model.lm_head, "forward", lambda hidden: 1e3 * torch.eye(264)[[next(tokens)]])
        yield


def test_the_garbage_collector_skips_the_model_only_while_it_is_served(site):
    def is_scanned():
        return any(one is site.model for one in gc.get_objects())

    with serving(site.model, byte_tokenizer(), cache_tokens=256) as second:
        assert raw(second, "GET", "/health")[0] == 200
        assert not is_scanned()
    assert is_scanned()


def test_a_chat_whole_and_streamed_is_the_engines_answer(site):
    options = {
        "max_tokens": 12,
        "seed": 3,
        "n": 2,
        "logit_bias": LETTERS,
        "logprobs": True,
        "top_logprobs": 2,
    }
    whole = site.chat(**options)
    biases = {int(token): bias for token, bias in LETTERS.items()}
    expected = site.engine.generate(
        [CHAT], n=2, seed=3, temperature=1.0, max_new_tokens=12, logit_bias=biases, logprobs=True
    )
    *chunks, last = site.chat(**options, stream=True, stream_options={"include_usage": True})
    for index, (choice, answer) in enumerate(zip(whole.choices, expected, strict=True)):
        assert (choice.message.role, choice.message.content, choice.finish_reason) == (
            "assistant",
            answer.text,
            "length",
        )
        entries = choice.logprobs.content
        assert [entry.logprob for entry in entries] == pytest.approx(answer.logprobs, abs=1e-4)
        assert b"".join(bytes(entry.bytes) for entry in entries).decode() == answer.text
        assert {len(entry.top_logprobs) for entry in entries} == {2}
        pieces = [one for chunk in chunks for one in chunk.choices if one.index == index]
        assert "".join(piece.delta.content or "" for piece in pieces) == answer.text
        assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["length"]
    assert expected[0].text != expected[1].text and last.choices == []
    for usage in (whole.usage, last.usage):
        assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (23, 24, 47)
    assert last.usage.prompt_tokens_details.cached_tokens == 16


def test_completions_with_echo_score_their_prompts(site):
    ids = byte_tokenizer().encode("one two")
    reply = site.complete(["one two", "b"], max_tokens=0, echo=True, logprobs=1)
    with torch.no_grad():
        expected = site.model(torch.tensor([ids])).logits[0].log_softmax(1)[range(6), ids[1:]]
    scores = reply.choices[0].logprobs
    assert [choice.text for choice in reply.choices] == ["one two", "b"] and scores.tokens == list("one two")
    assert scores.token_logprobs[0] is scores.top_logprobs[0] is None and scores.text_offset == list(range(7))
    assert scores.token_logprobs[1:] == pytest.approx(expected.tolist(), abs=1e-4)

    options = {"seed": 0, "logit_bias": LETTERS}
    text = site.complete(ids, **options).choices[0].text
    chunks = list(site.complete([ids], stop=text[8:13], stream=True, **options))
    assert len(text) == 16 and "".join(chunk.choices[0].text for chunk in chunks) == text[:8]
    assert chunks[-1].choices[0].finish_reason == "stop"


CALL = '<tool_call>\n{"name": "weather", "arguments": {"unit": "\xb0C"}}\n</tool_call>'


@pytest.mark.parametrize("streams", [False, True])
def test_reasoning_and_tool_calls_are_parsed(site, streams):
    options = {"tools": TOOLS, "extra_body": {"chat_template_kwargs": {"enable_thinking": True}}}
    with saying(site, f"\nHm, hm.\n</think>\n\nI will look.\n{CALL}\n{CALL}"):
        if streams:
            with site.client.chat.completions.stream(model="org/tiny", messages=CHAT, **options) as stream:
                choice = stream.get_final_completion().choices[0]
        else:
            choice = site.chat(**options).choices[0]
    message = choice.message
    assert (message.reasoning_content, message.content, choice.finish_reason) == (
        "Hm, hm.",
        "I will look.",
        "tool_calls",
    )
    assert [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls] == [
        ("weather", {"unit": "\xb0C"})
    ] * 2
    result = {
        "role": "tool",
        "tool_call_id": message.tool_calls[0].id,
        "content": [{"type": "text", "text": "9"}],
    }
    assert (
        site.chat([*CHAT, message.model_dump(), result], tools=TOOLS, max_tokens=1).usage.prompt_tokens > 400
    )


@pytest.mark.parametrize("broken", [CALL[:30], CALL.replace('"name"', "name"), CALL.replace("name", "title")])
def test_a_call_that_cannot_be_read_is_given_as_content(site, broken):
    tokenizer = byte_tokenizer()
    template = messages.response_template(site.model, tokenizer)
    reader = messages.MessageReader(
        messages.Reading(lambda: tokenizer.get_response_parser(template, prefix=""))
    )
    deltas = [reader.read(letter, False) for letter in f"So: {broken}"] + [reader.read("", True)]
    assert "".join(delta.get("content", "") for delta in deltas) == f"So: {broken}" and not reader.calls


def test_schemas_and_forced_calls_hold_even_for_a_random_model(site):
    wanted = {"type": "json_schema", "json_schema": {"name": "unit", "schema": PARAMETERS}}
    assert site.chat(response_format=wanted).choices[0].message.content in ('{"unit": "C"}', '{"unit": "F"}')
    named = {"type": "function", "function": {"name": "time"}}
    [call] = site.chat(tools=TOOLS, tool_choice=named).choices[0].message.tool_calls
    assert (call.function.name, call.function.arguments) == ("time", "{}")
    choice = site.chat(tools=TOOLS[:1], tool_choice="required").choices[0]
    assert json.loads(choice.message.tool_calls[0].function.arguments)["unit"] in "CF"
    assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")


PICTURE = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"{", "not JSON"),
        (b'{"messages": "\xff"}', "not JSON"),
        (b'{"temperature": NaN}', "not JSON"),
        pytest.param(b"[" * 10000, "not JSON", id="nested"),
        (b"[]", "JSON object"),
        ({"messages": []}, "`messages`"),
        ({"messages": [{"role": "user", "content": None}]}, "needs `content`"),
        ({"messages": [{"role": "king", "content": "a"}]}, "messages.0.role"),
        ({"messages": [{"role": "user", "content": PICTURE}]}, "only parts of the type `text`"),
        ({"messages": [{"role": "user", "content": "a" * 2048}]}, "context_length_exceeded"),
        ({"messages": [{"role": "user", "content": "a" * 200_000}]}, "context_length_exceeded"),
        ({"prediction": {"type": "content"}}, "`prediction` is not supported"),
        ({"max-tokens": 3}, "`max-tokens` is not supported"),
        ({"stop": ["a", 5]}, "`stop.1`"),
        ({"stop": 5}, "string or a valid list, not 5"),
        ({"messages": [{"role": "user", "content": ["a"]}]}, "`messages.0.content.0`"),
        ({"tool_choice": {"type": "function"}}, "`tool_choice.function`"),
        ({"tool_choice": "required", "response_format": {"type": "json_object"}}, "no room for a call"),
        ({"store": True}, "`store`"),
        ({"temperature": "1"}, "`temperature`"),
        ({"temperature": -1}, "`temperature` must be"),
        ({"n": 9}, "the server takes 8"),
        ({"top_logprobs": 2}, "needs `logprobs`"),
        ({"logit_bias": {"9999": 1}}, "logit_bias"),
        ({"reasoning_effort": "low"}, "no `reasoning_effort`"),
        ({"chat_template_kwargs": {"chat_template": "mine"}}, "no variable"),
        ({"response_format": {"type": "json_schema"}}, "needs one"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 3}}}},
            "cannot be enforced",
        ),
        ({"tool_choice": "required"}, "not among the `tools`"),
        ({"tools": [{"type": "function", "function": {"name": "a", "strict": True}}]}, "`strict`"),
        ({"prompt": ["a", ""]}, "empty"),
        ({"prompt": [[5], [999]]}, "token 999"),
        ({"prompt": "a", "logprobs": 21}, "`logprobs`"),
        ({"prompt": 5}, "`prompt` must be"),
        ({"prompt": "a", "suffix": "b"}, "`suffix`"),
        ({"prompt": "a", "best_of": 3}, "`best_of`"),
    ],
)
def test_what_cannot_be_honoured_gets_a_400_that_names_it(site, body, cause):
    path = "/v1/completions" if isinstance(body, dict) and "prompt" in body else "/v1/chat/completions"
    if isinstance(body, dict):
        body = json.dumps(({} if "prompt" in body else {"messages": CHAT}) | body)
    status, text = raw(site, "POST", path, body)
    assert (
        status == 400
        and cause in text
        and set(json.loads(text)["error"]) == {"message", "type", "param", "code"}
    )
    wait_until(lambda: is_idle(site))


def test_keys_names_routes_and_sizes(site, monkeypatch):
    assert [model.id for model in site.client.models.list()] == [site.client.models.retrieve("org/tiny").id]
    with pytest.raises(openai.NotFoundError, match="org/tiny"):
        site.client.chat.completions.create(model="other", messages=CHAT)
    with pytest.raises(openai.AuthenticationError):
        site.client.with_options(api_key="wrong").completions.create(model="org/tiny", prompt="a")
    assert [
        raw(site, "GET", path, authorization="")[0] for path in ("/health", "/metrics", "/v1/models")
    ] == [200, 401, 401]
    assert [raw(site, "GET", path)[0] for path in ("/v1/embeddings", "/v1/completions")] == [404, 405]

    body = b'\xef\xbb\xbf{"prompt": "a", "max_tokens": 1, "prediction": null}\r\n'
    assert raw(site, "POST", "/v1/completions", body)[0] == 200
    assert site.chat(max_tokens=1, extra_body={"chat_template_kwargs": {"tokenizer": 1, "name": "a"}}).choices
    assert raw(site, "POST", "/v1/completions", body, **{"content-type": "text/plain"})[0] == 400
    monkeypatch.setattr(exchange, "BODY_BYTES", 20)
    assert [raw(site, "POST", "/v1/completions", sent)[0] for sent in (body, iter([body]))] == [413, 413]


def test_a_full_queue_gets_429_and_clients_that_leave_free_their_pages(site):
    before = site.engine.stats().new_tokens
    stream = site.chat(n=7, stream=True, **ENDLESS)
    next(stream)
    silent = http.client.HTTPConnection("127.0.0.1", site.port)
    headers = {"authorization": f"Bearer {KEY}", "content-type": "application/json"}
    silent.request(
        "POST", "/v1/completions", '{"prompt": "a", "max_tokens": 2000, "ignore_eos": true}', headers
    )
    wait_until(lambda: site.engine.stats().running == 8)
    with pytest.raises(openai.RateLimitError):
        site.chat()
    stream.close(), silent.close()
    wait_until(lambda: is_idle(site))
    assert site.engine.stats().new_tokens - before < 2000
    assert len(site.chat(n=8, max_tokens=1).choices) == 8
    metrics = raw(site, "GET", "/metrics")[1]
    assert 'gemcut_requests_total{status="429"} 1.0' in metrics and "gemcut_running 0.0" in metrics
    assert "gemcut_first_token_seconds_count 0.0" not in metrics and 'status="499"} 2.0' in metrics


def test_one_bad_request_harms_no_other(site):
    def answer(prompt):
        try:
            return "".join(chunk.choices[0].text for chunk in site.complete(prompt, **options, stream=True))
        except openai.APIError as error:
            return error.message

    options, embedding = {"seed": 1, "logit_bias": LETTERS}, site.model.model.embed_tokens
    alone = [answer([5, 6]), answer([7])]
    embedding.weight.data[263] = torch.nan
    with ThreadPoolExecutor(3) as pool:
        first, bad, second = pool.map(answer, [[5, 6], [263], [7]])
    embedding.weight.data[263] = 0
    assert [first, second] == alone and "NaN" in bad


def test_the_server_outlives_a_failed_step_and_health_tells_while_it_lasts(site, monkeypatch):
    def fail(*arguments):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        patch.setattr(Runner, "run", fail)
        with pytest.raises(openai.InternalServerError, match="log says why"):
            site.chat()
        wait_until(lambda: raw(site, "GET", "/health")[0] == 503)
    assert site.chat(max_tokens=2).usage.completion_tokens and raw(site, "GET", "/health")[0] == 200
