"""Writes a Responses answer and its events. Each block is an output item."""

import itertools
import time
import uuid
from collections.abc import Iterable, Iterator
from typing import Any

from octavo.dispatch.generation import Generation
from octavo.frontend.output.delta import Delta
from octavo.frontend.parsing import CallStart, Content, Reasoning
from octavo_server.api.blocks import Block, BlockWriter, arguments_object
from octavo_server.api.delta_log import ChoiceLog
from octavo_server.api.lazy_json import LazyList
from octavo_server.api.openai.answers import ErrorResponse
from octavo_server.api.openai.logprobs import LogprobWriter
from octavo_server.api.openai.responses.answers import (
    IncompleteDetails,
    InputTokensDetails,
    OutputTokensDetails,
    ResponseObject,
    ResponseUsage,
)
from octavo_server.api.openai.responses.custom_input import CustomInput
from octavo_server.api.openai.responses.items import TextConfig, TextFormat
from octavo_server.api.openai.responses.request import ResponsesRequest
from octavo_server.api.openai.responses.tools import Callee, Tools
from octavo_server.api.sending import Json
from octavo_server.errors import ApiError

# For each type of item, the prefix of its id, and the name of its `delta` and `done` events.
_NAMES = {
    "message": ("msg", "output_text"),
    "reasoning": ("rs", "reasoning_text"),
    "function_call": ("fc", "function_call_arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input"),
    "tool_search_call": ("tsc", None),
}


