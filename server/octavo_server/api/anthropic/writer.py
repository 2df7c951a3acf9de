"""Writes a Messages answer and its events."""

from collections.abc import Iterator
from typing import Any

from octavo.dispatch.generation import Generation
from octavo.frontend.output.delta import Delta
from octavo.frontend.parsing import CallStart, Content, Reasoning
from octavo_server.api.anthropic.answers import Message, MessagesError, MessageUsage
from octavo_server.api.anthropic.signature import UNSIGNED, signature_with
from octavo_server.api.blocks import Block, BlockWriter, arguments_object
from octavo_server.api.sending import Json
from octavo_server.errors import ApiError

_STOP_REASONS = {"stop": "end_turn", "tool_calls": "tool_use"}  # Any other cut the answer short.
# The type of a block's deltas, and their key for the new text.
_DELTAS = {
    Content: ("text_delta", "text"),
    Reasoning: ("thinking_delta", "thinking"),
    CallStart: ("input_json_delta", "partial_json"),
}
_PIECES_PER_PING = 128


class MessageWriter(BlockWriter):
    def __init__(self, generation: Generation, message_id: str, shows_thinking: bool) -> None:
        super().__init__(generation)
        self._id = message_id
        self._shows_thinking = shows_thinking
        self._content: list[Any] = []
        self._ending: Json = {"stop_reason": None, "stop_sequence": None}

    def begin(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self._message(0)}

    def open(self, block: Block) -> Iterator[Json]:
        content = self._content_block(block)
        yield {"type": "content_block_start", "index": block.index, "content_block": content}

    def grow(self, block: Block, text: str) -> Iterator[Json]:
        if self._shows_thinking or not isinstance(block.opening, Reasoning):
            yield _delta_event(block, *_DELTAS[type(block.opening)], text)
        elif len(block.pieces) % _PIECES_PER_PING == 0:
            yield {"type": "ping"}  # or long thinking would look like a dead connection

    def close(self, block: Block, is_whole: bool) -> Iterator[Json]:
        content = self._content_block(block)
        if isinstance(block.opening, Reasoning):
            content["signature"] = UNSIGNED if self._shows_thinking else signature_with(block.text)
            yield _delta_event(block, "signature_delta", "signature", content["signature"])
        self._content.append(content)
        yield {"type": "content_block_stop", "index": block.index}

    def end(self, last: Delta) -> Iterator[Json]:
        if last.finish_reason == "stop" and isinstance(last.stop_reason, str):
            self._ending = {"stop_reason": "stop_sequence", "stop_sequence": last.stop_reason}
        else:
            self._ending["stop_reason"] = _STOP_REASONS.get(
                last.finish_reason or "stop", "max_tokens"
            )
        usage = self._usage(self.generation.num_output_tokens)
        yield {"type": "message_delta", "delta": self._ending, "usage": usage}
        yield {"type": "message_stop"}

    def fail(self, error: ApiError) -> Iterator[Json]:
        yield MessagesError.of(error).members()

    def whole(self) -> Message:
        return self._message(self.generation.num_output_tokens)

    def _message(self, num_output_tokens: int) -> Message:
        return Message(
            id=self._id,
            model=self.generation.model_name,
            content=self._content,
            usage=self._usage(num_output_tokens),
            **self._ending,
        )

    def _content_block(self, block: Block) -> Json:
        match block.opening:
            case CallStart(_, call_id, name):
                arguments = arguments_object(block)
                return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}
            case Reasoning():
                text = block.text if self._shows_thinking else ""
                return {"type": "thinking", "thinking": text, "signature": ""}
        return {"type": "text", "text": block.text}

    def _usage(self, num_output_tokens: int) -> MessageUsage:
        num_cached = self.generation.num_cached_tokens
        return MessageUsage(
            input_tokens=self.generation.num_prompt_tokens - num_cached,
            cache_read_input_tokens=num_cached,
            output_tokens=num_output_tokens,
        )


def _delta_event(block: Block, kind: str, key: str, text: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}
