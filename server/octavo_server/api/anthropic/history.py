"""Writes a Messages request's turns and tools down for the chat template."""

from collections.abc import Sequence

from octavo.errors import InvalidRequest
from octavo_server.api.anthropic.content import (
    Block,
    BrowserState,
    ChangedTool,
    Compaction,
    Document,
    Image,
    ResultPart,
    SearchResult,
    ServerResult,
    Skipped,
    Text,
    Thought,
    Tool,
    ToolAddition,
    ToolReference,
    ToolRemoval,
    ToolResult,
    ToolUse,
    Turn,
    Upload,
)
from octavo_server.api.anthropic.signature import thinking_in
from octavo_server.api.media import Piece, image_piece, media_piece, prefixed
from octavo_server.api.toolbox import Function, Toolbox, built_in_refusal, function_tool
from octavo_server.api.transcript import Transcript, record_text, without_billing_header

# Agents offer these server tools beside their own, and the model can work without them.
_OPTIONAL_TOOLS = ("web_search_", "web_fetch_", "tool_search_tool_", "advisor_", "wait_")


class History:
    def __init__(self, system: str | list[Text], turns: list[Turn], tools: list[Tool]) -> None:
        self.toolbox = Toolbox()
        self._declare(tools)
        texts = [system] if isinstance(system, str) else [block.text for block in system]
        self.transcript = Transcript()
        if instructions := "\n".join(filter(None, map(without_billing_header, texts))):
            self.transcript.add_text("system", instructions)
        # A summary takes the place of all turns before it.
        first = max((i for i, turn in enumerate(turns) if _has_summary(turn)), default=0)
        newest = max((i for i, turn in enumerate(turns) if turn.role == "user"), default=-1)
        for index, turn in enumerate(turns[first:], first):
            if turn.clear_at != "next_user_message" or index > newest:
                self._add_turn(turn, f"messages[{index}]", is_newest=index == newest)

    def _declare(self, tools: list[Tool]) -> None:
        is_deferred = {}
        for index, tool in enumerate(tools):
            if function := _function(tool, f"tools[{index}]"):
                is_deferred[self.toolbox.define(function)] = tool.defer_loading
            elif not (tool.type or "").startswith(_OPTIONAL_TOOLS):
                raise built_in_refusal(tool.type, f"tools[{index}].type")
        if tools and not is_deferred:
            # The request exists to use that tool, as when Claude Code searches the web.
            raise built_in_refusal(tools[0].type, "tools[0].type")
        # Only a tool of the client can load a deferred one, as the server searches for none.
        server_searches = any((tool.type or "").startswith("tool_search_tool_") for tool in tools)
        shows_all = server_searches or all(is_deferred.values())
        self.toolbox.show(name for name in is_deferred if shows_all or not is_deferred[name])

    def _add_turn(self, turn: Turn, param: str, is_newest: bool) -> None:
        if turn.role == "system" and not turn.content:
            return  # it only sets the effort
        content = turn.content or ""
        blocks = [Text(type="text", text=content)] if isinstance(content, str) else content
        for index, block in enumerate(blocks):
            is_asked_about = is_newest and not self.transcript.follows_result
            self._add_block(turn.role, block, f"{param}.content[{index}]", is_asked_about)

    def _add_block(self, role: str, block: Block, param: str, is_asked_about: bool = False) -> None:
        transcript = self.transcript
        match block:
            case Text() | Image() | Document() | SearchResult() | Upload():
                transcript.add_content(role, self._pieces(block, param, is_asked_about))
            case Thought(thinking=thinking, signature=signature) if role == "assistant":
                transcript.add_reasoning(thinking or thinking_in(signature or ""))
            case ToolUse(id=call_id, name=name, input=arguments) if role == "assistant":
                transcript.add_call(call_id, name, arguments)
            case ToolResult(tool_use_id=call_id, content=content, is_error=is_error):
                # Templates have no place for the flag, and the model has to know.
                pieces = self._content(content, param)
                transcript.add_result(call_id, *prefixed("Error: ", pieces) if is_error else pieces)
            case ServerResult(tool_use_id=call_id, content=content):
                transcript.add_result(call_id, record_text(content))
            case ToolAddition() | ToolRemoval():
                if text := self._change_tools(block, param):
                    transcript.add_text(role, text)
            case Compaction(content=str(summary), tool_changes=changes):
                transcript.add_text("user", f"The conversation so far:\n{summary}")
                for index, change in enumerate(changes or ()):
                    self._add_block("user", change, f"{param}.tool_changes[{index}]")
            case Compaction() | Skipped():
                pass
            case _:
                raise InvalidRequest(f"{param} cannot come from the role {role}.", param)

    def _change_tools(self, change: ToolAddition | ToolRemoval, param: str) -> str:
        names = []
        match change.tool:
            case ChangedTool(type="tool_reference", name=str(name)):
                names = [name]
            case ChangedTool(type="tool_definition", definition=Tool() as tool):
                function = _function(tool, f"{param}.tool.definition")
                names = [self.toolbox.define(function)] if function else []
        if isinstance(change, ToolAddition):
            return self.toolbox.load(names)
        return self.toolbox.remove(names)

    def _content(
        self, content: str | Sequence[ResultPart] | None, holder: str, is_asked_about: bool = False
    ) -> list[Piece]:
        if content is None or isinstance(content, str):
            return [content] if content else []
        return [
            piece
            for index, part in enumerate(content)
            for piece in self._pieces(part, f"{holder}.content[{index}]", is_asked_about)
        ]

    def _pieces(self, part: ResultPart | Upload, param: str, is_asked_about: bool) -> list[Piece]:
        match part:
            case Text(text=text):
                return [text]
            case Image(source=image):
                return [image_piece(image and image.as_url(), param, is_asked_about)]
            case ToolReference(tool_name=name):
                return [self.toolbox.load([name])]
            case SearchResult(source=place, title=title, content=content):
                return [f"{title} ({place})", *self._content(content, param)]
            case BrowserState():
                return [record_text({"tabs": part.tabs, "state_changes": part.state_changes})]
            case Document(source=source):
                body: list[Piece] = [source.data or ""]
                if source.type == "content":
                    body = self._content(source.content, f"{param}.source", is_asked_about)
                elif source.type != "text":
                    body = [media_piece("PDF", f"{param}.source.type", is_asked_about)]
                return [piece for piece in (part.title, part.context, *body) if piece] or [""]
        return [media_piece("file", f"{param}.type", is_asked_about)]


def _has_summary(turn: Turn) -> bool:
    blocks = turn.content if isinstance(turn.content, list) else ()
    return any(isinstance(block, Compaction) and block.content for block in blocks)


def _function(tool: Tool, param: str) -> Function | None:
    """None for a built-in tool."""
    if tool.type not in (None, "custom"):
        return None
    if not tool.name or tool.input_schema is None:
        missing = f"{param}.input_schema" if tool.name else f"{param}.name"
        raise InvalidRequest(f"{missing} is required.", missing)
    description = tool.description
    if tool.input_examples:
        description = f"{description or ''}\nExample inputs: {record_text(tool.input_examples)}"
    return function_tool(tool.name, description, tool.input_schema)
