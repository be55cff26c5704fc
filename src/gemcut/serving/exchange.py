"""One completion request, from its body to its last byte."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_json
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gemcut.engine.request import Completion, Cursor
from gemcut.errors import ArgumentError, ContextError
from gemcut.serving import protocol, replies
from gemcut.serving.jobs import Job, Jobs, prompts_of
from gemcut.serving.metrics import Metrics
from gemcut.serving.protocol import ChatBody, CompletionBody, Refusal
from gemcut.serving.replies import ChatChoice, Choice, Spelling, TextChoice
from gemcut.serving.worker import Worker, log

BODY_BYTES = 8 << 20
CLIENT_LEFT = 499  # nginx's status, here only for the metrics
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


@dataclass
class Service:
    """What the requests share."""

    name: str
    worker: Worker
    jobs: Jobs
    spelling: Spelling
    metrics: Metrics
    max_queue: int
    queued: int = 0  # choices of the requests under way

    def check_name(self, name: str | None) -> None:
        if name not in (None, self.name):
            raise Refusal(f"this server has only the model {self.name!r}", "model", 404, "model_not_found")


def json_response(content: Any, status: int = 200) -> Response:
    headers = {429: {"retry-after": "1"}, 401: {"www-authenticate": "Bearer"}}.get(status)
    return Response(to_json(content), status, headers, "application/json")


class Exchange:
    """An ASGI response that also reads and runs the request, so that one `finally` covers every ending."""

    def __init__(self, service: Service, kind: type[ChatBody] | type[CompletionBody]) -> None:
        self._service, self._kind, self._arrival = service, kind, time.monotonic()
        self._answers: list[Completion] = []
        self._choices: list[ChatChoice | TextChoice] = []
        self._changed, self._is_streaming, self._queued = asyncio.Event(), False, 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = 200
        try:
            await self._serve(scope, receive, send)
        except ClientDisconnect:
            status = CLIENT_LEFT
        except Exception as error:
            refusal = _as_refusal(error)
            status = refusal.status
            if self._is_streaming:
                await send({"type": "http.response.body", "body": _event(refusal.body)})
            else:
                await json_response(refusal.body, status)(scope, receive, send)
        finally:
            self._service.queued -= self._queued
            self._service.metrics.requests.labels(status).inc()

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, data = self._service, await _read(Request(scope, receive))
        body: Any = await run_in_threadpool(protocol.parse, self._kind, data)
        service.check_name(body.model)
        self._enqueue(body.n * (1 if isinstance(body, ChatBody) else len(prompts_of(body))))
        await run_in_threadpool(self._add, body)

        listener = asyncio.create_task(_until_disconnected(receive))
        listener.add_done_callback(lambda _: self._changed.set())
        prefix, whole_kind, piece_kind = self._choices[0].KINDS
        head = {"id": f"{prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": service.name}
        try:
            with service.worker.watching(self._answers, self._changed):
                if body.stream:
                    await self._stream(body, head | {"object": piece_kind}, listener.done, send)
                else:
                    reply = head | {"object": whole_kind} | await self._gather(body, listener.done)
                    await json_response(reply)(scope, receive, send)
        finally:
            listener.cancel()

    def _enqueue(self, count: int) -> None:
        service = self._service
        if count > service.max_queue:
            raise Refusal(
                f"it asks for {count} choices, and the server takes {service.max_queue}; split it", "n"
            )
        if service.queued + count > service.max_queue:
            message = f"the server has its limit of {service.max_queue} choices under way; try again shortly"
            raise Refusal(message, status=429, code="rate_limit_exceeded")
        service.queued, self._queued = service.queued + count, count

    def _add(self, body: ChatBody | CompletionBody) -> None:
        """Submits the request to the engine.

        Runs in a worker thread, since tokenising and schemas may be slow.
        """
        service = self._service
        job: Job = service.jobs.chat(body) if isinstance(body, ChatBody) else service.jobs.completion(body)
        try:
            for prompt in job.prompts:
                for copy in range(body.n):
                    index = len(self._choices)
                    self._choices.append(
                        ChatChoice(index, service.spelling, job.reading)
                        if isinstance(body, ChatBody)
                        else TextChoice(index, service.spelling, prompt, body.echo)
                    )
                    options = job.options | {"seed": None if body.seed is None else body.seed + copy}
                    ids = self._answers[-1].prompt if copy else prompt
                    self._answers.append(service.worker.engine.add(ids, **options))
        except BaseException:
            service.worker.cancel(self._answers)
            raise

    async def _gather(self, body: protocol.Common, has_left: Callable[[], bool]) -> dict[str, Any]:
        joined: list[Choice] = [{} for _ in self._choices]
        async for pieces in self._pieces(has_left):
            for piece in pieces:
                replies.join(joined[piece["index"]], piece)
        choices = [choice.whole(one) for choice, one in zip(self._choices, joined, strict=True)]
        return {"choices": choices, "usage": replies.usage(self._answers, body.n)}

    async def _stream(
        self, body: protocol.Common, head: dict, has_left: Callable[[], bool], send: Send
    ) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        self._is_streaming = True
        async for pieces in self._pieces(has_left):
            events = b"".join(_event(head | {"choices": [piece]}) for piece in pieces)
            await send({"type": "http.response.body", "body": events, "more_body": True})
        usage = _event(head | {"choices": [], "usage": replies.usage(self._answers, body.n)})
        end = usage * body.stream_options.include_usage + b"data: [DONE]\n\n"
        await send({"type": "http.response.body", "body": end})

    async def _pieces(self, has_left: Callable[[], bool]) -> AsyncIterator[list[Choice]]:
        cursors, metrics, has_begun = list(map(Cursor, self._answers)), self._service.metrics, False
        while not has_left():
            self._changed.clear()
            pieces = []
            for cursor, choice in zip(cursors, self._choices, strict=True):
                if piece := cursor.read():
                    if piece.finish_reason in ("error", "cancelled"):
                        cause = piece.error or "a step of the model failed; the server's log says why"
                        raise Refusal(cause, status=500)
                    if not has_begun:
                        has_begun = True
                        metrics.first_token.observe(time.monotonic() - self._arrival)
                    pieces.append(choice.piece(piece))
            if any(pieces):
                yield list(filter(None, pieces))
            if all(cursor.is_done for cursor in cursors):
                metrics.duration.observe(time.monotonic() - self._arrival)
                return
            await self._changed.wait()
        raise ClientDisconnect


async def _read(request: Request) -> bytes:
    # Against CSRF: any web page can post to localhost, but with this type the browser asks the server first.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise Refusal("the body must be JSON; send it with `Content-Type: application/json`")
    too_large = Refusal(f"the body is larger than {BODY_BYTES >> 20} MiB; shorten it", status=413)
    if int(request.headers.get("content-length", 0)) > BODY_BYTES:
        raise too_large
    data = bytearray()
    async for part in request.stream():
        data += part
        if len(data) > BODY_BYTES:
            raise too_large
    return bytes(data)


async def _until_disconnected(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _event(content: Any) -> bytes:
    return b"data: " + to_json(content) + b"\n\n"


def _as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, ArgumentError):
        return Refusal(
            str(error), code="context_length_exceeded" if isinstance(error, ContextError) else None
        )
    log.error("a request failed", exc_info=error)
    return Refusal("the request failed; the server's log says why", status=500)
