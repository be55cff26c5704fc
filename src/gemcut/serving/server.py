"""The routes, and the process that serves them."""

import gc
import hmac
import signal
import socket
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import uvicorn
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from gemcut.errors import ArgumentError
from gemcut.models.batching.engine import Engine
from gemcut.serving.exchange import Exchange, Service, json_response
from gemcut.serving.jobs import Jobs
from gemcut.serving.metrics import Metrics
from gemcut.serving.protocol import ChatBody, CompletionBody, Refusal
from gemcut.serving.replies import Spelling
from gemcut.serving.worker import Worker

DRAIN_SECONDS = 600  # after SIGTERM; a client that has stopped reading would else hold the server for ever


def make_app(
    engine: Engine, model: Any, tokenizer: Any, *, name: str, max_queue: int, api_key: str | None = None
) -> Starlette:
    worker, jobs = Worker(engine), Jobs(model, tokenizer, engine.context)
    service = Service(name, worker, jobs, Spelling(tokenizer), Metrics(engine), max_queue)
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "gemcut"}
    card["max_model_len"] = engine.context

    def one_model(request: Request) -> Response:
        service.check_name(request.path_params["name"])
        return json_response(card)

    def metrics(request: Request) -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def health(request: Request) -> Response:
        if not worker.is_healthy:
            raise Refusal("the engine fails on every step; restart the server", status=503)
        return json_response({"status": "ok"})

    def guarded(method: str, path: str, respond: Callable[[Request], Any]) -> Route:
        async def endpoint(request: Request) -> Any:
            _check_key(request, api_key)
            return respond(request)

        return Route(path, endpoint, methods=[method])

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        with _frozen_heap(), worker.running():
            yield

    routes = [
        guarded("POST", "/v1/chat/completions", lambda _: Exchange(service, ChatBody)),
        guarded("POST", "/v1/completions", lambda _: Exchange(service, CompletionBody)),
        guarded("GET", "/v1/models", lambda _: json_response({"object": "list", "data": [card]})),
        guarded("GET", "/v1/models/{name:path}", one_model),
        guarded("GET", "/metrics", metrics),
        Route("/health", health),
    ]
    handlers = {Refusal: _refuse, HTTPException: _refuse}
    return Starlette(routes=routes, exception_handlers=handlers, lifespan=lifespan)


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (")[0]
        raise ArgumentError(
            f"cannot listen on {host}:{port} ({cause}); choose another --host or --port"
        ) from None
    # Connections inherit it. Nagle's algorithm would hold a small chunk back for up to 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def make_server(app: Starlette) -> uvicorn.Server:
    settings: Any = {"log_level": "warning", "timeout_graceful_shutdown": DRAIN_SECONDS, "ws": "none"}
    return uvicorn.Server(uvicorn.Config(app, lifespan="on", **settings))


def run(server: uvicorn.Server, listener: socket.socket, announce: Callable[[], None]) -> None:
    """Serves until SIGTERM or Ctrl-C, and then until the running answers have ended."""
    # uvicorn raises the signal again when it has finished, which should not end the process as a failure.
    before = {one: signal.signal(one, server.handle_exit) for one in (signal.SIGTERM, signal.SIGINT)}
    try:
        announce()
        server.run([listener])
    finally:
        for one, handler in before.items():
            signal.signal(one, handler)


@contextmanager
def _frozen_heap() -> Iterator[None]:
    """Hides torch's and transformers' objects from the garbage collector, whose full pass over them would
    stall every stream for a quarter of a second."""
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _check_key(request: Request, api_key: str | None) -> None:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if api_key and not (scheme.lower() == "bearer" and hmac.compare_digest(given.encode(), api_key.encode())):
        message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
        raise Refusal(message, status=401, code="invalid_api_key")


async def _refuse(request: Request, error: Any) -> Response:
    if isinstance(error, HTTPException):
        routes = "/v1/chat/completions and /v1/completions, and GET of /v1/models, /health and /metrics"
        error = Refusal(f"{error.detail}; this server takes POST to {routes}", status=error.status_code)
    return json_response(error.body, error.status)
