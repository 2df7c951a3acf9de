"""A scripted OpenAI-style server on a loopback socket, for testing the load tester."""

import asyncio
import contextlib
import json
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any

from aiohttp import web

Body = dict[str, Any]
Script = Callable[[web.Request, Body], Awaitable[web.StreamResponse]]

DONE = b"data: [DONE]\n\n"


def event(document: Body) -> bytes:
    return b"data: " + json.dumps(document, ensure_ascii=False).encode() + b"\n\n"


def token_event(body: Body, text: str, finish_reason: str | None = None) -> bytes:
    piece = {"delta": {"content": text}} if "messages" in body else {"text": text}
    return event({"choices": [{"index": 0, **piece, "finish_reason": finish_reason}]})


def usage_event(prompt_tokens: int, completion_tokens: int) -> bytes:
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
    return event({"choices": [], "usage": usage})


def text_of(message: Body) -> str:
    content = message["content"]
    return content if isinstance(content, str) else " ".join(p.get("text", "") for p in content)


def whole_reply(body: Body) -> list[bytes]:
    """The events of a good reply, with one token for each id or word of the prompt."""
    if "messages" in body:
        prompt = " ".join(text_of(message) for message in body["messages"])
    else:
        prompt = body["prompt"]
    return [
        *[token_event(body, "a ")] * (body["max_tokens"] - 1),
        token_event(body, "z", "length"),
        usage_event(len(prompt.split() if isinstance(prompt, str) else prompt), body["max_tokens"]),
        DONE,
    ]


async def stream(request: web.Request, events: list[bytes]) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for data in events:
        await response.write(data)
    return response


async def answer(request: web.Request, body: Body) -> web.StreamResponse:
    return await stream(request, whole_reply(body))


class MockServer:
    def __init__(self) -> None:
        self.url = ""
        self.model = "mock"
        self.api_key: str | None = None
        self.word_level = False
        self.script: Script = answer
        self.bodies: list[Body] = []
        self.metrics: list[str | None] = []  # a page for each scrape, where None fails

    @contextlib.asynccontextmanager
    async def listening(self) -> AsyncIterator[None]:
        app = web.Application(client_max_size=16 * 2**20)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_post("/detokenize", self._detokenize)
        app.router.add_post("/v1/completions", self._generate)
        app.router.add_post("/v1/chat/completions", self._generate)
        runner = web.AppRunner(app, handler_cancellation=True)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
        self.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        yield
        await runner.cleanup()

    async def _models(self, request: web.Request) -> web.Response:
        self._authorize(request)
        return web.json_response({"data": [{"id": self.model}]})

    async def _metrics(self, _: web.Request) -> web.Response:
        page = self.metrics.pop(0) if self.metrics else None
        return web.Response(text=page, status=200 if page else 503)

    async def _detokenize(self, request: web.Request) -> web.Response:
        separator = " " if self.word_level else ""
        tokens = (await request.json())["tokens"]
        return web.json_response({"prompt": separator.join(f"t{token}" for token in tokens)})

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        self._authorize(request)
        body = await request.json()
        assert ("messages" in body) == ("chat" in request.path)
        self.bodies.append(body)
        return await self.script(request, body)

    def _authorize(self, request: web.Request) -> None:
        if self.api_key and request.headers.get("Authorization") != f"Bearer {self.api_key}":
            raise web.HTTPUnauthorized


@contextlib.contextmanager
def running_server() -> Iterator[MockServer]:
    server = MockServer()
    ready, stop = threading.Event(), threading.Event()

    async def serve() -> None:
        async with server.listening():
            ready.set()
            await asyncio.to_thread(stop.wait)

    thread = threading.Thread(target=asyncio.run, args=(serve(),))
    thread.start()
    try:
        assert ready.wait(timeout=30)
        yield server
    finally:
        stop.set()
        thread.join()
