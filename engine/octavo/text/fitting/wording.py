"""The words that a model reads where its template has none."""

from collections.abc import Iterable
from typing import Any

from octavo.text.call_formats import CallWriter, to_json

NO_RESULT = "No result was returned."
# These stand between two turns of one side, for templates that want the sides to alternate.
ASSISTANT_FILLER = "Noted."
USER_FILLER = "Continue."

_TOOLS = """\
You can call functions to get information or to act. These are the tools that you have:
<tools>{tools}</tools>

If no function is needed, or you already have its result, answer the user in plain text. To call \
functions, reply with the calls alone, in exactly this format:
{example}"""


def describe_tools(tools: list[dict[str, Any]], write_calls: CallWriter) -> str:
    example = write_calls([("function_name", {"parameter": "value"})])
    return _TOOLS.format(tools=to_json(tools), example=example)


def describe_documents(documents: list[dict[str, Any]]) -> str:
    return f"Draw on these documents:\n<documents>{to_json(documents)}</documents>"


def describe_results(texts: Iterable[str]) -> str:
    return "\n".join(f"<tool_response>\n{text}\n</tool_response>" for text in texts)


def describe_schema(schema: Any) -> str:
    return f"The arguments follow this JSON Schema: {to_json(schema)}"
