"""The turns, blocks and tools of a Messages request. A block of any other type is refused."""

from typing import Any, Literal

from msgspec import Struct


class Tool(Struct):
    type: str | None = None  # built-in tools have a date in theirs
    name: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[dict[str, Any]] | None = None
    defer_loading: bool | None = None


class Text(Struct, tag="text"):
    text: str


class Image(Struct, tag="image"): ...


class DocumentSource(Struct):
    type: Literal["text", "content", "base64", "url", "file"]
    data: str | None = None
    content: str | list[Text | Image] | None = None


class Document(Struct, tag="document"):
    source: DocumentSource
    title: str | None = None
    context: str | None = None


class SearchResult(Struct, tag="search_result"):
    source: str
    title: str
    content: list[Text]


class Upload(Struct, tag="container_upload"): ...


class Thought(Struct, tag="thinking"):
    thinking: str
    signature: str | None = None


class ToolUse(Struct, tag="tool_use"):
    id: str
    name: str
    input: Any = None


class ToolReference(Struct, tag="tool_reference"):
    tool_name: str


class BrowserState(Struct, tag="browser_state"):
    tabs: list[Any]
    state_changes: list[Any] | None = None


ResultPart = Text | Image | Document | SearchResult | ToolReference | BrowserState


class ToolResult(Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[ResultPart] | None = None
    is_error: bool | None = None


class ChangedTool(Struct):
    type: Literal[
        "tool_reference", "tool_definition", "mcp_tool_reference", "mcp_toolset_reference"
    ]
    name: str | None = None
    definition: Tool | None = None


class ToolAddition(Struct, tag="tool_addition"):
    tool: ChangedTool


class ToolRemoval(Struct, tag="tool_removal"):
    tool: ChangedTool


class Compaction(Struct, tag="compaction"):
    content: str | None = None  # null if the compaction failed
    tool_changes: list[ToolAddition | ToolRemoval] | None = None


# Anthropic's servers run these tools. They appear in conversations that began there.


class ServerToolUse(ToolUse, tag="server_tool_use"): ...


class McpToolUse(ToolUse, tag="mcp_tool_use"): ...


class McpToolResult(ToolResult, tag="mcp_tool_result"): ...


class ServerResult(Struct):
    tool_use_id: str
    content: Any = None


class WebSearchResult(ServerResult, tag="web_search_tool_result"): ...


class WebFetchResult(ServerResult, tag="web_fetch_tool_result"): ...


class AdvisorResult(ServerResult, tag="advisor_tool_result"): ...


class CodeResult(ServerResult, tag="code_execution_tool_result"): ...


class BashResult(ServerResult, tag="bash_code_execution_tool_result"): ...


class EditorResult(ServerResult, tag="text_editor_code_execution_tool_result"): ...


class ToolSearchResult(ServerResult, tag="tool_search_tool_result"): ...


# These hold nothing that a model could read or use.


class Skipped(Struct): ...


class RedactedThought(Skipped, tag="redacted_thinking"): ...


class McpToolListing(Skipped, tag="mcp_tool_listing"): ...


class Fallback(Skipped, tag="fallback"): ...


Block = (
    (Text | Image | Document | SearchResult | Upload | Thought | Compaction)
    | (ToolUse | ToolResult | ToolAddition | ToolRemoval)
    | (ServerToolUse | McpToolUse | McpToolResult | WebSearchResult | WebFetchResult)
    | (AdvisorResult | CodeResult | BashResult | EditorResult | ToolSearchResult)
    | (RedactedThought | McpToolListing | Fallback)
)


class TurnConfig(Struct):
    effort: str | None = None


class Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block] | None = None
    # Only a system turn has these.
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: TurnConfig | None = None
