"""Turns an answer's ASGI messages into few, since each costs Ray milliseconds of CPU on its way."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

from starlette.types import Message

_START, _BODY = "http.response.start", "http.response.body"
_HEADERS_WAIT_S = 0.25


async def in_batches(
    outgoing: asyncio.Queue[Message | None], app: asyncio.Task[None], pause_s: Callable[[], float]
) -> AsyncIterator[list[Message]]:
    """Yields what `app` puts in `outgoing`, until it has ended.

    The headers wait briefly for the first token, which is never held back. Later tokens
    gather for `pause_s`.
    """
    app.add_done_callback(lambda _: outgoing.put_nowait(None))
    while True:
        batch = [await outgoing.get()]
        if batch[0] and batch[0]["type"] == _START:
            with suppress(TimeoutError):
                async with asyncio.timeout(_HEADERS_WAIT_S):
                    batch.append(await outgoing.get())
        batch += (outgoing.get_nowait() for _ in range(outgoing.qsize()))
        if messages := _joined([message for message in batch if message]):
            yield messages
        if batch[-1] is None:
            return
        if messages[-1].get("body"):
            await asyncio.wait([app], timeout=pause_s())


def _joined(messages: list[Message]) -> list[Message]:
    """The ingress and the proxy would pass on each body by itself."""
    joined = [each for each in messages if each["type"] != _BODY]
    if bodies := [each for each in messages if each["type"] == _BODY]:
        joined.append({**bodies[-1], "body": b"".join(each.get("body", b"") for each in bodies)})
    return joined
