"""What the load tester sends: conversations. A lone prompt is a conversation of one turn."""

from typing import NamedTuple, TypedDict


class Message(TypedDict):
    role: str
    content: str


class Turn(NamedTuple):
    """What a user adds to a conversation, and the most tokens that the reply may have."""

    output_len: int
    messages: tuple[Message, ...] = ()
    token_ids: list[int] | None = None  # in place of messages, for completions
    pause_s: float = 0.0  # after the reply to the turn before


Conversation = list[Turn]
