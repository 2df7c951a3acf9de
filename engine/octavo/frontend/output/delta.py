"""What a generation gives out: a delta for each token, or a choice's deltas put together."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from octavo.frontend.parsing import Arguments, CallStart, Content, Event, Reasoning
from octavo.messages import Start, TokenLogprobs

FinishReason = Literal["stop", "length", "tool_calls", "abort", "error"]


class Delta(Struct, gc=False):
    index: int  # of the choice: `n` for each prompt in turn
    token: int | None  # None with `max_tokens` 0, and at an abort
    text: str  # may be empty while a character or a possible stop string is unfinished
    events: Sequence[Event]  # for a conversation, the text as the parser read it
    offset: int  # of the token in the choice's text, in characters
    logprobs: TokenLogprobs | None
    start: Start | None  # on a choice's first delta
    finish_reason: FinishReason | None  # on its last
    stop_reason: str | int | None  # the client's stop string or token id that matched


@dataclass
class ToolCall:
    id: str
    name: str
    arguments: str = ""  # JSON text, unfinished if the answer was cut short


@dataclass
class Message:
    reasoning: str
    content: str
    tool_calls: list[ToolCall]

    @classmethod
    def from_deltas(cls, deltas: Iterable[Delta]) -> "Message":
        reasoning, content = [], []
        calls: list[tuple[CallStart, list[str]]] = []
        for event in (event for delta in deltas for event in delta.events):
            match event:
                case Content(text):
                    content.append(text)
                case Reasoning(text):
                    reasoning.append(text)
                case CallStart():
                    calls.append((event, []))
                case Arguments(index, text):
                    calls[index][1].append(text)
        tool_calls = [ToolCall(start.id, start.name, "".join(pieces)) for start, pieces in calls]
        return cls("".join(reasoning), "".join(content), tool_calls)
