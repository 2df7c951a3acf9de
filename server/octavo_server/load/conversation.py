"""What the load tester sends: conversations. A lone prompt is a conversation of one turn."""

from typing import Any, NamedTuple, TypedDict


class Message(TypedDict):
    role: str
    content: str


class MessageWithImages(TypedDict):
    role: str
    content: list[dict[str, Any]]


ChatMessage = Message | MessageWithImages


class Turn(NamedTuple):
    """What a user adds to a conversation, and the most tokens that the reply may have."""

    output_len: int
    messages: tuple[Message, ...] = ()
    token_ids: list[int] | None = None  # in place of messages, for completions
    pause_s: float = 0.0  # after the reply to the turn before
    image_urls: tuple[str, ...] = ()

    @property
    def chat_messages(self) -> list[ChatMessage]:
        """Images follow the last message's text, so that a shared prefix stays shared."""
        if not self.image_urls:
            return list(self.messages)
        *earlier, last = self.messages
        text = {"type": "text", "text": last["content"]}
        images = [{"type": "image_url", "image_url": {"url": url}} for url in self.image_urls]
        return [*earlier, MessageWithImages(role=last["role"], content=[text, *images])]


Conversation = list[Turn]
