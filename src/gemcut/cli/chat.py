"""`gemcut chat`."""

import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import gemcut
from gemcut.cli import options, talking
from gemcut.errors import ArgumentError, ContextError, SamplingError

if TYPE_CHECKING:
    from gemcut.engine.request import Completion


def chat(
    source: options.Model,
    format: options.Format = None,
    max_new_tokens: Annotated[int, Option(min=1, help="The longest answer.")] = 2048,
    system: talking.System = None,
    temperature: talking.Temperature = None,
    top_k: talking.TopK = None,
    top_p: talking.TopP = None,
    min_p: talking.MinP = None,
    repetition_penalty: talking.RepetitionPenalty = None,
    seed: talking.Seed = None,
    adapter: talking.Adapter = None,
    kv_cache: talking.KvCache = None,
    context: talking.Context = None,
    prompt_lookup: talking.PromptLookup = 0,
    group_size: options.GroupSize = None,
    symmetric: options.Symmetric = None,
    head: options.Head = False,
    skip: options.Skip = None,
    expand: options.Expand = False,
    strict: options.Strict = False,
    device: options.Device = None,
    dtype: options.Dtype = None,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Talk with a model, a line for each turn. Ctrl-C stops an answer, /reset forgets, and Ctrl-D leaves."""
    given = talking.sampling_options(
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
    )
    tokenizer, load = talking.open_model(
        source,
        format,
        adapter,
        device=device,
        dtype=dtype,
        group_size=group_size,
        symmetric=symmetric,
        head=head,
        skip=skip,
        expand=expand,
        strict=strict,
        revision=revision,
        trust_remote_code=trust_remote_code,
    )
    if not tokenizer.chat_template:
        raise ArgumentError(f"{source} has no chat template; `gemcut generate` continues plain text")
    model = load()
    sampling = talking.with_defaults(model, given) | {"max_new_tokens": max_new_tokens}
    engine = gemcut.Engine(
        model,
        kv_cache,
        tokenizer=tokenizer,
        context=context,
        max_sequences=1,
        prompt_lookup_num_tokens=prompt_lookup,
    )
    opening = [] if system is None else [{"role": "system", "content": system}]
    turns = opening
    with engine:
        for line in _lines():
            if line.strip() == "/reset":
                turns = opening
                continue
            asked = [*turns, {"role": "user", "content": line}]
            try:
                answer = _answer(engine, asked, sampling)
            except ContextError as error:
                print(f"error: {error}, or start again with /reset", file=sys.stderr)
                continue
            turns = [*asked, {"role": "assistant", "content": answer.text or ""}]


def _lines() -> Iterator[str]:
    """What the user types, or pipes in. A line that ends in a backslash goes on in the next."""
    if sys.stdin is None:
        return
    if is_live := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401 (gives `input` its editing and history)
        print("Ctrl-C stops an answer, /reset forgets the conversation, and Ctrl-D leaves.", file=sys.stderr)
    text = ""
    while True:
        try:
            line = (
                input("... " if text else "\n> ") if is_live else next(sys.stdin.buffer).decode("utf-8-sig")
            )
        except (EOFError, StopIteration):
            return
        except UnicodeError:
            raise ArgumentError("the input is not valid UTF-8; convert it, as with iconv") from None
        text += line.rstrip("\r\n")
        if text.endswith("\\"):
            text = text[:-1] + "\n"
            continue
        if text.strip() == "/exit":
            return
        if text.strip():
            yield text
        text = ""


def _answer(engine: "gemcut.Engine", turns: list[dict[str, str]], sampling: dict[str, Any]) -> "Completion":
    """Prints it as it comes, and then its speed."""
    start, answer = time.perf_counter(), engine.add(turns, **sampling)
    try:
        for piece in engine.stream(answer):
            print(piece.text, end="", flush=True)
    except KeyboardInterrupt:
        engine.cancel(answer)
    print(flush=True)
    if answer.error:
        raise SamplingError(answer.error)
    seconds, count = time.perf_counter() - start, len(answer.tokens)
    cut = {"length": ", cut at the limit", "cancelled": ", stopped"}.get(answer.finish_reason or "", "")
    reused = f"{answer.cached_tokens} of the prompt's {len(answer.prompt)} were cached"
    print(f"[{count} token{'s' * (count != 1)} in {seconds:.1f} s{cut}; {reused}]", file=sys.stderr)
    return answer
