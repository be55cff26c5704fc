"""`gemcut serve` as a process."""

import importlib.util
import json
import re
import signal
import socket
import subprocess
import sys

import pytest

from gemcut.cli import main

serve = importlib.import_module("gemcut.cli.serve")  # as an attribute, the name is the command's

for package in serve._NEEDED:
    pytest.importorskip(package, reason="needs the `serve` extra")
openai = pytest.importorskip("openai")

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.hub
def test_a_real_model_is_served_and_sigterm_lets_an_answer_end():
    command = [sys.executable, "-m", "gemcut", "serve", MODEL, "--port", "0", "--cache-tokens", "512"]
    more = ["--api-key", "sesame", "--device", "cpu", "--dtype", "float32"]
    with subprocess.Popen([*command, *more], stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(found[0] for line in process.stderr if (found := re.search(r"http://127\S+/v1", line)))
            direct = openai.DefaultHttpxClient(trust_env=False)  # past any proxy
            create = openai.OpenAI(base_url=url, api_key="sesame", http_client=direct).chat.completions.create
            question = [{"role": "user", "content": "What is the capital of France?"}]
            options = {"model": MODEL, "messages": question, "temperature": 0, "max_tokens": 12}
            with pytest.raises(openai.BadRequestError, match="does not show it the tools"):
                create(**options, tools=[{"type": "function", "function": {"name": "atlas"}}])
            schema = {"type": "object", "properties": {"capital": {"enum": ["Rome", "Paris"]}}}
            schema |= {"required": ["capital"], "additionalProperties": False}
            reply = create(
                **options, response_format={"type": "json_schema", "json_schema": {"schema": schema}}
            )
            assert json.loads(reply.choices[0].message.content) == {"capital": "Paris"}

            first = next(stream := create(**options, stream=True))
            process.send_signal(signal.SIGTERM)
            pieces = [chunk.choices[0] for chunk in (first, *stream)]
            assert "".join(one.delta.content or "" for one in pieces) == "The capital of France is Paris."
            assert (pieces[-1].finish_reason, process.wait(60)) == ("stop", 0)
        finally:
            process.kill()


def test_what_stands_in_the_way_is_named_before_a_model_is_read(capsys, monkeypatch):
    def refusal(*arguments):
        with pytest.raises(SystemExit, match="1"):
            main(["serve", "/absent", *arguments])
        return capsys.readouterr().err

    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "choose another --host or --port" in refusal("--port", str(taken.getsockname()[1]))
    assert "--api-key is empty" in refusal("--api-key", "")
    monkeypatch.setattr(
        serve, "find_spec", lambda name: None if name == "uvicorn" else importlib.util.find_spec(name)
    )
    assert "needs uvicorn; run `pip install 'gemcut[serve]'`" in refusal()
