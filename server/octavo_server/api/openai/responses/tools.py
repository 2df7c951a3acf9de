"""The tools of a Responses request as plain functions, which are all that templates know."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from octavo.errors import InvalidRequest
from octavo_server.api.openai.responses.items import (
    InputFormat,
    Member,
    Tool,
    ToolChoice,
    ToolEntry,
    ToolReference,
    ToolUpdate,
    required,
)
from octavo_server.api.toolbox import Function, Toolbox, built_in_refusal, function_tool

TOOL_SEARCH = "tool_search"
_DEFAULT_NAMESPACE = "functions"
_ITEM_TYPES = {
    "function": "function_call",
    "custom": "custom_tool_call",
    "tool_search": "tool_search_call",
}
# Agents offer these built-in tools beside their own, and the model can work without them.
_OPTIONAL_TOOLS = ("web_search", "image_generation", "clock", "programmatic_tool_calling")


class Callee(NamedTuple):
    """A tool as the client knows it."""

    item_type: str  # of its calls
    name: str
    namespace: str | None = None


def flat_name(name: str, namespace: str | None) -> str:
    """The name that the model sees."""
    if not namespace or namespace == _DEFAULT_NAMESPACE:
        return name
    return f"{namespace.removesuffix('__')}__{name}"


class Tools:
    def __init__(self) -> None:
        self.toolbox = Toolbox()
        self._callees: dict[str, Callee] = {}  # by flat name
        self._namespaces: defaultdict[str, list[str]] = defaultdict(list)

    def declare(self, tools: list[Tool], param: str) -> None:
        """For the tools that a conversation starts with. Later built-in ones are left out."""
        for index, tool in enumerate(tools):
            kind = required(tool, "type", f"{param}[{index}]")
            if kind not in (*_ITEM_TYPES, "namespace") and not kind.startswith(_OPTIONAL_TOOLS):
                raise built_in_refusal(kind, f"{param}[{index}].type")
        is_deferred = dict(self._define_all(tools, param))
        # Only a tool of the client can load a deferred one, as the server searches for none.
        shows_all = TOOL_SEARCH not in self._callees
        self.toolbox.show(name for name in is_deferred if shows_all or not is_deferred[name])

    def load(self, tools: list[Tool], param: str) -> str:
        return self.toolbox.load([name for name, _ in self._define_all(tools, param)])

    def update(self, update: ToolUpdate, param: str) -> str:
        toolbox = self.toolbox
        texts = [toolbox.remove(self._named(each)) for each in update.remove or ()]
        if update.replace is not None:
            texts.append(toolbox.remove(list(toolbox.callable)))
            texts.append(toolbox.load(self._entered(update.replace, f"{param}.replace")))
        texts.append(toolbox.load(self._entered(update.add or [], f"{param}.add")))
        return "\n".join(filter(None, texts))

    def job_fields(self, choice: str | ToolChoice) -> dict[str, Any]:
        """What a `Job` needs to know of the tools and of `tool_choice`."""
        forced = None
        if isinstance(choice, str):
            mode = choice
        elif choice.type == "allowed_tools":
            mode = choice.mode or "auto"
            allowed: set[str] = set()
            for reference in required(choice, "tools", "tool_choice"):
                self.toolbox.show(self._named(reference))  # it may be a deferred one
                allowed.update(self._named(reference))
            # Unless a call is forced, no grammar keeps the model from a tool that it sees.
            self.toolbox.restrict(allowed, hides_others=mode == "auto")
        else:
            name = flat_name(required(choice, "name", "tool_choice"), choice.namespace)
            mode, forced = "required", self._resolve(name)
            self.toolbox.show([forced])
        callable_tools = list(self.toolbox.callable.values())
        return {"tool_choice": mode, "forced_tool": forced, "callable_tools": callable_tools}

    def callee(self, name: str) -> Callee:
        """The tool that the model means. The client gets to refuse a call of an unknown one."""
        return self._callees.get(self._resolve(name)) or Callee("function_call", name)

    def _resolve(self, name: str) -> str:
        """Prompts written for OpenAI's models name a tool as `namespace.name`, or as `name`."""
        if name in self._callees:
            return name
        namespace, _, bare = name.rpartition(".")
        if (flat := flat_name(bare, namespace)) in self._callees:
            return flat
        alike = [flat for flat, callee in self._callees.items() if callee.name == name]
        return alike[0] if len(alike) == 1 else name

    def _named(self, reference: ToolReference) -> Iterable[str]:
        if reference.type == "namespace":
            return self._namespaces.get(reference.name or "", ())
        if reference.type in ("function", "custom"):
            return [flat_name(reference.name or "", reference.namespace)]
        return [TOOL_SEARCH] if reference.type == "tool_search" else []

    def _entered(self, entries: list[ToolEntry], param: str) -> Iterator[str]:
        for index, entry in enumerate(entries):
            if entry.reference:
                yield from self._named(entry.reference)
            else:
                tool = required(entry, "definition", f"{param}[{index}]")
                yield from (name for name, _ in self._define(tool, f"{param}[{index}].definition"))

    def _define_all(self, tools: list[Tool], param: str) -> Iterator[tuple[str, bool]]:
        for index, tool in enumerate(tools):
            yield from self._define(tool, f"{param}[{index}]")

    def _define(self, tool: Tool, param: str) -> Iterator[tuple[str, bool]]:
        """Yields the name of each function that comes of `tool`, and whether it is deferred."""
        match required(tool, "type", param):
            case "function" | "custom":
                yield self._define_member(tool, param), bool(tool.defer_loading)
            case "tool_search" if tool.execution == "client":
                yield self._define_member(tool, param), False
            case "namespace":
                namespace = required(tool, "name", param)
                for index, member in enumerate(required(tool, "tools", param)):
                    # The namespace is described once, with its first tool.
                    about = None if index else tool.description
                    name = self._define_member(member, f"{param}.tools[{index}]", namespace, about)
                    yield name, bool(member.defer_loading)

    def _define_member(
        self, tool: Member, param: str, namespace: str | None = None, about: str | None = None
    ) -> str:
        kind = required(tool, "type", param)
        if kind not in _ITEM_TYPES:
            raise built_in_refusal(kind, f"{param}.type")
        name = TOOL_SEARCH if kind == "tool_search" else required(tool, "name", param)
        flat, callee = flat_name(name, namespace), Callee(_ITEM_TYPES[kind], name, namespace)
        if (other := self._callees.get(flat)) is None:
            self._namespaces[namespace or _DEFAULT_NAMESPACE].append(flat)
        elif other.name != name:
            raise InvalidRequest(
                f"{param}.name and another tool would both be called {flat!r}: rename one.",
                f"{param}.name",
            )
        self._callees[flat] = callee
        description = tool.description
        if about:
            description = f"{description or ''}\n\nAbout the {namespace} tools: {about}".lstrip()
        if kind == "custom":
            return self.toolbox.define(_custom_function(flat, description, tool.format))
        return self.toolbox.define(function_tool(flat, description, tool.parameters))


def _custom_function(name: str, description: str | None, wanted: InputFormat | None) -> Function:
    """A custom tool takes free text, which becomes the function's only argument."""
    text = {"type": "string", "description": "The tool's whole input, as plain text."}
    match wanted:
        case InputFormat(type="grammar", syntax="regex", definition=str(regex)):
            text["pattern"] = f"^(?:{regex})$"
        case InputFormat(type="grammar", definition=str(grammar)):
            text["description"] += f" It must follow this Lark grammar:\n{grammar}"
    parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    return function_tool(name, description, parameters)
