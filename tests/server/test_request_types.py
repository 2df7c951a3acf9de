"""Every type in the clients' requests is rendered, skipped or refused, as docs/api.md says.

A newer client with a new type fails here until that type has been given a treatment.
"""

import json

import pydantic
import pytest
from anthropic.types import MessageParam, ToolUnionParam
from anthropic.types.beta import BetaMessageParam, BetaToolUnionParam
from openai.types.chat import ChatCompletionMessageParam, ChatCompletionToolUnionParam
from openai.types.responses import ResponseInputItemParam, ToolParam

from octavo.errors import InvalidRequest
from server.sdk_samples import field_type, members, samples_by
from server.speaking import AFTER_CALLS, CITY, HELLO, TOOLS, shown_to_model

RESPONSES, MESSAGES, CHAT = "/v1/responses", "/v1/messages", "/v1/chat/completions"
ANSWER = [{"role": "assistant", "content": "Hello"}]

ITEMS = {
    "rendered": """message reasoning current_time_reminder additional_tools configuration_update
        function_call function_call_output custom_tool_call custom_tool_call_output
        tool_search_call tool_search_output apply_patch_call apply_patch_call_output clock_call
        clock_call_output computer_call computer_call_output local_shell_call
        local_shell_call_output shell_call shell_call_output program program_output
        video_metadata_call video_metadata_call_output video_read_call video_read_call_output
        code_interpreter_call file_search_call image_generation_call mcp_call web_search_call""",
    "skipped": "mcp_approval_request mcp_approval_response mcp_list_tools reasoning_deadline",
    "refused": "compaction compaction_trigger item_reference",
}
RESPONSES_TOOLS = {
    "rendered": "function custom namespace tool_search",
    "skipped": """web_search web_search_2025_08_26 web_search_preview web_search_preview_2025_03_11
        image_generation clock programmatic_tool_calling""",
    "refused": """apply_patch code_interpreter computer computer_use_preview file_search
        local_shell mcp shell video_read""",
}
BLOCKS = {
    "rendered": """text image document search_result container_upload thinking compaction tool_use
        tool_result tool_addition tool_removal server_tool_use mcp_tool_use mcp_tool_result
        advisor_tool_result bash_code_execution_tool_result code_execution_tool_result
        text_editor_code_execution_tool_result tool_search_tool_result web_fetch_tool_result
        web_search_tool_result""",
    "skipped": "redacted_thinking mcp_tool_listing fallback",
}
MESSAGES_TOOLS = {  # without their dates
    "rendered": "custom",
    "skipped": "web_search web_fetch advisor wait tool_search_tool_bm25 tool_search_tool_regex",
    "refused": """bash browser_toolset code_execution computer computer_toolset mcp_toolset memory
        text_editor""",
}


def treatments(server, path, samples, body_with):
    """Rendered if any sample of a type changes the conversation. None or all may be refused."""
    plain = shown_to_model(path, body_with())
    found = {}
    for kind, values in samples.items():
        outcomes = set()
        for value in values:
            try:
                is_same = shown_to_model(path, body_with(value)) == plain
                outcomes.add("skipped" if is_same else "rendered")
            except (InvalidRequest, pydantic.ValidationError):
                outcomes.add("refused")
        assert outcomes == {"refused"} or "refused" not in outcomes, kind
        found[kind] = min(outcomes)
        # One request takes several samples through the template and the engine.
        distinct = list({json.dumps(value): value for value in values}.values())[:6]
        status, answer = server.call(path, body_with(*distinct) | {"max_tokens": 1})
        assert status == (400 if found[kind] == "refused" else 200), (kind, answer)
        assert status == 200 or f"'{kind}'" in answer["error"]["message"]
    return found


def by_type(table):
    return {kind: treatment for treatment, kinds in table.items() for kind in kinds.split()}


def test_every_input_item(server):
    def body_with(*items):
        return {"input": [*HELLO, *ANSWER, *items, *HELLO]}

    samples = samples_by("type", ResponseInputItemParam)
    assert treatments(server, RESPONSES, samples, body_with) == by_type(ITEMS)


def test_every_tool_of_responses(server):
    def body_with(*tools):
        return {"input": HELLO, "tools": list(tools)}

    samples = samples_by("type", ToolParam)
    assert treatments(server, RESPONSES, samples, body_with) == by_type(RESPONSES_TOOLS)


@pytest.mark.parametrize("message", [MessageParam, BetaMessageParam], ids=["stable", "beta"])
def test_every_block(server, message):
    def body_with(*blocks):
        turn = {"role": "assistant", "content": [{"type": "text", "text": "Hello"}, *blocks]}
        tools = [{"name": "some text", "input_schema": CITY}]
        return {"messages": [*HELLO, turn, *HELLO], "tools": tools}

    samples = {}
    for member in members(message):
        samples |= samples_by("type", field_type(member, "content"))
    found = treatments(server, MESSAGES, samples, body_with)
    assert found.items() <= by_type(BLOCKS).items()
    assert message is MessageParam or found.keys() == by_type(BLOCKS).keys()


def test_every_tool_of_messages(server):
    def body_with(*tools):
        return {"messages": HELLO, "tools": [{"name": "time", "input_schema": CITY}, *tools]}

    samples = samples_by("type", ToolUnionParam) | samples_by("type", BetaToolUnionParam)
    found = treatments(server, MESSAGES, samples, body_with)
    undated = {(kind.split("_202")[0], treatment) for kind, treatment in found.items()}
    assert undated == by_type(MESSAGES_TOOLS).items()


def test_every_message_of_chat_is_rendered(server):
    def count(*inner):
        body = {"messages": [*HELLO, *ANSWER, *inner, *HELLO]}
        status, answer = server.call("/tokenize", body)
        assert status == 200, (inner, answer)
        return answer["count"]

    samples = samples_by("role", ChatCompletionMessageParam)
    assert samples.keys() == {"system", "developer", "user", "assistant", "tool", "function"}
    plain = count()
    for role, values in samples.items():
        assert max(map(count, values)) > plain + 3, role


def test_every_tool_of_chat(server):
    statuses = {
        kind: {
            server.call(CHAT, {"messages": HELLO, "tools": [*TOOLS, tool], "max_tokens": 1})[0]
            for tool in tools
        }
        for kind, tools in samples_by("type", ChatCompletionToolUnionParam).items()
    }
    assert statuses == {"function": {200}, "custom": {400}}


def test_an_image_in_chat_is_refused_only_where_the_user_asks_about_it(server):
    def status(*messages):
        return server.call(CHAT, {"messages": messages, "max_tokens": 1})[0]

    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}
    *to_call, result, _ = AFTER_CALLS
    assert status(*HELLO, *ANSWER, image) == 400
    assert status(image, *HELLO) == 200
    assert status(*to_call, result, image) == 200
    assert status(*to_call, image | {"role": "tool"}) == 200


def test_allowed_tools_in_chat(server, client):
    def prompt(**fields):
        return server.call("/tokenize", {"messages": HELLO, **fields})[1]["tokens"]

    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}
    assert prompt(tools=TOOLS, tool_choice=choice) == prompt(tools=TOOLS[1:])
    for tool in TOOLS:
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [tool]}}
        fields = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False}
        answer = client.chat.completions.create(
            model="tiny", messages=HELLO, max_tokens=99, **fields
        )
        assert answer.choices[0].message.tool_calls[0].function.name == tool["function"]["name"]
