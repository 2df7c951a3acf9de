"""Talks HTTP to the server under test."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import aiohttp
import msgspec
from prometheus_client.parser import text_string_to_metric_families

from octavo.bench import BenchError
from octavo_server.load.conversation import ChatMessage, Turn
from octavo_server.load.flags import CHAT
from octavo_server.load.stream import (
    Outcome,
    ReplyStream,
    RequestFailed,
    error_message,
    parse_json,
)

_PROBE_TIMEOUT = aiohttp.ClientTimeout(total=15)
_JSON_HEADERS = {"Content-Type": "application/json"}


class DraftCounts(NamedTuple):
    """Since the server started."""

    num_verified: float  # the times that a sequence's step had drafts
    num_accepted: float


def server_root(base_url: str) -> str:
    """The URL that endpoints are added to. OpenAI's clients are given it with /v1 at the end."""
    try:
        parts = urlsplit(base_url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise BenchError(f"--base-url should look like http://HOST:PORT, not {base_url!r}")
    if parts.username is not None:
        raise BenchError("--base-url is printed and saved, so put the key in OPENAI_API_KEY")
    return base_url.rstrip("/").removesuffix("/v1")


def open_session(
    timeout_s: float, headers: Sequence[tuple[str, str]] = ()
) -> aiohttp.ClientSession:
    api_key = os.environ.get("OPENAI_API_KEY", "").strip()
    authorization = {"authorization": f"Bearer {api_key}"} if api_key else {}
    return aiohttp.ClientSession(
        # A connection for each request: reusing one races with the server closing it, and the
        # lost race would be reported as the server's failure.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        headers=authorization | {name.lower(): value for name, value in headers},
        timeout=aiohttp.ClientTimeout(total=timeout_s),
    )


async def choose_model(session: aiohttp.ClientSession, root: str, model: str | None) -> str:
    """Check that the server answers, and return `model` or else the first that it lists."""
    url = f"{root}/v1/models"
    try:
        async with session.get(url, timeout=_PROBE_TIMEOUT) as response:
            body = await response.read()
    except (aiohttp.ClientError, TimeoutError) as error:
        raise BenchError(f"cannot reach {root}: {_describe(error)}") from None
    if response.status == 401:
        raise BenchError(f"{root} wants a valid key: set OPENAI_API_KEY")
    if model:
        return model
    match parse_json(body):
        case {"data": [{"id": str(first_model)}, *_]}:
            return first_model
    raise BenchError(f"{url} lists no model (HTTP {response.status}): name one with --model")


async def word_level_vocabulary(
    session: aiohttp.ClientSession, root: str, model: str
) -> list[str] | None:
    """Some of the server's words, if its tokenizer has one word for each id.

    Such stand-ins go with dummy weights. They read all English as the same unknown token, which
    would make every prompt a cache hit.
    """
    request = {"model": model, "tokens": list(range(16, 256))}
    try:
        async with session.post(
            f"{root}/detokenize", json=request, timeout=_PROBE_TIMEOUT
        ) as response:
            body = await response.read()
    except (aiohttp.ClientError, TimeoutError):
        return None
    match parse_json(body):
        case {"prompt": str(text)} if len(set(text.split())) == len(request["tokens"]):
            return text.split()
    return None


async def draft_counts(session: aiohttp.ClientSession, root: str) -> DraftCounts | None:
    """None if the server's metrics cannot be read."""
    try:
        async with session.get(f"{root}/metrics", timeout=_PROBE_TIMEOUT) as response:
            response.raise_for_status()
            families = text_string_to_metric_families(await response.text())
        totals = {each.name: sum(sample.value for sample in each.samples) for each in families}
    except (aiohttp.ClientError, TimeoutError, ValueError):
        return None
    prefix = "vllm:spec_decode_num"
    verified, accepted = (totals.get(f"{prefix}_{n}", 0) for n in ("drafts", "accepted_tokens"))
    return DraftCounts(verified, accepted)


@dataclass
class Client:
    session: aiohttp.ClientSession
    root: str
    endpoint: str
    common_fields: dict[str, Any]  # the model and sampling settings

    async def send(
        self, history: Sequence[ChatMessage], turn: Turn, planned_at: float
    ) -> tuple[Outcome, str]:
        """Stream one reply. Returns its outcome, which holds any failure, and its text."""
        stream = ReplyStream()
        try:
            await self._stream(self._body(history, turn), stream)
            outcome = stream.outcome(planned_at, time.perf_counter())
        except (RequestFailed, aiohttp.ClientError, OSError) as error:
            return Outcome(planned_at, time.perf_counter(), failure=_describe(error)), ""
        if self.common_fields.get("ignore_eos"):
            outcome.cut_short = outcome.output_tokens < turn.output_len
        return outcome, stream.text

    def _body(self, history: Sequence[ChatMessage], turn: Turn) -> bytes:
        body: dict[str, Any] = self.common_fields | {
            "max_tokens": turn.output_len,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if self.endpoint == CHAT:
            body["messages"] = [*history, *turn.chat_messages]
        else:
            body["prompt"] = turn.token_ids or "\n\n".join(m["content"] for m in turn.messages)
        return msgspec.json.encode(body)

    async def _stream(self, body: bytes, stream: ReplyStream) -> None:
        url = self.root + self.endpoint
        async with self.session.post(url, data=body, headers=_JSON_HEADERS) as response:
            if response.status != 200:
                message = error_message(await response.read()) or response.reason
                raise RequestFailed(f"HTTP {response.status}: {message}")
            if response.content_type == "application/json":
                raise RequestFailed(f"not a stream: {error_message(await response.read())}")
            while data := await response.content.readany():
                stream.feed(data, time.perf_counter())


def _describe(error: Exception) -> str:
    match error:
        case TimeoutError():
            return "timed out"
        case aiohttp.ClientPayloadError() | aiohttp.ServerDisconnectedError():
            return "the server closed the connection before the reply was finished"
        case aiohttp.ClientConnectorError(os_error=ConnectionRefusedError()):
            return "connection refused"
    return " ".join(str(error).split())
