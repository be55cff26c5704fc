"""`gemcut generate`."""

import sys
from typing import Annotated

from typer import Option

import gemcut
from gemcut.cli import options, talking
from gemcut.errors import ArgumentError


def generate(
    source: options.Model,
    prompt: Annotated[
        str | None, Option(help="What to ask, or the text to continue.", show_default="standard input")
    ] = None,
    format: options.Format = None,
    max_new_tokens: Annotated[int, Option(min=1, help="The longest answer.")] = 128,
    raw: Annotated[bool, Option("--raw", help="Continue the prompt without the chat template.")] = False,
    system: talking.System = None,
    temperature: talking.Temperature = None,
    top_k: talking.TopK = None,
    top_p: talking.TopP = None,
    min_p: talking.MinP = None,
    repetition_penalty: talking.RepetitionPenalty = None,
    seed: talking.Seed = None,
    adapter: talking.Adapter = None,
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
    """Stream a model's answer to stdout, then its speed and memory to stderr."""
    if prompt is None or prompt == "-":
        prompt = _read_prompt(from_terminal=prompt == "-")
    if not prompt.strip():
        raise ArgumentError("the prompt is empty; give --prompt some text, or pipe some in")

    from gemcut.cli.answer import encode, set_sampling, stream_answer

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
    tokens, model = encode(tokenizer, prompt, raw, system), load()
    if given:
        set_sampling(model, talking.with_defaults(model, given))
    speed = stream_answer(model, tokenizer, tokens, max_new_tokens)

    explanation = gemcut.explain(model)
    memory = f"weights: {options.size(explanation.weight_bytes)} ({options.formats_of(model)})"
    if explanation.expanded_bytes:
        memory += f", plus {options.size(explanation.expanded_bytes)} of expanded copies kept for speed"
    print(f"\n{speed}\n{memory}", file=sys.stderr)


def _read_prompt(from_terminal: bool) -> str:
    """Standard input as UTF-8, whatever the locale, less the final newline that `echo` adds."""
    if sys.stdin is None or (sys.stdin.isatty() and not from_terminal):
        return ""
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig").removesuffix("\n").removesuffix("\r")
    except UnicodeError:
        raise ArgumentError("the piped prompt is not valid UTF-8; convert it, as with iconv") from None
    except OSError as error:
        raise ArgumentError(f"cannot read the prompt from standard input ({error}); use --prompt") from None
