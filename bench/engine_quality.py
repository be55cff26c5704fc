"""On a real model: the error of the FP8 cache, and how many of prompt lookup's drafts hold.

The text is Python's own language reference, which comes with the interpreter.

    python bench/engine_quality.py [MODEL]
"""

import argparse
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoTokenizer

import gemcut

PASSAGES = ("truth", "pass", "shifting", "while")


def cache_error(model: Any, ids: list[int], windows: int, length: int) -> None:
    prompts, scores, best = [ids[i * length : (i + 1) * length] for i in range(windows)], {}, {}
    for kv_cache in (None, "fp8"):
        with gemcut.Engine(model, kv_cache, cache_tokens=length) as engine:
            done = engine.generate(prompts, max_new_tokens=0, prompt_logprobs=True, top_logprobs=1)
        scores[kv_cache] = torch.tensor([answer.prompt_logprobs[1:] for answer in done])
        best[kv_cache] = torch.tensor(
            [[min(top) for top in answer.prompt_top_logprobs[1:]] for answer in done]
        )
        print(f"kv_cache={kv_cache}: perplexity {(-scores[kv_cache].mean()).exp():.3f}")
    error, same = (scores["fp8"] - scores[None]).abs().mean(), (best["fp8"] == best[None]).float().mean()
    print(f"a log-probability moves by {error:.3f} on average; the likeliest token is the same at {same:.1%}")


def acceptance(model: Any, tokenizer: Any) -> None:
    tasks = {
        "copying": [f"Repeat this text exactly:\n\n{topics[name][:500]}" for name in PASSAGES],
        "free writing": [
            f"Write a short story about {thing}." for thing in ("a fox", "the sea", "a clock", "rain")
        ],
    }
    for task, prompts in tasks.items():
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        for count in (4, 8):
            with gemcut.Engine(
                model, tokenizer=tokenizer, prompt_lookup_num_tokens=count, cache_tokens=2048
            ) as engine:
                engine.generate(chats, max_new_tokens=96)
                stats = engine.stats()
            held, steps = stats.accepted_tokens, stats.new_tokens - stats.accepted_tokens
            print(
                f"{task}, drafts of {count}: {held} of {stats.drafted_tokens} drafted tokens held "
                f"({held / max(stats.drafted_tokens, 1):.0%}); {stats.new_tokens / steps:.2f} tokens a step"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--windows", type=int, default=4)
    parser.add_argument("--length", type=int, default=1024)
    arguments = parser.parse_args()
    model = gemcut.load(arguments.model, dtype=None if torch.cuda.is_available() else torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    ids = tokenizer(topics["compound"], verbose=False)["input_ids"]
    if len(ids) < arguments.windows * arguments.length:
        parser.error(f"the text has only {len(ids)} tokens")
    cache_error(model, ids, arguments.windows, arguments.length)
    acceptance(model, tokenizer)


if __name__ == "__main__":
    main()