class ResponseWriter(BlockWriter):
    def __init__(
        self, generation: Generation, response_id: str, body: ResponsesRequest, tools: Tools
    ) -> None:
        super().__init__(generation)
        self._tools = tools
        self._sequence_numbers = itertools.count()
        self._logprob_writer = LogprobWriter(generation, False) if body.wants_logprobs else None
        self._unreported: list[Delta] = []  # tokens whose text the parser has not given out yet
        self._num_reasoning_tokens = 0
        # Of the open item.
        self._item_id = self._item_type = ""
        self._scored = ChoiceLog()  # the deltas of its text, if logprobs are wanted
        self._callee = Callee("function_call", "")
        self._custom_input = CustomInput()
        self._output: list[Any] = []
        self._response = ResponseObject(
            id=response_id,
            created_at=int(time.time()),
            model=generation.model_name,
            status="in_progress",
            error=None,
            incomplete_details=None,
            output=self._output,
            usage=None,
            instructions=body.instructions,
            max_output_tokens=body.max_output_tokens,
            metadata=body.metadata or {},
            parallel_tool_calls=body.parallel_tool_calls is not False,
            reasoning=body.reasoning,
            temperature=generation.params.temperature,
            top_p=generation.params.top_p,
            text=TextConfig(format=body.text_format or TextFormat(type="text")),
            tool_choice=body.tool_choice or "auto",
            tools=body.tools or [],
            truncation=body.truncation or "disabled",
        )

    def events(self, delta: Delta) -> Iterator[Json]:
        self._unreported.append(delta)
        return super().events(delta)

    def encode(self, event: Json) -> Iterator[bytes]:
        return super().encode(event | {"sequence_number": next(self._sequence_numbers)})

    def begin(self) -> Iterator[Json]:
        yield {"type": "response.created", "response": self._response}
        yield {"type": "response.in_progress", "response": self._response}

    def open(self, block: Block) -> Iterator[Json]:
        if isinstance(block.opening, CallStart):
            self._callee = self._tools.callee(block.opening.name)
            self._item_type, self._custom_input = self._callee.item_type, CustomInput()
        else:
            self._item_type = "reasoning" if isinstance(block.opening, Reasoning) else "message"
        self._item_id = f"{_NAMES[self._item_type][0]}_{uuid.uuid4().hex}"
        self._scored = ChoiceLog()
        item = self._item(block, "in_progress", [])
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if not isinstance(block.opening, CallStart):
            yield self._event(block, "content_part.added", part=self._part(block))

    def grow(self, block: Block, text: str) -> Iterator[Json]:
        if self._item_type == "custom_tool_call":
            text = self._custom_input.feed(text)
        stem = _NAMES[self._item_type][1]
        event = self._event(block, f"{stem}.delta", delta=text)
        deltas, self._unreported = self._unreported, []
        if isinstance(block.opening, Reasoning):
            self._num_reasoning_tokens += len(deltas)
        elif isinstance(block.opening, Content):
            event["logprobs"] = self._logprobs(deltas)
            for delta in deltas if self._logprob_writer else ():
                self._scored.append(delta)
        if stem and text:
            yield event

    def close(self, block: Block, is_whole: bool) -> Iterator[Json]:
        stem, part = _NAMES[self._item_type][1], self._part(block)
        done = f"{stem}.done"
        match self._item_type:
            case "function_call":
                yield self._event(block, done, name=self._callee.name, arguments=block.text)
            case "custom_tool_call":
                if rest := self._custom_input.finish():
                    yield self._event(block, f"{stem}.delta", delta=rest)
                yield self._event(block, done, input=self._custom_input.text)
            case "reasoning":
                yield self._event(block, done, text=block.text)
            case "message":
                yield self._event(
                    block, done, text=block.text, logprobs=self._logprobs(self._scored)
                )
        if not isinstance(block.opening, CallStart):
            yield self._event(block, "content_part.done", part=part)
        item = self._item(block, "completed" if is_whole else "incomplete", [part])
        self._output.append(item)
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def end(self, last: Delta) -> Iterator[Json]:
        # If the model itself broke off inside a call, only that item is incomplete. Codex then
        # tells the model what was wrong, whereas an incomplete response would end its turn.
        if self.generation.choices[0].answer.finish_reason in ("length", "abort"):
            yield self._last_event("incomplete", incomplete_details=IncompleteDetails())
        else:
            yield self._last_event("completed", completed_at=int(time.time()))

    def fail(self, error: ApiError) -> Iterator[Json]:
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        problem = {"code": code, "message": str(error)}
        # The `openai` client raises only if the event also has an `error` object.
        yield {
            "type": "error",
            **problem,
            "param": error.param,
            **ErrorResponse.of(error).members(),
        }
        yield self._last_event("failed", error=problem)

    def whole(self) -> ResponseObject:
        return self._response

    def _event(self, block: Block, kind: str, **fields: object) -> Json:
        if not isinstance(block.opening, CallStart):
            fields["content_index"] = 0
        place = {"item_id": self._item_id, "output_index": block.index}
        return {"type": f"response.{kind}", **place, **fields}

    def _item(self, block: Block, status: str, parts: list[Json]) -> Json:
        head = {"type": self._item_type, "id": self._item_id, "status": status}
        match block.opening:
            case CallStart(_, call_id):
                return {**head, "call_id": call_id, **self._call_fields(block)}
            case Reasoning():
                return {**head, "summary": [], "content": parts}
        return {**head, "role": "assistant", "content": parts}

    def _call_fields(self, block: Block) -> Json:
        item_type, name, namespace = self._callee
        if item_type == "tool_search_call":
            return {"execution": "client", "arguments": arguments_object(block)}
        fields = {"name": name, "namespace": namespace} if namespace else {"name": name}
        if item_type == "custom_tool_call":
            return fields | {"input": self._custom_input.text}
        return fields | {"arguments": block.text}

    def _part(self, block: Block) -> Json:
        if isinstance(block.opening, Reasoning):
            return {"type": "reasoning_text", "text": block.text}
        text = {"text": block.text, "annotations": [], "logprobs": self._logprobs(self._scored)}
        return {"type": "output_text", **text}

    def _logprobs(self, deltas: Iterable[Delta]) -> list[Json] | LazyList:
        return self._logprob_writer.for_chat(deltas)["content"] if self._logprob_writer else []

    def _last_event(self, status: str, **fields: object) -> Json:
        generation = self.generation
        num_input, num_output = generation.num_prompt_tokens, generation.num_output_tokens
        usage = ResponseUsage(
            input_tokens=num_input,
            input_tokens_details=InputTokensDetails(cached_tokens=generation.num_cached_tokens),
            output_tokens=num_output,
            output_tokens_details=OutputTokensDetails(reasoning_tokens=self._num_reasoning_tokens),
            total_tokens=num_input + num_output,
        )
        changes = {"status": status, "usage": usage, **fields}
        self._response = self._response.model_copy(update=changes)
        return {"type": f"response.{status}", "response": self._response}
