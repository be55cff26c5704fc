"""What `generate`, `chat` and `serve` share: their options, and loading a model with its tokenizer."""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any

from typer import Option

import gemcut
from gemcut.errors import ArgumentError

_OWN = "the model's"
Adapter = Annotated[
    str | None, Option(help="A PEFT adapter to put on the model: a folder, or an id on the Hub.")
]
System = Annotated[str | None, Option(help="The system prompt.", show_default=_OWN)]
Temperature = Annotated[float | None, Option(help="0 takes the likeliest token.", show_default=_OWN)]
TopK = Annotated[int | None, Option(help="Draw from so many tokens; 0 is all.", show_default=_OWN)]
TopP = Annotated[float | None, Option(help="Draw from this share of the probability.", show_default=_OWN)]
MinP = Annotated[
    float | None, Option(help="Drop tokens below this share of the likeliest.", show_default=_OWN)
]
RepetitionPenalty = Annotated[float | None, Option(help="Above 1 discourages repeats.", show_default=_OWN)]
Seed = Annotated[int | None, Option(min=0, max=2**63 - 1, help="Makes the draws repeatable.")]
KvCache = Annotated[str | None, Option(help="fp8 halves the KV cache.", show_default="the activations' type")]
Context = Annotated[
    int | None, Option(min=2, help="The most tokens in a prompt and its answer.", show_default=_OWN)
]
PromptLookup = Annotated[int, Option(min=0, help="Speculate on so many tokens, copied from the text so far.")]


def sampling_options(**given: Any) -> dict[str, Any]:
    """The sampling options that the user gave, checked before any weights are read."""
    from gemcut.engine.options import Options

    given = {name: value for name, value in given.items() if value is not None}
    Options.checked(given, vocabulary=1)
    return given


def with_defaults(model: Any, given: dict[str, Any]) -> dict[str, Any]:
    """A filter such as top-p implies drawing, even for a model that is greedy by default."""
    from gemcut.models.batching.defaults import sampling_defaults

    implied = {"temperature": 1.0} if given.keys() & {"top_k", "top_p", "min_p"} else {}
    return implied | sampling_defaults(model) | given


def open_model(
    source: str,
    format: str | None,
    adapter: str | None,
    *,
    revision: str | None,
    trust_remote_code: bool,
    skip: list[str] | None,
    **options: Any,
) -> tuple[Any, Callable[[], Any]]:
    """The tokenizer, and a function that loads the model, so that a quick check need not wait for weights."""
    from gemcut.checkpoints import Checkpoint, Source
    from gemcut.checkpoints.source import ADAPTER_CONFIG
    from gemcut.cli.tokenizing import load_tokenizer
    from gemcut.models.loading.adapters import attach_adapter, fetch_adapter

    checkpoint, extra = Checkpoint.open(source, revision), None
    if adapter is not None:
        if checkpoint.adapter:
            raise ArgumentError(
                f"{source} has an adapter already; name its base model, or leave out --adapter"
            )
        checkpoint = replace(checkpoint, adapter=(files := Source.locate(adapter)))
        if not files.find(ADAPTER_CONFIG) or (extra := fetch_adapter(checkpoint)) is None:
            raise ArgumentError(f"{adapter} holds no adapter; name a folder with an {ADAPTER_CONFIG}")

    def load() -> Any:
        access: Any = {"revision": revision, "trust_remote_code": trust_remote_code}
        model = gemcut.load(source, format and format.lower(), skip=skip or (), **access, **options)
        if extra:
            attach_adapter(model, extra)
        return model.eval()

    return load_tokenizer(checkpoint, trust_remote_code), load
