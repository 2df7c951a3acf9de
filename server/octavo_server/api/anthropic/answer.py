"""A Messages answer, its events and its errors."""

from collections.abc import Iterator

from octavo.frontend.output.delta import Delta
from octavo.frontend.parsing import CallStart, Content, Reasoning
from octavo_server.api.anthropic.signature import UNSIGNED, signature_with
from octavo_server.api.blocks import Block, BlockWriter, arguments_object
from octavo_server.api.sending import Json
from octavo_server.errors import ApiError
from octavo_server.generation.generation import Generation

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
# The type of a block's deltas, and their key for the new text.
_DELTAS = {
    Content: ("text_delta", "text"),
    Reasoning: ("thinking_delta", "thinking"),
    CallStart: ("input_json_delta", "partial_json"),
}
_PIECES_PER_PING = 128


def error_body(error: ApiError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    message = str(error)
    if error.overflow:
        # Claude Code compacts its history at these words, and reads the numbers.
        num_tokens, limit = error.overflow
        message = f"prompt is too long: {num_tokens} tokens > {limit} maximum"
    return {"type": "error", "error": {"type": kind, "message": message}}


class MessageWriter(BlockWriter):
    def __init__(self, generation: Generation, message_id: str, shows_thinking: bool) -> None:
        super().__init__(generation)
        self._id = message_id
        self._shows_thinking = shows_thinking
        self._content: list[Json] = []
        self._ending: Json = {"stop_reason": None, "stop_sequence": None}

    def begin(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.whole() | {"usage": self._usage(0)}}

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
            self._ending["stop_reason"] = _STOP_REASONS[last.finish_reason or "stop"]
        usage = self._usage(self.generation.num_output_tokens)
        yield {"type": "message_delta", "delta": self._ending, "usage": usage}
        yield {"type": "message_stop"}

    def fail(self, error: ApiError) -> Iterator[Json]:
        yield error_body(error)

    def whole(self) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self.generation.model_name,
            "content": self._content,
            **self._ending,
            "usage": self._usage(self.generation.num_output_tokens),
        }

    def _content_block(self, block: Block) -> Json:
        match block.opening:
            case CallStart(_, call_id, name):
                arguments = arguments_object(block)
                return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}
            case Reasoning():
                text = block.text if self._shows_thinking else ""
                return {"type": "thinking", "thinking": text, "signature": ""}
        return {"type": "text", "text": block.text}

    def _usage(self, num_output_tokens: int) -> Json:
        """In this protocol the three counts of input add up to the prompt."""
        num_cached = self.generation.num_cached_tokens
        return {
            "input_tokens": self.generation.num_prompt_tokens - num_cached,
            "cache_read_input_tokens": num_cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": num_output_tokens,
        }


def _delta_event(block: Block, kind: str, key: str, text: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}
