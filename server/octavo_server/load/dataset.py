"""Reads conversations from JSON Lines or from a JSON array, ShareGPT's included."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec

from octavo.bench import BenchError
from octavo_server.load.conversation import Conversation, Message, Turn
from octavo_server.load.flags import DEFAULT_OUTPUT_LEN

_CHARS_PER_TOKEN = 4  # in English; sizes a recorded reply without a tokenizer
_SHAREGPT_ROLES = {
    "system": "system",
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "bard", "bing"), "assistant"),
}

_Length = Annotated[int, msgspec.Meta(ge=1)]


class _TextPart(msgspec.Struct):
    text: str


class _ChatMessage(msgspec.Struct):
    role: str
    content: str | list[_TextPart]

    @property
    def text(self) -> str:
        if isinstance(self.content, str):
            return self.content
        return "\n".join(part.text for part in self.content)


class _ShareGptMessage(msgspec.Struct):
    speaker: str = msgspec.field(name="from")
    value: str


class _Record(msgspec.Struct):
    prompt: Annotated[str, msgspec.Meta(min_length=1)] | None = None
    messages: list[_ChatMessage] | None = None
    conversations: list[_ShareGptMessage] | None = None
    output_tokens: _Length | None = None
    max_tokens: _Length | None = None
    max_completion_tokens: _Length | None = None


def read_dataset(path: Path, output_len: int | None, max_turns: int | None) -> list[Conversation]:
    """The file's conversations. `output_len`, if given, replaces the file's reply lengths."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise BenchError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise BenchError(f"{path} is not UTF-8 text; save it as UTF-8") from None

    dataset = []
    for place, source in _split_records(text, path):
        try:
            # Not strict, so that a length may be written as 64.0 or "64".
            record = msgspec.json.decode(source, type=_Record, strict=False)
            turns = _turns(record, output_len)
        except msgspec.ValidationError as error:
            raise BenchError(f"{path}, {place}: {error}") from None
        except msgspec.DecodeError as error:
            raise BenchError(f"{path}, {place}: {error}; expected one object a line") from None
        if turns:
            dataset.append(turns[:max_turns])
    if not dataset:
        raise BenchError(f"{path} holds no prompts")
    return dataset


def _split_records(text: str, path: Path) -> Iterator[tuple[str, str | msgspec.Raw]]:
    """Each record's JSON, with its place in the file."""
    if not text.lstrip().startswith("["):
        # Not splitlines(), which also breaks at characters that a JSON string may hold.
        lines = enumerate(text.split("\n"), start=1)
        return ((f"line {number}", line) for number, line in lines if line.strip())
    try:
        items = msgspec.json.decode(text, type=list[msgspec.Raw])
    except msgspec.DecodeError as error:
        raise BenchError(f"{path}: {error}") from None
    return ((f"item {number}", item) for number, item in enumerate(items, start=1))


def _turns(record: _Record, output_len: int | None) -> Conversation:
    output_len = (
        output_len or record.output_tokens or record.max_completion_tokens or record.max_tokens
    )
    if record.conversations is not None:
        return _sharegpt_turns(record.conversations, output_len)
    if record.messages:
        messages = [Message(role=item.role, content=item.text) for item in record.messages]
    elif record.prompt:
        messages = [Message(role="user", content=record.prompt)]
    else:
        raise msgspec.ValidationError('expected "prompt", "messages" or "conversations"')
    ends_with_reply = len(messages) > 1 and messages[-1]["role"] == "assistant"
    reply = messages.pop()["content"] if ends_with_reply else ""
    return [Turn(output_len or _reply_len(reply), tuple(messages))]


def _sharegpt_turns(items: list[_ShareGptMessage], output_len: int | None) -> Conversation:
    """One turn for each recorded reply. The server's own replies will stand in for them."""
    turns = []
    unanswered: list[Message] = []

    def end_turn(reply: str) -> None:
        # Many ShareGPT records were cut from longer ones, and open with a reply to nothing.
        if any(message["role"] == "user" for message in unanswered):
            turns.append(Turn(output_len or _reply_len(reply), tuple(unanswered)))
            unanswered.clear()

    for item in items:
        role = _SHAREGPT_ROLES.get(item.speaker.strip().lower())
        if role is None:
            raise msgspec.ValidationError(
                f'"from" should be human, gpt or system, not {item.speaker!r}'
            )
        if role == "assistant":
            end_turn(item.value)
        else:
            unanswered.append(Message(role=role, content=item.value))
    end_turn("")
    return turns


def _reply_len(recorded_reply: str) -> int:
    if not recorded_reply:
        return DEFAULT_OUTPUT_LEN
    return max(1, len(recorded_reply) // _CHARS_PER_TOKEN)
