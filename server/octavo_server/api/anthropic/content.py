"""The turns, blocks and tools of a Messages request. A block of any other type is refused."""

from typing import Annotated, Any, Literal

from pydantic import Field

from octavo_server.api.schema import (
    Items,
    RequestModel,
)

_BY_TYPE = Field(discriminator="type")


class Tool(RequestModel):
    type: str | None = None  # built-in tools have a date in theirs
    name: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: Items[dict[str, Any]] | None = None
    defer_loading: bool | None = None


class Text(RequestModel):
    type: Literal["text"]
    text: str


class ImageSource(RequestModel):
    type: Literal["base64", "url", "file"]
    media_type: str | None = None
    data: str | None = None
    url: str | None = None

    def as_url(self) -> str | None:
        if self.type == "base64":
            return self.data and f"data:{self.media_type or ''};base64,{self.data}"
        return self.url


class Image(RequestModel):
    type: Literal["image"]
    source: ImageSource | None = None


class DocumentSource(RequestModel):
    type: Literal["text", "content", "base64", "url", "file"]
    data: str | None = None
    content: str | Items[Annotated[Text | Image, _BY_TYPE]] | None = None


class Document(RequestModel):
    type: Literal["document"]
    source: DocumentSource
    title: str | None = None
    context: str | None = None


class SearchResult(RequestModel):
    type: Literal["search_result"]
    source: str
    title: str
    content: Items[Text]


class Upload(RequestModel):
    type: Literal["container_upload"]


class Thought(RequestModel):
    type: Literal["thinking"]
    thinking: str
    signature: str | None = None


class ToolUse(RequestModel):
    type: Literal["tool_use", "server_tool_use", "mcp_tool_use"]
    id: str
    name: str
    input: Any = None


class ToolReference(RequestModel):
    type: Literal["tool_reference"]
    tool_name: str


class BrowserState(RequestModel):
    type: Literal["browser_state"]
    tabs: Items[Any]
    state_changes: Items[Any] | None = None


ResultPart = Text | Image | Document | SearchResult | ToolReference | BrowserState


class ToolResult(RequestModel):
    type: Literal["tool_result", "mcp_tool_result"]
    tool_use_id: str
    content: str | Items[Annotated[ResultPart, _BY_TYPE]] | None = None
    is_error: bool | None = None


class ChangedTool(RequestModel):
    type: Literal[
        "tool_reference", "tool_definition", "mcp_tool_reference", "mcp_toolset_reference"
    ]
    name: str | None = None
    definition: Tool | None = None


class ToolAddition(RequestModel):
    type: Literal["tool_addition"]
    tool: ChangedTool


class ToolRemoval(RequestModel):
    type: Literal["tool_removal"]
    tool: ChangedTool


class Compaction(RequestModel):
    type: Literal["compaction"]
    content: str | None = None  # null if the compaction failed
    tool_changes: Items[Annotated[ToolAddition | ToolRemoval, _BY_TYPE]] | None = None


class ServerResult(RequestModel):
    """Anthropic's servers run these tools. They appear in conversations that began there."""

    type: Literal[
        "advisor_tool_result",
        "bash_code_execution_tool_result",
        "code_execution_tool_result",
        "text_editor_code_execution_tool_result",
        "tool_search_tool_result",
        "web_fetch_tool_result",
        "web_search_tool_result",
    ]
    tool_use_id: str
    content: Any = None


class Skipped(RequestModel):
    """It holds nothing that a model could read or use."""

    type: Literal["redacted_thinking", "mcp_tool_listing", "fallback"]


Block = (Text | Image | Document | SearchResult | Upload | Thought | Compaction) | (
    ToolUse | ToolResult | ToolAddition | ToolRemoval | ServerResult | Skipped
)


class TurnConfig(RequestModel):
    effort: str | None = None


class Turn(RequestModel):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Annotated[Block, _BY_TYPE]] | None = None
    # Only a system turn has these.
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: TurnConfig | None = None
