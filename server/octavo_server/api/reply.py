"""Runs a job and sends its answer, whole or as server-sent events, unless the client leaves."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from octavo_server.api.auth import with_private_cache
from octavo_server.api.bodies import lane_of
from octavo_server.api.sending import Json, encode_json, service_of
from octavo_server.errors import ApiError
from octavo_server.generation.choice import Delta
from octavo_server.generation.generation import Generation
from octavo_server.generation.job import Job

_MAX_TOKENS_ON_LOOP = 512  # more are written in a thread, so that other streams go on
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]


class Writer(ABC):
    """A protocol's side of one answer. Its methods may be called in a thread, one at a time."""

    repeats_prompt = False  # whether a choice's first delta costs as much as its prompt is long

    def __init__(self, generation: Generation) -> None:
        self.generation = generation

    @abstractmethod
    def write_whole(self, deltas: list[Delta]) -> Json: ...

    @abstractmethod
    def write_events(self, deltas: list[Delta]) -> bytes: ...

    @abstractmethod
    def write_ending(self, error: ApiError | None) -> bytes:
        """What ends a stream."""


class Reply(Response):
    """The job keeps its place in the queue until the client has taken the answer.

    So the answers that slow readers have yet to take are bounded, as the queue is.
    """

    def __init__(
        self, job: Job, make_writer: Callable[[Generation], Writer], stream: bool | None
    ) -> None:
        self.background = None
        self._job = job
        self._make_writer = make_writer
        self._send_answer = _send_stream if stream else _send_whole

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        job = with_private_cache(self._job, scope)
        request, task = Request(scope), asyncio.current_task()
        assert task
        watcher = asyncio.create_task(_cancel_on_disconnect(task, receive))
        try:
            # In a burst, this reaches the engine before the next request's body is parsed.
            async with service_of(request).generate(job, lane_of(request)) as generation:
                # In a task of its own, a token wakes fewer frames.
                await asyncio.create_task(self._send_answer(self._make_writer(generation), send))
        except asyncio.CancelledError:
            if not watcher.done():
                raise
            task.uncancel()
        finally:
            watcher.cancel()


async def _cancel_on_disconnect(task: asyncio.Task[None], receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    task.cancel()


async def _send_whole(writer: Writer, send: Send) -> None:
    deltas: list[Delta] = []
    while more := await writer.generation.take():
        deltas += more
    body = await _written(lambda all_: encode_json(writer.write_whole(all_)), writer, deltas)
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body, "more_body": True})
    await send({"type": "http.response.body"})  # waits until the client has caught up


async def _send_stream(writer: Writer, send: Send) -> None:
    generation = writer.generation
    # A grammar that cannot start still gets its 400.
    deltas = await generation.take() if generation.may_be_impossible else None
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    try:
        while deltas := deltas or await generation.take():
            body, deltas = await _written(writer.write_events, writer, deltas), None
            await send({"type": "http.response.body", "body": body, "more_body": True})
        ending = writer.write_ending(None)
    except ApiError as error:
        ending = writer.write_ending(error)
    await send({"type": "http.response.body", "body": ending})


async def _written(
    write: Callable[[list[Delta]], bytes], writer: Writer, deltas: list[Delta]
) -> bytes:
    num_tokens = len(deltas)
    if writer.repeats_prompt:
        sequences = writer.generation.sequences
        num_tokens += sum(len(sequences[d.index].request.prompt) for d in deltas if d.start)
    if num_tokens > _MAX_TOKENS_ON_LOOP:
        return await asyncio.to_thread(write, deltas)
    return write(deltas)
