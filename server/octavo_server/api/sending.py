"""Sends answers, whole or as server-sent events, and aborts them when the client leaves."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import msgspec
from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from octavo_server.api.fields import GenerationFields
from octavo_server.errors import ApiError
from octavo_server.generation.choice import Delta
from octavo_server.generation.generation import Generation
from octavo_server.generation.service import Service

Json = dict[str, Any]

encode_json = msgspec.json.Encoder().encode

_MAX_ID_CHARS = 256  # the id may be repeated with every token
_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx would hold the events back
}


def service_of(request: Request) -> Service:
    return request.app.state.service


def answer_id(request: Request, body: GenerationFields) -> str:
    chosen = request.headers.get("x-request-id") or body.request_id or uuid.uuid4().hex
    return chosen[:_MAX_ID_CHARS]


def json_response(
    content: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(encode_json(content), status, headers, "application/json")


def data_event(content: Any) -> bytes:
    return b"data: %b\n\n" % encode_json(content)


async def collect(request: Request, generation: Generation) -> list[list[Delta]]:
    """All the deltas of each choice."""
    with _closing_on_disconnect(generation, request.receive):
        return await generation.collect()


class EventStream(Response):
    """Writes each item of `events`, which holds one or more whole events, in one call.

    If the generation fails on the way, the stream ends with what `error_event` makes of it.
    """

    def __init__(
        self,
        generation: Generation,
        events: AsyncIterator[bytes],
        error_event: Callable[[ApiError], bytes],
    ) -> None:
        self.status_code = 200
        self.background = None
        self.init_headers(_STREAM_HEADERS)
        self._generation = generation
        self._events = events
        self._error_event = error_event

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with _closing_on_disconnect(self._generation, receive):
            if self._generation.may_be_impossible:
                await self._generation.wait()  # a grammar that cannot start still gets its 400
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            ending = b""
            try:
                async for body in self._events:
                    await send({"type": "http.response.body", "body": body, "more_body": True})
            except ApiError as error:
                ending = self._error_event(error)
            await send({"type": "http.response.body", "body": ending})


@contextmanager
def _closing_on_disconnect(generation: Generation, receive: Receive) -> Iterator[None]:
    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        generation.close()

    watcher = asyncio.create_task(watch())
    try:
        yield
    finally:
        watcher.cancel()
        generation.close()
