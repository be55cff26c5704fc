"""Throughput, speculation and memory of `gemcut.Engine`, on random weights. See docs/reference/speed.md.

python bench/engine.py                          # Llama-3-8B's shape
python bench/engine.py path/to/config.json --cases mixed
"""

import argparse
import gc
import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import gemcut


def seconds(work: Callable[[], Any]) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


class Cases:
    def __init__(self, config: str, format: str, shrink: int) -> None:
        self._config, self._format, self._shrink, self._random = config, format, shrink, random.Random(0)
        self._loaded: dict[str, Any] = {}

    def mixed(self) -> str:
        """256 requests of 100 to 1,024 tokens in and out."""
        model, count, sizes = self._model(self._format), self._less(256), (self._less(100), self._less(1024))
        prompts = [self._prompt(self._random.randint(*sizes)) for _ in range(count)]
        lengths = [self._random.randint(*sizes) for _ in prompts]
        with gemcut.Engine(model) as engine:
            return self._throughput(engine, prompts, lengths)

    def fp8(self, kv_cache: str | None = "fp8") -> str:
        """FP8 weights and cache; 512 requests of 1,000 tokens in and out."""
        model, length = self._model("fp8"), self._less(1000)
        prompts = [self._prompt(length) for _ in range(self._less(512))]
        with gemcut.Engine(model, kv_cache) as engine:
            return self._throughput(engine, prompts, [length] * len(prompts))

    def fp8_weights(self) -> str:
        """The same with a 16-bit cache."""
        return self.fp8(None)

    def lookup(self) -> str:
        """`generate` on 300 random tokens, prompt included."""
        model, count, found = self._model(self._format), self._less(48), []
        for name, options in (("without", {}), ("with prompt lookup", {"prompt_lookup_num_tokens": 5})):
            times = [self._generate(model, self._prompt(self._less(300)), count, **options) for _ in range(5)]
            found.append(f"{statistics.median(times[1:]) * 1e3 / count:.2f} ms a token {name}")
        return ", ".join(found)

    def drafts(self) -> str:
        """One request whose drafts all hold, since a bias makes it repeat one token."""
        found = []
        for count in (0, 4, 8):
            with gemcut.Engine(
                self._model(self._format), prompt_lookup_num_tokens=count, cache_tokens=4096
            ) as engine:
                engine.add(self._prompt(self._less(300)), max_new_tokens=1000, logit_bias={5: 1e4})
                for _ in range(2):  # the first round records the graphs
                    before = engine.stats().new_tokens
                    taken = seconds(lambda: [engine.step() for _ in range(40)]) / 40
                tokens = (engine.stats().new_tokens - before) / 40
                found.append(f"{count} drafted: {taken * 1e3:.2f} ms a step, for {tokens:.1f} tokens")
        return "; ".join(found)

    def soak(self) -> str:
        """10,000 short requests of every kind, a tenth of them cancelled."""
        rng, total, memory = self._random, self._less(10_000), []
        openings = [self._prompt(self._less(64)) for _ in range(8)]
        with gemcut.Engine(self._model(self._format), cache_tokens=self._less(16384)) as engine:
            for _ in range(5):
                doomed = []
                for index in range(total // 5):
                    prompt = rng.choice([[], *openings]) + self._prompt(rng.randint(1, 32))
                    options = {"temperature": rng.choice([0, 0.8]), "top_p": 0.9, "logprobs": index % 7 == 0}
                    answer = engine.add(prompt, max_new_tokens=rng.randint(2, 32), **options)
                    doomed += [answer] * (index % 10 == 0)
                ids = set(map(id, doomed))
                for answer in doomed[::2]:  # half while they wait, and half while they run
                    engine.cancel(answer)
                while (stats := engine.stats()).running or stats.waiting:
                    for answer in engine.step():
                        if id(answer) in ids:
                            engine.cancel(answer)
                memory.append(f"{torch.cuda.memory_allocated() >> 20}/{torch.cuda.memory_reserved() >> 20}")
            return (
                f"MiB allocated/reserved after each fifth: {', '.join(memory)}; {stats.cache_usage:.2%} "
                f"of the pages held at the end; {stats.preemptions} pre-emptions"
            )

    def _throughput(self, engine: Any, prompts: list[list[int]], lengths: list[int]) -> str:
        options, count = {"ignore_eos": True, "progress": False}, min(len(prompts), 256)
        engine.generate(
            [self._prompt(3) for _ in range(count)], max_new_tokens=range(1, count + 1), **options
        )
        done = []
        taken = seconds(lambda: done.extend(engine.generate(prompts, max_new_tokens=lengths, **options)))
        assert [len(answer.tokens) for answer in done] == lengths, "some answers ended early"
        stats = engine.stats()
        cache = f"a cache of {stats.cache_tokens:,} tokens, {stats.preemptions} pre-emptions"
        return f"{sum(lengths) / taken:,.0f} new tokens/s over {taken:.1f} s ({cache})"

    def _generate(self, model: Any, prompt: list[int], count: int, **options: Any) -> float:
        ids = torch.tensor([prompt], device=model.device)
        options |= {"max_new_tokens": count, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
        return seconds(lambda: model.generate(ids, attention_mask=torch.ones_like(ids), **options))

    def _model(self, format: str) -> Any:
        if format not in self._loaded:
            self._loaded.clear()
            gc.collect()
            self._loaded[format] = gemcut.load(self._config, format, weights="random")
        self._vocabulary = self._loaded[format].config.get_text_config().vocab_size
        return self._loaded[format]

    def _prompt(self, length: int) -> list[int]:
        return self._random.choices(range(3, min(self._vocabulary, 30000)), k=length)

    def _less(self, size: int) -> int:
        return max(size // self._shrink, 2)


def main() -> None:
    names = ["mixed", "lookup", "drafts", "soak", "fp8", "fp8_weights"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("config", nargs="?", default=str(Path(__file__).parent / "llama-3-8b"))
    parser.add_argument("--format", default="int4")
    parser.add_argument("--cases", nargs="+", choices=names, default=names[:-1])
    parser.add_argument("--shrink", type=int, default=1, help="divides every size, for a quick trial")
    arguments = parser.parse_args()
    print(torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU", f"torch {torch.__version__}")
    cases = Cases(arguments.config, arguments.format, arguments.shrink)
    for name in arguments.cases:
        print(f"{name}: {getattr(cases, name)()}", flush=True)


if __name__ == "__main__":
    main()
