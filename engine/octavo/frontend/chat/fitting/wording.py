"""The words that a model reads where its template has none."""

import re
from collections.abc import Iterable
from typing import Any

from octavo.frontend.chat.call_formats import CallWriter, to_json

NO_RESULT = "No result was returned."
# These stand between two turns of one side, for templates that want the sides to alternate.
ASSISTANT_FILLER = "Noted."
USER_FILLER = "Continue."

# Small models are sensitive to these texts. Trained SmolLM2-1.7B copies any other tag that it
# sees in place of `<tool_call>`, and repeats its call unless it is told to use the result.
_TOOLS = """\
You can use these tools:
<tools>{tools}</tools>

To call functions, reply with the calls alone, in exactly this format:
{example}

If the request needs none of the functions, just answer it in plain text."""
_AFTER_RESULTS = "Use this to answer me in plain text, unless you need another call."


def describe_tools(tools: list[dict[str, Any]], write_calls: CallWriter) -> str:
    example = write_calls([("function_name", {"parameter": "value"})])
    return _TOOLS.format(tools=to_json(tools), example=example)


def describe_documents(documents: list[dict[str, Any]]) -> str:
    return f"Draw on these documents:\n<documents>{to_json(documents)}</documents>"


def describe_results(results: Iterable[tuple[str | None, str]]) -> str:
    """Each result is its function's name, if that is known, and its text."""
    blocks = [f"{name or 'A tool'} returned:\n{_fenced(text)}" for name, text in results]
    return "\n\n".join([*blocks, _AFTER_RESULTS])


def describe_schema(schema: Any) -> str:
    return f"The arguments follow this JSON Schema: {to_json(schema)}"


def _fenced(text: str) -> str:
    """The fence is longer than any in the text, so that a result cannot pass for the user."""
    fence = "`" * (1 + max(map(len, re.findall("``+", text)), default=2))
    return f"{fence}\n{text}\n{fence}"
