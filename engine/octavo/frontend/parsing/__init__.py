"""Splits a model's text into reasoning, content and tool calls, as it arrives.

Once for a model:

    chat_format = ChatFormat.recognize(template, tokenizer, tool_parser, reasoning_parser)

For a request, where `prompt` is the rendered text and `tools` is empty under `tool_choice: none`:

    prompt = chat_format.before_rules(prompt)  # with a grammar or a budget
    grammar = chat_format.tool_grammar(tools, parallel)  # `required`; one tool if it is named
    grammar = chat_format.content_grammar(grammar, prompt, tools, parallel)  # or the client's own
    rules = chat_format.with_thinking(rules, prompt, thinking_token_budget)
    parser = chat_format.parser_factory(prompt, tools, parallel, has_grammar)()  # one a choice

Stop at `chat_format.end_token_ids` too, and keep `parser.special_token_ids` when detokenizing.
Pass each piece of text to `parser.feed`, then call `parser.finish`; both return events. Joined, the
events are the same however the text was split, so a whole answer is one `feed`. The finish reason
is `length` if `parser.is_cut_short`, and `tool_calls` if the model stopped after `num_calls` > 0.
"""

from octavo.frontend.parsing.chat_format import ChatFormat
from octavo.frontend.parsing.events import Arguments, CallStart, Content, Event, Reasoning
from octavo.frontend.parsing.parser import AnswerParser
from octavo.frontend.parsing.tools import Tool

__all__ = [
    "AnswerParser",
    "Arguments",
    "CallStart",
    "ChatFormat",
    "Content",
    "Event",
    "Reasoning",
    "Tool",
]
