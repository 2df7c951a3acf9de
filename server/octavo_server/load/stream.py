"""Reads one streamed reply: when its tokens came, how many there were, and whether it was whole."""

from dataclasses import dataclass, field
from typing import Any

import msgspec

_MAX_MESSAGE_CHARS = 300


@dataclass
class Outcome:
    """What became of one request. Times are seconds on one monotonic clock."""

    planned_at: float
    ended_at: float
    failure: str | None = None
    token_times: list[float] = field(default_factory=list)  # one for each event of a reply
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int | None = None
    cut_short: bool = False  # told to ignore end-of-sequence, but stopped early all the same


class RequestFailed(Exception):
    """The server did not deliver a whole reply."""


class _Delta(msgspec.Struct, frozen=True, gc=False):
    role: str | None = None
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[msgspec.Raw] | None = None


class _Choice(msgspec.Struct, gc=False):
    text: str | None = None
    delta: _Delta = _Delta()
    finish_reason: str | None = None


class _PromptDetails(msgspec.Struct, gc=False):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: _PromptDetails | None = None


class _Event(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode_event = msgspec.json.Decoder(_Event).decode


class ReplyStream:
    """Parses server-sent events from completions or chat, however the bytes are divided."""

    def __init__(self) -> None:
        self._partial_line = b""
        self._pieces: list[str] = []
        self._text_times: list[float] = []
        self._blank_times: list[float] = []
        self._finished = False
        self._saw_done = False
        self._usage: _Usage | None = None

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def feed(self, data: bytes, now: float) -> None:
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                self._read_event(line[5:].strip(), now)
            elif line.startswith(b"error:"):  # llama.cpp has a field of its own for errors
                raise RequestFailed(f"error event: {error_message(line[6:])}")

    def outcome(self, planned_at: float, ended_at: float) -> Outcome:
        """The result, once the connection has delivered everything."""
        if not self._finished or not (self._usage or self._saw_done):
            raise RequestFailed("the stream ended before the reply was finished")
        if self._usage is None:
            raise RequestFailed("the server reported no usage, so tokens cannot be counted")
        details = self._usage.prompt_tokens_details
        return Outcome(
            planned_at,
            ended_at,
            # An early blank event must not pass for the first token. But random weights can
            # make a reply of special tokens alone, and then blank events are all there is.
            token_times=self._text_times or self._blank_times or [ended_at],
            input_tokens=self._usage.prompt_tokens,
            output_tokens=self._usage.completion_tokens,
            cached_tokens=details.cached_tokens if details else None,
        )

    def _read_event(self, payload: bytes, now: float) -> None:
        if payload == b"[DONE]":
            self._saw_done = True
            return
        try:
            event = _decode_event(payload)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise RequestFailed(f"unreadable event: {error}") from None
        if event.error is not None:
            raise RequestFailed(f"error event: {error_message(payload)}")
        self._usage = event.usage or self._usage
        for choice in event.choices or ():
            self._read_choice(choice, now)

    def _read_choice(self, choice: _Choice, now: float) -> None:
        delta = choice.delta
        if text := choice.text or delta.content:
            self._pieces.append(text)
        if text or delta.reasoning or delta.reasoning_content or delta.tool_calls:
            self._text_times.append(now)
        elif delta.role is None:
            self._blank_times.append(now)
        if choice.finish_reason in ("abort", "error"):
            raise RequestFailed(f"the server ended the reply with {choice.finish_reason!r}")
        if choice.finish_reason:
            self._finished = True


def parse_json(body: bytes) -> Any:
    """What a server sent, or None if it is not JSON."""
    try:
        return msgspec.json.decode(body.decode(errors="replace"))
    except msgspec.DecodeError:
        return None


def error_message(body: bytes) -> str:
    """The gist of a server's error, as one line that is safe to print."""
    text = body.decode(errors="replace")
    match parse_json(body):
        case {"error": {"message": str(message)}} | {"error": str(message)}:
            text = message
        case {"message": str(message)} | {"detail": str(message)}:
            text = message
    printable = "".join(char if char.isprintable() else " " for char in text)
    return " ".join(printable.split())[:_MAX_MESSAGE_CHARS]
