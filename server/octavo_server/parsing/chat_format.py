"""How one model writes its thinking and its tool calls."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from octavo.constraints import lark
from octavo.errors import InvalidRequest, StartupError
from octavo.messages import TokenRules
from octavo_server.parsing.formats.base import ToolFormat
from octavo_server.parsing.formats.hermes import Hermes
from octavo_server.parsing.formats.llama import LlamaJson
from octavo_server.parsing.formats.mistral import Mistral
from octavo_server.parsing.formats.qwen_xml import QwenXml
from octavo_server.parsing.parser import AnswerParser, ThinkTags
from octavo_server.parsing.tools import Tool

_THINK = ThinkTags("<think>", "</think>")
_MISTRAL_THINK = ThinkTags("[THINK]", "[/THINK]")

# By vLLM's names for them.
TOOL_PARSERS: dict[str, type[ToolFormat]] = {
    "hermes": Hermes,
    "llama3_json": LlamaJson,
    "llama4_json": LlamaJson,
    "mistral": Mistral,
    "qwen3_coder": QwenXml,
    "qwen3_xml": QwenXml,
}
REASONING_PARSERS = {"deepseek_r1": _THINK, "mistral": _MISTRAL_THINK, "qwen3": _THINK}

# The first format with all its signs in the template is the model's.
_TEMPLATE_SIGNS: list[tuple[type[ToolFormat], list[str]]] = [
    (QwenXml, ["<tool_call>", "<function=", "<parameter="]),
    (Hermes, ["<tool_call>"]),
    (Mistral, ["[TOOL_CALLS]"]),
    (LlamaJson, ["<|start_header_id|>", "ipython"]),
]


class ChatFormat:
    def __init__(
        self, tokenizer: Any, tool_format: type[ToolFormat], think_tags: ThinkTags | None
    ) -> None:
        added = tokenizer.added_tokens_decoder
        self._tool_format = tool_format({token.content: id_ for id_, token in added.items()})
        self._special_tokens = {token.content for token in added.values() if token.special}
        self._think_tags = think_tags
        texts = [think_tags.start, think_tags.end, "\n", "\n\n"] if think_tags else []
        self._tokens = {text: tokenizer.encode(text, add_special_tokens=False) for text in texts}

    @classmethod
    def recognize(
        cls,
        template: str | None,
        tokenizer: Any,
        tool_parser: str | None = None,
        reasoning_parser: str | None = None,
    ) -> "ChatFormat":
        """From the chat template's source, unless a parser is named. `tokenizer` is transformers'.

        A template that knows no tools gets Hermes, which a grammar can force on any model.
        """
        for flag, name, known in (
            ("--tool-call-parser", tool_parser, TOOL_PARSERS.keys()),
            ("--reasoning-parser", reasoning_parser, REASONING_PARSERS.keys()),
        ):
            if name and name not in known:
                raise StartupError(
                    f"{flag} cannot be {name!r}: choose from {', '.join(known)}, or leave it out."
                )
        source = template or ""
        formats = (found for found, signs in _TEMPLATE_SIGNS if all(s in source for s in signs))
        tags = (t for t in (_THINK, _MISTRAL_THINK) if t.start in source or t.end in source)
        return cls(
            tokenizer,
            TOOL_PARSERS[tool_parser] if tool_parser else next(formats, Hermes),
            REASONING_PARSERS[reasoning_parser] if reasoning_parser else next(tags, None),
        )

    def parser(
        self, prompt: str, tools: Sequence[Tool] = (), parallel: bool = True
    ) -> AnswerParser:
        """Calls are looked for only if there are `tools`; unless `parallel`, the first is kept."""
        tags, is_thinking = self._thinking_after(prompt)
        markers = [tags.start, tags.end] if tags else []
        markers += self._tool_format.markers if tools else ()
        return AnswerParser(
            think_tags=tags,
            is_thinking=is_thinking,
            tool_format=self._tool_format,
            tools=tools,
            parallel=parallel,
            needs_special_tokens=not self._special_tokens.isdisjoint(markers),
        )

    def tool_grammar(self, tools: Sequence[Tool], parallel: bool = True) -> str:
        """A grammar that forces a call of one of `tools`. It may be slow: call it from a thread."""
        if not tools:
            raise InvalidRequest("tool_choice asks for a call, but there are no tools.", "tools")
        for tool in tools:
            if not tool.name or tool.arguments_schema["type"] != "object":
                raise InvalidRequest(
                    "Each tool needs a name, and its parameters must be of type object.", "tools"
                )
        try:
            grammar = self._tool_format.grammar(tools, parallel)
        except RecursionError:
            raise InvalidRequest("tools is nested too deeply.", "tools") from None
        return lark.checked(grammar, "tools")

    def with_thinking(
        self, rules: TokenRules | None, prompt: str, budget: int | None = None
    ) -> TokenRules | None:
        """`rules`, changed to let the model think first, for at most `budget` tokens."""
        tags, is_thinking = self._thinking_after(prompt)
        if tags is None or (budget is None and (rules is None or rules.grammar is None)):
            return rules
        start = self._tokens[tags.start]
        if not is_thinking and len(start) != 1:
            if budget is None:
                return rules
            raise InvalidRequest(
                f"thinking_token_budget needs a model that has one token for {tags.start}.",
                "thinking_token_budget",
            )
        gaps = self._tokens["\n"], self._tokens["\n\n"]
        return replace(
            rules or TokenRules(),
            think_start=None if is_thinking else start[0],
            think_end=self._tokens[tags.end],
            think_gap=[gap[0] for gap in gaps if len(gap) == 1],
            thinking_token_budget=budget,
        )

    def _thinking_after(self, prompt: str) -> tuple[ThinkTags | None, bool]:
        """The tags, if the model may think after `prompt`, and whether the block is open."""
        tags, ending = self._think_tags, prompt.rstrip()
        if tags is None or ending.endswith(tags.end):
            return None, False
        return tags, ending.endswith(tags.start)
