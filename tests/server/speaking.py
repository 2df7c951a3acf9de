"""What the tests of several protocols make the random model say, and what it is shown."""

import json
from typing import Literal

import pydantic

from octavo_server.api.anthropic import request as messages
from octavo_server.api.openai.responses import request as responses
from octavo_server.api.openai.responses.tools import Tools

HELLO = [{"role": "user", "content": "Hello there"}]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Zürich"]}},
    "required": ["city"],
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": CITY}}
    for name in ("weather", "time")
]
CALLS = [{"name": "weather", "arguments": {"city": city}} for city in ("Oslo", "Zürich")]
TEXT_AND_CALLS = "Let me look." + "".join(
    f"\n<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in CALLS
)
# The conversation after those calls, in chat's shape.
AFTER_CALLS = [
    {"role": "system", "content": "Be brief."},
    *HELLO,
    {
        "role": "assistant",
        "content": "Let me look.",
        "tool_calls": [{"function": c} for c in CALLS],
    },
    {"role": "tool", "content": "rain"},
    {"role": "tool", "content": "Error: no data"},
]


class Trip(pydantic.BaseModel):
    city: Literal["Oslo", "Zürich"]
    by_train: bool


def saying(text):
    return {"guided_choice": [text]}


def calling(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def shown_to_model(path, body):
    """The conversation that a Responses or Messages request gives the chat template."""
    if path == "/v1/responses":
        return responses.to_job(responses.ResponsesRequest.model_validate(body), Tools()).source
    return messages.to_job(messages.MessagesRequest.model_validate(body)).source


def events_of(stream):
    """The data of a stream's events, each of which must be named for its type."""
    events = []
    for event in stream.removesuffix("\n\n").split("\n\n"):
        name, data = event.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events
