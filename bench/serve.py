"""What HTTP costs: streaming clients on loopback, against the same load given straight to `gemcut.Engine`.

The weights are random. Each client sends its next request when its last has ended, and the clients run in a
process of their own.

    python bench/serve.py [path/to/config.json] [--clients 64]
"""

import argparse
import asyncio
import json
import multiprocessing
import random
import statistics
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

Load = list[list[tuple[str, int]]]  # each client's prompts, with the tokens to generate


def make_load(seed: int, clients: int, requests: int, tokens: int, vocabulary: int) -> Load:
    rng, words = random.Random(seed), [f"w{number}" for number in range(min(vocabulary, 30000))]

    def size() -> int:
        return rng.randint(tokens // 2, 3 * tokens // 2)

    return [
        [(" ".join(rng.choices(words, k=size())), size()) for _ in range(requests)] for _ in range(clients)
    ]


def word_tokenizer(vocabulary: int) -> Any:
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(models.WordLevel({f"w{number}": number for number in range(vocabulary)}, "w0"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=core)


def direct(engine: Any, load: Load) -> float:
    """New tokens a second."""
    start, owners, tokens = time.perf_counter(), {}, 0

    def send(requests: Any) -> None:
        if request := next(requests, None):
            owners[id(engine.add(request[0], max_new_tokens=request[1], ignore_eos=True))] = requests

    for requests in load:
        send(iter(requests))
    while owners:
        for answer in engine.step():
            if answer.finish_reason:
                tokens += len(answer.tokens)
                send(owners.pop(id(answer)))
    return tokens / (time.perf_counter() - start)


def over_http(port: int, load: Load) -> tuple[float, list[list[float]]]:
    """New tokens a second, and each client's times to a first token. Plain sockets keep the clients cheap."""

    async def ask(prompt: str, count: int) -> tuple[float, int]:
        settings = {
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        body = json.dumps({"prompt": prompt, "max_tokens": count} | settings).encode()
        start, events = time.perf_counter(), []
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        writer.write(f"{head}Connection: close\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)
        async for line in reader:
            if line.startswith(b"data: {"):
                events.append((time.perf_counter() - start, line))
        writer.close()
        return events[0][0], json.loads(events[-1][1].removeprefix(b"data: "))["usage"]["completion_tokens"]

    async def client(requests: list[tuple[str, int]]) -> list[tuple[float, int]]:
        return [await ask(*request) for request in requests]

    async def all_clients() -> list[list[tuple[float, int]]]:
        return await asyncio.gather(*map(client, load))

    start, results = time.perf_counter(), asyncio.run(all_clients())
    rate = sum(tokens for result in results for _, tokens in result) / (time.perf_counter() - start)
    return rate, [[first for first, _ in result] for result in results]


def spread(times: list[float]) -> str:
    worst = statistics.quantiles(times, n=100, method="inclusive")[-1]
    return f"median {statistics.median(times) * 1e3:.0f} ms, 99th percentile {worst * 1e3:.0f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("config", nargs="?", default=str(Path(__file__).parent / "llama-3-8b"))
    parser.add_argument("--format", default="int4")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--requests", type=int, default=4, help="of each client; at least 2")
    parser.add_argument(
        "--tokens", type=int, default=256, help="the mean length of a prompt, and of an answer"
    )
    arguments = parser.parse_args()

    import torch  # only here, since the clients' process imports this file too

    import gemcut
    from gemcut.serving import server

    model = gemcut.load(arguments.config, arguments.format, weights="random")
    vocabulary = model.config.get_text_config().vocab_size
    tokenizer = word_tokenizer(vocabulary)
    engine = gemcut.Engine(model, tokenizer=tokenizer)
    load = make_load(0, arguments.clients, arguments.requests, arguments.tokens, vocabulary)
    for _ in range(2):  # the first run records the graphs
        own = direct(engine, load)
        engine.reset()  # or the next would find the prompts cached

    running = server.make_server(server.make_app(engine, model, tokenizer, name="bench", max_queue=2048))
    with server.listen("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=running.run, args=([listener],))
        thread.start()
        try:
            while thread.is_alive() and not running.started:
                time.sleep(0.01)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as clients:
                rate, firsts = clients.submit(over_http, listener.getsockname()[1], load).result()
        finally:
            running.should_exit = True
            thread.join()
    print(torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU", f"torch {torch.__version__}")
    print(f"Engine: {own:,.0f} new tokens/s; over HTTP: {rate:,.0f}, which is {rate / own:.0%}")
    print(f"first token: {spread([time for times in firsts for time in times])}")
    print(f"without the opening burst: {spread([time for times in firsts for time in times[1:]])}")


if __name__ == "__main__":
    main()
