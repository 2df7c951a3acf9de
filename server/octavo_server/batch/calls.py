"""Sends a request through the server's own application, with no socket between."""

import asyncio

from starlette.types import ASGIApp, Message

from octavo.logs import logger
from octavo_server.batch.lines import Answer, Request


async def call(app: ASGIApp, request: Request) -> Answer:
    """Cancelling it aborts the request."""
    scope = {
        "type": "http",
        "method": "POST",
        "path": request.url,
        "query_string": b"",
        "headers": [(b"content-length", b"%d" % len(request.body))],
    }
    incoming: asyncio.Queue[Message] = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": request.body})
    status, chunks = 500, []

    async def send(message: Message) -> None:
        nonlocal status
        status = message.get("status", status)
        chunks.append(message.get("body", b""))

    try:
        await app(scope, incoming.get, send)
    except Exception:  # What has been sent may be half an answer.
        logger.exception("Line %d failed", request.number)
        return Answer.of(500, "The request failed. The job's log has the cause.")
    return Answer(status, b"".join(chunks))
