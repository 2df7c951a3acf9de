"""How one model writes its thinking and its tool calls."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from octavo.constraints import StructuredOutputsConfig, lark
from octavo.errors import InvalidRequest
from octavo.frontend.chat.call_formats import has_known_format
from octavo.frontend.parsing.formats.base import ToolFormat
from octavo.frontend.parsing.parser import AnswerParser, ReadAnswer
from octavo.frontend.parsing.recognition import (
    TOOL_PARSERS,
    choose_formats,
    choose_response_template,
)
from octavo.frontend.parsing.response_template import ResponseTemplate
from octavo.frontend.parsing.think_tags import ThinkTags
from octavo.frontend.parsing.tools import Tool
from octavo.messages import TokenRules


class ChatFormat:
    def __init__(
        self,
        tokenizer: Any,
        tool_format: type[ToolFormat],
        think_tags: ThinkTags | None,
        config: StructuredOutputsConfig,
        response_template: ResponseTemplate | None = None,
    ) -> None:
        """A `response_template` reads the answers that no grammar binds."""
        self._response_template = response_template
        self._config = config
        added = tokenizer.added_tokens_decoder
        ids = {token.content: id_ for id_, token in added.items()}
        self.end_token_ids = frozenset(ids[m] for m in tool_format.stop_markers if m in ids)
        self._tool_format = tool_format(ids)
        self._special_tokens = {t.content: id_ for id_, t in added.items() if t.special}
        self._think_tags = think_tags
        texts = [*think_tags.markers, "\n", "\n\n"] if think_tags else []
        self._tokens = {text: tokenizer.encode(text, add_special_tokens=False) for text in texts}

    @classmethod
    def recognize(
        cls,
        template: str | None,
        tokenizer: Any,
        tool_parser: str | None = None,
        reasoning_parser: str | None = None,
        config: StructuredOutputsConfig | None = None,
    ) -> "ChatFormat":
        """`tokenizer` is transformers'."""
        tool_format, tags = choose_formats(template, tool_parser, reasoning_parser)
        own = choose_response_template(template, tokenizer, tool_parser, reasoning_parser)
        if own and (not tags or reasoning_parser == "hf"):
            tags = own.think_tags or tags
        has_other_calls = tool_parser != "hf" and (tool_parser or has_known_format(template or ""))
        own = None if has_other_calls else own  # then it gives only the think tags
        return cls(tokenizer, tool_format, tags, config or StructuredOutputsConfig(), own)

    def parser_factory(
        self,
        prompt: str,
        tools: Sequence[Tool] = (),
        parallel: bool = True,
        has_grammar: bool = False,
    ) -> Callable[[], AnswerParser]:
        """Makes a parser for each choice of a request, with the work that they share done once.

        Calls are looked for only if there are `tools`; unless `parallel`, the first is kept.
        """
        tags, is_thinking = self._thinking_after(prompt)
        special = self._special_tokens
        if self._think_tags and self._think_tags.start in special:
            # A model that was told not to think may still open a block.
            tags = self._think_tags.picked_by(prompt)
        if tags and (has_grammar or not tools):
            # A grammar binds only what follows the end tag, so nothing before it may be a call.
            tags = tags._replace(interruptions=())
        tool_format = self._tool_format if tools or self._tool_format.frames_content else None
        markers = tags.markers if tags else []
        markers += tool_format.markers if tool_format else ()
        read: ReadAnswer | None = tool_format.read if tool_format else None
        if (own := self._response_template) and not has_grammar:
            tags, markers, read = None, [*own.markers], partial(own.read, own.open_turn(prompt))
        return partial(
            AnswerParser,
            think_tags=tags,
            is_thinking=is_thinking,
            read=read,
            tools={tool.name: tool for tool in tools},
            parallel=parallel,
            special_markers={marker: special[marker] for marker in markers if marker in special},
        )

    def describe(self) -> str:
        """For the log, with a name that `--tool-call-parser` takes."""
        names = (name for name, kind in TOOL_PARSERS.items() if kind is type(self._tool_format))
        name = "hf" if self._response_template else next(names)
        tags = self._think_tags
        reasoning = f"reasoning until {tags.end.strip()}" if tags else "no reasoning"
        return f"tool calls as {name}, {reasoning}"

    def before_rules(self, prompt: str) -> str:
        """`prompt`, for an answer that will have a grammar or a thinking budget."""
        tags = self._think_tags
        is_due = tags and tags.follows and prompt.endswith(tags.follows)
        return prompt + tags.start if tags and is_due else prompt

    def content_grammar(
        self, grammar: str, prompt: str, tools: Sequence[Tool] = (), parallel: bool = True
    ) -> str:
        """`grammar` within any markup that frames content, or else calls of `tools`.

        It may be slow: call it from a thread.
        """
        framed = self._tool_format.content_grammar(grammar, prompt)
        if tools:
            calls = self._calls(tools, parallel)
            either = f"start: {lark.nested(framed)} | {lark.nested(calls)}"
            return lark.checked(either, "tools", self._config)
        if framed == grammar:
            return grammar
        return lark.checked(framed, "structured_outputs", self._config)

    def tool_grammar(self, tools: Sequence[Tool], parallel: bool = True) -> str:
        """A grammar that forces a call of one of `tools`. It may be slow: call it from a thread."""
        if not tools:
            raise InvalidRequest("tool_choice asks for a call, but there are no tools.", "tools")
        return lark.checked(self._calls(tools, parallel), "tools", self._config)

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
        if budget is None and self._config.enable_in_reasoning:
            budget = 0  # nothing may come unconstrained before the answer
        gaps = self._tokens["\n"], self._tokens["\n\n"]
        other_ends = (self._tokens[end] for _, end in tags.others)
        return replace(
            rules or TokenRules(),
            think_start=None if is_thinking else start[0],
            think_end=self._tokens[tags.end],
            other_think_ends=[end[0] for end in other_ends if len(end) == 1] or None,
            think_gap=[gap[0] for gap in gaps if len(gap) == 1],
            thinking_token_budget=budget,
        )

    def _calls(self, tools: Sequence[Tool], parallel: bool) -> str:
        for tool in tools:
            if not tool.name or tool.arguments_schema["type"] != "object":
                raise InvalidRequest(
                    "Each tool needs a name, and its parameters must be of type object.", "tools"
                )
        try:
            return self._tool_format.grammar(tools, parallel)
        except RecursionError:
            raise InvalidRequest("tools is nested too deeply.", "tools") from None

    def _thinking_after(self, prompt: str) -> tuple[ThinkTags | None, bool]:
        """The tags, if the model may think after `prompt`, and whether the block is open."""
        tags = self._think_tags and self._think_tags.picked_by(prompt)
        if tags is None or not tags.may_come_after(prompt):
            return None, False
        return tags, tags.is_open_after(prompt)
