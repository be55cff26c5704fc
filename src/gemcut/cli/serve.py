"""`gemcut serve`."""

import ipaddress
import sys
import warnings
from importlib.util import find_spec
from typing import Annotated

from typer import Option

import gemcut
from gemcut.cli import options, talking
from gemcut.errors import ArgumentError, GemcutError

_NEEDED = ("llguidance", "prometheus_client", "pydantic", "starlette", "uvicorn")


def serve(
    source: options.Model,
    format: options.Format = None,
    host: Annotated[str, Option(help="The address to listen on; 0.0.0.0 is every one.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
    api_key: Annotated[str | None, Option(help="Clients must send it as their bearer token.")] = None,
    name: Annotated[str | None, Option(help="What clients call the model.", show_default="MODEL")] = None,
    max_queue: Annotated[int, Option(min=1, help="The most answers that run or wait; more get 429.")] = 2048,
    max_sequences: Annotated[int, Option(min=1, help="The most answers that run at once.")] = 512,
    cache_tokens: Annotated[
        int | None, Option(min=1, help="The KV cache's size.", show_default="most of the free memory")
    ] = None,
    kv_cache: talking.KvCache = None,
    context: talking.Context = None,
    prompt_lookup: talking.PromptLookup = 0,
    adapter: talking.Adapter = None,
    group_size: options.GroupSize = None,
    symmetric: options.Symmetric = None,
    head: options.Head = False,
    skip: options.Skip = None,
    activations: options.Activations = None,
    expand: options.Expand = False,
    strict: options.Strict = False,
    device: options.Device = None,
    dtype: options.Dtype = None,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Serve a model over HTTP, with OpenAI's API."""
    if missing := [package for package in _NEEDED if find_spec(package) is None]:
        raise GemcutError(f"the server needs {', '.join(missing)}; run `pip install 'gemcut[serve]'`")
    if api_key is not None and not (api_key and all(" " < letter <= "~" for letter in api_key)):
        raise ArgumentError("--api-key is empty, or holds spaces or letters outside ASCII; choose another")

    from gemcut.serving import server

    with server.listen(host, port) as listener:  # first, so that a port in use does not wait for the weights
        address, port = listener.getsockname()[:2]
        if not (api_key or ipaddress.ip_address(address).is_loopback):
            warnings.warn(
                f"anyone who can reach {address} can use the model; --api-key prevents it", stacklevel=1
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
            activations=activations and activations.lower(),
            expand=expand,
            strict=strict,
            revision=revision,
            trust_remote_code=trust_remote_code,
        )
        model = load()
        engine = gemcut.Engine(
            model,
            kv_cache,
            tokenizer=tokenizer,
            context=context,
            cache_tokens=cache_tokens,
            max_sequences=max_sequences,
            prompt_lookup_num_tokens=prompt_lookup,
        )
        name = name or source
        app = server.make_app(engine, model, tokenizer, name=name, max_queue=max_queue, api_key=api_key)
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}/v1"
        sizes = f"a context of {engine.context:,} tokens, and a cache of {engine.stats().cache_tokens:,}"
        with engine:
            line = f"Serving {name} at {url}, with {sizes}"
            server.run(server.make_server(app), listener, lambda: print(line, file=sys.stderr, flush=True))
